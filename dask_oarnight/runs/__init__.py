"""Run folders: the only source of truth about a run."""
