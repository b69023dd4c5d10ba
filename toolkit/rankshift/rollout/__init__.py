"""From prompts to samples: engines, decoding, and turns with tools."""
