"""Saved engines: one file with a network's graph and weights, and its plans and kernels for one GPU generation."""
