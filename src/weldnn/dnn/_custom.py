"""`cv2.dnn_registerLayer`: layers in Python, which run on the host."""

from collections import defaultdict
from typing import Any

from weldnn.dnn._errors import public
from weldnn.errors import InputError
from weldnn.graph.custom import DEFINITIONS, HostClass

_overridden: dict[str, list[Any]] = defaultdict(list)


@public
def registerLayer(type: str, cls: Any) -> None:
    """`cls(params, blobs)` makes an object with `getMemoryShapes(inputs)` and `forward(inputs)`."""
    if not isinstance(type, str) or not callable(cls):
        raise InputError(f"registerLayer takes a type's name and a class, not {type!r} and {cls!r}")
    _overridden[type].append(DEFINITIONS.get(type))
    DEFINITIONS[type] = HostClass(cls)


def unregisterLayer(type: str) -> None:
    """Gives the type the meaning that it had before its latest registration."""
    if _overridden[type]:
        DEFINITIONS.pop(type, None)
        if earlier := _overridden[type].pop():
            DEFINITIONS[type] = earlier
