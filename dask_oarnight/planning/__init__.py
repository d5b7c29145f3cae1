"""Dates, policy and slot search. Nothing here reads the clock: ``now`` is an argument, in epoch seconds."""
