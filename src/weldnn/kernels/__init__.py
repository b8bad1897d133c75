"""Triton kernels, one family a file, each beside its candidate configurations."""
