"""How a sample comes to be."""
