"""How a job starts and ends: its ranks, its claim on a folder, and the exit status."""
