"""From the files that a config names to checked prompts. docs/data.md has the rules."""
