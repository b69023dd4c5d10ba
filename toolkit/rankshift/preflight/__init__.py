"""All that is checked before a GPU is held. Nothing here writes to the run folder."""
