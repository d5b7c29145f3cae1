"""What the user does to a run, and the checks of a site."""
