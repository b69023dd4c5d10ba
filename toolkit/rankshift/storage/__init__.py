"""What a run reads and leaves behind: prompts, trajectories, checkpoints, the run folder."""
