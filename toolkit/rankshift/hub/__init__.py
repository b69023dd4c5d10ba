"""Rank 0, which gives out the tasks and records the steps."""
