"""What the night's processes share: the plan, and their messages."""
