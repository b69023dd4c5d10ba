"""The virtual cluster, on which the real coordinator runs without a GPU."""
