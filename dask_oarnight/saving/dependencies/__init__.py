"""What a call touched, and whether that still holds."""
