"""For each primitive, the rule that turns it into tasks.

Importing a module registers its rules. Declaring kernels takes time, so those that most networks do without are
imported when an operator is first missed.
"""

from weldnn.compiler.rules import along_axes, movement, pooling, products  # noqa: F401
