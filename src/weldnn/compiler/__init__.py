"""Graph to program: lowering, compiling or interpreting, tuning and caching."""
