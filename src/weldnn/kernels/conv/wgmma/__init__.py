"""Convolution with specialised warps, for compute capability 9.0."""
