"""The data that flows through a job: tasks, token sequences, samples and groups."""
