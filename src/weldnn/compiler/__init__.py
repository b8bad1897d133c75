"""A graph to a plan, with no GPU and none of Triton's internals."""
