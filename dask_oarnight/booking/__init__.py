"""From a request to a job: checks by day, finding the window, the backlog, triggers and the receipt."""
