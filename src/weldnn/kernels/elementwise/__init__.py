"""Kernels that read each element once, in place."""
