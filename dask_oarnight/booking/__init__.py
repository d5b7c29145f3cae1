"""The day: from a request to a booked run, and the user's handle on it."""
