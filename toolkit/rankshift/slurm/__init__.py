"""Submitting to Slurm, and following a job there."""
