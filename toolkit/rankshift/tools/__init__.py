"""Runs the functions that a model calls."""
