"""Stored pickles name ``rebuilding`` here. The rest is in ``freezing/functions``."""
