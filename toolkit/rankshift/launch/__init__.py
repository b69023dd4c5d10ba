"""How a job starts and ends: its ranks, its claim on a folder, signals and the exit status."""
