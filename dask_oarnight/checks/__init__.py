"""What is found by day, before anything is booked."""
