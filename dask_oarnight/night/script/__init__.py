"""The process of the user's script."""
