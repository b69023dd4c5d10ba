"""What is added to a finished group."""
