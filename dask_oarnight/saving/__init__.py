"""Saved results: their keys, the files that they rest on, and their store."""
