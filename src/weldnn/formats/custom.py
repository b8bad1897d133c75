"""The user's layers, as every reader adds them: `if custom.has(type): custom.add(...)`, ahead of its own layers."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from weldnn.errors import InputError
from weldnn.graph.builder import Builder
from weldnn.graph.core import ShapeIsFree, Value
from weldnn.graph.custom import DEFINITIONS, Define, Defined, HostClass, HostLayer, read_only, recorded, users_code
from weldnn.graph.types import Array


def register_layer(type: str, define: Define | None) -> None:
    """Defines a type of layer, of any format, for the models that are read from now on. It overrides weldnn's own.

    `define(b, *inputs, **attributes)` adds the layer to the `Builder` `b`, and gives its output or a list of them.
    Weights are among the inputs, as NumPy arrays. None in place of `define` removes the definition.
    """
    if not isinstance(type, str) or not (define is None or callable(define)):
        raise InputError(f"register_layer takes a type's name and a function, not {type!r} and {define!r}")
    if hasattr(define, "getMemoryShapes"):
        raise InputError(f"{define!r} is a layer in OpenCV's form: register it with weldnn.dnn.registerLayer")
    if define is None:
        DEFINITIONS.pop(type, None)
    else:
        DEFINITIONS[type] = define


def has(type: str) -> bool:
    return type in DEFINITIONS


def add(
    b: Builder,
    type: str,
    inputs: Sequence[Value | Array | None],
    attributes: Mapping[str, Any],
    count: int,
    channels_last: bool = False,
) -> tuple[Value, ...]:
    """Adds a layer with `count` outputs. Raises `Unsupported`.

    Inputs are in the file's order and the model's own layout: weights are arrays or constants, an absent one is None.
    Attributes are numbers, strings, bytes, arrays, and lists or tuples of those.
    """
    define, attributes = DEFINITIONS[type], {name: _frozen(value) for name, value in attributes.items()}
    given = [x.constant.array if isinstance(x, Value) and x.constant else x for x in inputs]
    tensors = [x for x in given if isinstance(x, Value)]
    if isinstance(define, HostClass):
        blobs = tuple(_as_blob(x, channels_last) for x in given if isinstance(x, np.ndarray))
        with users_code("its class"):
            layer = define.make({name: _as_opencv(value) for name, value in attributes.items()}, blobs)
        return b.apply_many(HostLayer(type, layer, count, channels_last), tensors, count)
    free = Builder()
    arguments = [
        free.input(str(index), None) if isinstance(x, Value) else x if x is None else read_only(x)
        for index, x in enumerate(given)
    ]
    try:
        body, constants = recorded(define, free, arguments, attributes, count)
    except ShapeIsFree:
        values = [b.constant(x, x.dtype) if isinstance(x, np.ndarray) else x for x in inputs]
        return b.apply_many(Defined(type, tuple(attributes.items()), count, define=define), values, count)
    return tuple(body.run(b, [*tensors, *map(b.wrap, constants)]))


def literal(word: str) -> Any:
    """What an unquoted word of a text format stands for, where no schema gives its type."""
    for kind in int, float:
        try:
            return kind(word)
        except ValueError:
            pass
    return {"true": True, "false": False}.get(word.lower(), word)


def _frozen(value: Any) -> Any:
    return tuple(map(_frozen, value)) if isinstance(value, list | tuple) else value


def _as_blob(weights: Array, channels_last: bool) -> Array:
    """OpenCV 4 gives any of TensorFlow's as one row, and another format's vector as a column."""
    return weights.reshape((1, -1) if channels_last else (-1, 1) if weights.ndim < 2 else weights.shape).copy()


def _as_opencv(value: Any) -> Any:
    """OpenCV gives a list of one as that one."""
    return value[0] if isinstance(value, tuple) and len(value) == 1 else value
