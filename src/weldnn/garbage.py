"""When Python's collector should run, and when not.

Graphs are cycles of small objects that hold large arrays. The collector counts objects and not bytes, so by itself it
goes through a growing graph again and again, and lets ten closed ResNet-50s, a gigabyte, pile up.
"""

import contextlib
import gc
from collections.abc import Iterator

from weldnn.graph.core import Graph

_MOST_BYTES = 4 << 20
"""A collection takes tens of milliseconds, so small networks share one."""
_uncollected = 0


@contextlib.contextmanager
def paused() -> Iterator[None]:
    if was_enabled := gc.isenabled():
        gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def is_due(closed: Graph) -> bool:
    """Whether, with this graph's, enough weights have been given up since it last said so."""
    global _uncollected
    constants = {value.constant for node in closed.nodes for value in node.inputs if value and value.constant}
    _uncollected += sum(constant.type.size * constant.type.dtype.itemsize for constant in constants)
    if due := _uncollected > _MOST_BYTES and gc.isenabled():
        _uncollected = 0
    return due
