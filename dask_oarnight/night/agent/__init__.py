"""The process on each node that keeps its workers up."""
