"""Other sites, over ssh: setting them up, choosing one, shipping code there and fetching results."""
