"""Layers that the user defines: with a `Builder`, or as Python that runs on the host."""

from __future__ import annotations

import contextlib
import math
import threading
import traceback
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from weldnn.graph.builder import Builder
from weldnn.graph.core import ShapeIsFree, Value
from weldnn.graph.counts import Undecided, counts_in
from weldnn.graph.op import Composite, Primitive, as_tuple
from weldnn.graph.ops.control import Body
from weldnn.graph.trace import MAX_ELEMENTS, Tracer
from weldnn.graph.types import FLOAT32, MAX_RANK, Array, Shape, TensorSpec, TensorType, Unsupported, require

Define = Callable[..., Any]
"""Takes a builder, the layer's inputs and, by keyword, its attributes. Gives its output, or several."""


@dataclass(frozen=True)
class HostClass:
    """A class in the form that `cv2.dnn_registerLayer` takes."""

    make: Callable[..., Any]


DEFINITIONS: dict[str, Define | HostClass] = {}
"""By type of layer."""


@contextlib.contextmanager
def users_code(what: str) -> Iterator[None]:
    """Makes its failure a reason, with the place in the user's file."""
    try:
        yield
    except ShapeIsFree:
        raise
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)[2:]
        frames = [frame for frame in frames if frame.filename == frames[0].filename != __file__]
        place = f" at {frames[-1].filename}:{frames[-1].lineno}" if frames else ""
        raise Unsupported(f"{what} raised {type(error).__name__}{place}: {error}") from None


def recorded(
    define: Define, b: Builder, inputs: Sequence[Value | Array | None], attributes: Mapping[str, Any], count: int
) -> tuple[Body, list[Any]]:
    """What a definition adds to a fresh builder. The body takes the inputs that are values, and then the constants."""
    with users_code("its definition"):
        given = as_tuple(define(b, *inputs, **attributes))
    tensors = all(isinstance(y, Value | np.ndarray) for y in given)
    require(tensors and len(given) == count, f"its definition must give {count} tensors, not {list(given)}")
    graph = b.build({str(index): y for index, y in enumerate(given)}).pruned()
    formal = [x for x in inputs if isinstance(x, Value)]
    body, arguments = Body.of(graph.nodes, list(graph.outputs.values()), formal)
    constants = [value.constant for value in arguments[len(formal) :]]
    require(all(constants), "its definition may not add an input to the model")
    return body, constants


@dataclass(frozen=True, eq=False)
class Defined(Composite):
    """A definition that reads its inputs' shapes. It keeps what it expanded to, as an engine cannot keep a function."""

    type: str
    attributes: tuple[tuple[str, Any], ...]
    count: int
    expansions: tuple[tuple[str, Body, tuple[str, ...]], ...] = ()
    """For each description of the inputs: the body, and the keys of its constants."""
    constants: tuple[tuple[str, Array], ...] = ()
    define: Any = field(default=None, metadata={"saved": False})

    __eq__, __hash__ = object.__eq__, object.__hash__

    def expand(self, b: Tracer, *inputs: Value | None) -> list[Value]:
        tensors = [x for x in inputs if x and not x.constant]
        if counts_in(size for x in tensors for size in x.shape):
            raise Undecided
        described = ", ".join(x.constant.key if x.constant else str(x.type) for x in inputs if x)
        _, body, keys = next((one for one in self.expansions if one[0] == described), None) or self._add(
            described, inputs
        )
        arrays = dict(self.constants)
        return body.run(b, [*tensors, *(b.constant(arrays[key], arrays[key].dtype) for key in keys)])

    def _add(self, described: str, inputs: Sequence[Value | None]) -> tuple[str, Body, tuple[str, ...]]:
        define = self.define or DEFINITIONS.get(self.type)
        if not callable(define):
            raise Unsupported(
                "its definition reads shapes, so the engine holds it only for those that it was used with; "
                f"call weldnn.register_layer({self.type!r}, ...) for others"
            )
        b, given = Tracer(), list[Any]()
        for x in inputs:
            if x and not x.constant:
                given.append(b.typed_input(TensorSpec(str(len(given)), x.dtype, x.shape), x.shape))
            else:
                given.append(x and x.constant and read_only(x.constant.array))
        body, constants = recorded(define, b, given, dict(self.attributes), self.count)
        expansion = described, body, tuple(c.key for c in constants)
        object.__setattr__(self, "constants", (*({c.key: c.array for c in constants} | dict(self.constants)).items(),))
        object.__setattr__(self, "expansions", (*self.expansions, expansion))
        return expansion

    def __str__(self) -> str:
        return self.type


def _is_possible(shape: Shape) -> bool:
    return len(shape) <= MAX_RANK and min(shape, default=0) >= 0 and math.prod(n or 1 for n in shape) <= MAX_ELEMENTS


def read_only(array: Array) -> Array:
    view = array.view()
    view.flags.writeable = False
    return view


class HostLayer(Primitive):
    """An object with OpenCV's `getMemoryShapes` and `forward`. It has no kernel, so it is a stage of its own."""

    __eq__, __hash__ = object.__eq__, object.__hash__

    def __init__(self, type: str, layer: Any, count: int, channels_last: bool) -> None:
        """The object always sees pictures with their channels first."""
        self.type, self._layer, self._count, self._channels_last = type, layer, count, channels_last
        self._lock, self._id = threading.RLock(), uuid.uuid4().hex
        self._latest: tuple[list[Shape], list[Shape]] | None = None

    def infer(self, *inputs: TensorType) -> tuple[TensorType, ...]:
        given = [self._moved(np.broadcast_to(0, x.shape), 1).shape for x in inputs]
        return tuple(TensorType(FLOAT32, self._moved(np.broadcast_to(0, n), -1).shape) for n in self._shapes(given))

    def reference(self, *given: Array) -> tuple[Array, ...]:
        inputs = [self._moved(x, 1) for x in given]
        with self._lock:
            shapes = self._shapes([x.shape for x in inputs])
            with users_code("its forward"):  # It gets copies, which it may change.
                results = self._layer.forward(tuple(np.array(x, FLOAT32, order="C") for x in inputs))
                arrays = tuple(np.array(y, FLOAT32) for y in as_tuple(results))
        found = [y.shape for y in arrays]
        require(found == shapes, f"its forward gave shapes {found}, where its getMemoryShapes gave {shapes}")
        return tuple(self._moved(y, -1) for y in arrays)

    def _moved(self, x: Array, to: int) -> Array:
        return np.moveaxis(x, -to, to) if self._channels_last and x.ndim in (4, 5) else x

    def _shapes(self, given: list[Shape]) -> list[Shape]:
        """Layers note in `getMemoryShapes` what `forward` will need, so it is called again at each change of shapes."""
        with self._lock:
            if not self._latest or self._latest[0] != given:
                self._latest = None
                with users_code("its getMemoryShapes"):
                    shapes = [tuple(map(int, shape)) for shape in self._layer.getMemoryShapes(given.copy())]
                valid = len(shapes) == self._count and all(map(_is_possible, shapes))
                require(valid, f"its getMemoryShapes must give {self._count} shapes, not {shapes}")
                self._latest = given, shapes
            return self._latest[1]

    def __str__(self) -> str:
        return f"{self.type} in Python, on the host"

    def __repr__(self) -> str:
        return f"HostLayer({self._id})"
