"""What a run leaves behind: its folder, trajectories, checkpoints and frozen code."""
