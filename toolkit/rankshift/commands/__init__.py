"""The commands that work on finished runs, or on many runs at once."""
