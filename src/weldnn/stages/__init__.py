"""Models whose shapes or control flow depend on the data, as concrete graphs that run one after another."""
