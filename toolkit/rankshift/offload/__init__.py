"""Optimizer state in host memory, cut into subgroups."""
