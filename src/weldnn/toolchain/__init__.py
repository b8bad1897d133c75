"""A kernel to a loaded cubin, with its workers and its cache; or to a run in Triton's interpreter."""
