"""What is learned: advantages, losses and the rate, as plain functions."""
