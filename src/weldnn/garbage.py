"""When to have Python collect the graphs of closed networks.

Graphs are cycles of a few small objects that hold large arrays. The collector counts objects and not bytes, so by
itself it lets ten closed ResNet-50s, a gigabyte, pile up.
"""

import gc

from weldnn.graph.core import Graph

_MOST_BYTES = 4 << 20
"""A collection takes tens of milliseconds, so small networks share one."""
_uncollected = 0


def is_due(closed: Graph) -> bool:
    """Whether, with this graph's, enough weights have been given up since it last said so."""
    global _uncollected
    constants = {value.constant for node in closed.nodes for value in node.inputs if value and value.constant}
    _uncollected += sum(constant.type.size * constant.type.dtype.itemsize for constant in constants)
    if due := _uncollected > _MOST_BYTES and gc.isenabled():
        _uncollected = 0
    return due
