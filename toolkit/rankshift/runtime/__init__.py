"""One rank's life: its worker, its messages, the update and its checkpoints."""
