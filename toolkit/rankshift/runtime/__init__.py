"""A job in motion: starting ranks, their loop, their messages, and the update."""
