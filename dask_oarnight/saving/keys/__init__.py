"""What a call is: a digest of its function, its arguments and all that they hold."""
