"""A plan is plain data: launches, their dependencies and their memory. The GPU and the interpreter execute it alike."""
