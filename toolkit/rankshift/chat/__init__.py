"""A model's chat format: rendering turns, and reading them back."""
