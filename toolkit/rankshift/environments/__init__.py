"""Other packages' environments, as classes for `tools.environment`."""
