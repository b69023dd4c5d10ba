"""Who does what, and when. Pure Python: no torch, MPI, clock or file."""
