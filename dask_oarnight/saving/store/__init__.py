"""Values on disk."""
