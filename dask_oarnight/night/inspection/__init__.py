"""Looking into the processes of a node: their activity, memory, limits, stacks and tasks."""
