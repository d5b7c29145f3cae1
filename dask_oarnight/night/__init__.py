"""What runs inside the job: supervisor, scheduler, node agents, workers and the script."""
