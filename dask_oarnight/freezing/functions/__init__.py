"""A booked function: how it is frozen by day, and how its value or its error is kept."""
