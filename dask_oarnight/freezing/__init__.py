"""What is frozen at a booking, and how the night reads it."""
