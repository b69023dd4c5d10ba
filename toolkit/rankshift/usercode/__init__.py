"""Loads, freezes and runs the user's Python."""
