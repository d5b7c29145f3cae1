"""Bringing runs up to date with the batch system."""
