"""Finding the scales that put a float model in 8 bits."""
