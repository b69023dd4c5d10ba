"""One rank's life in a job."""
