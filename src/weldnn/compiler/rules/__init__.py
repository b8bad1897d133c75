"""For each primitive, the rule that turns it into tasks. Importing a module registers its rules."""

from weldnn.compiler.rules import along_axes, attention, detection, gather, indexing, movement, pooling, products  # noqa: F401
