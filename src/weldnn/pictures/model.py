"""What a model's file and shapes say about the pictures that it takes and the results that it gives."""

import contextlib
import copy
import os
import re
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from weldnn import formats
from weldnn.engine.file import is_engine
from weldnn.engine.saved import Engine
from weldnn.errors import InputError, ModelError
from weldnn.graph.core import Graph, Node, Value
from weldnn.graph.op import Op
from weldnn.graph.ops.heads import Apply
from weldnn.graph.ops.pointwise import Cast
from weldnn.graph.ops.preprocessing import Preprocessing
from weldnn.graph.ops.quantize import Dequantize, Quantize
from weldnn.graph.ops.shape import Expand, Pad, View
from weldnn.graph.trace import DataDependentShape, Tracer, specialize
from weldnn.graph.types import FLOAT32, RUN, Shape, TensorSpec, TensorType, is_bfloat16, is_float
from weldnn.net import load, signature
from weldnn.pictures.stated import stated_in

Labels = str | os.PathLike[str] | Iterable[str] | None

FREE = -1
"""In an output's shape, a size that depends on the data."""
_ANY_SIZE = 512


def _all_pixels(spec: TensorSpec, b: Tracer, x: Value) -> Value:
    sides = zip((spec.shape or (None,) * 3)[1:], x.shape[2:], strict=True)
    shape = x.shape[0], *(n if isinstance(n, int) else own for n, own in sides)
    return b.apply(Expand(shape), b.constant(1, spec.dtype))


def _own_size(spec: TensorSpec, b: Tracer, x: Value) -> Value:
    return b.constant([x.shape[:1:-1]] * x.shape[0], spec.dtype)


def _first_run(spec: TensorSpec, b: Tracer, x: Value) -> Value:
    return b.constant([[0]], spec.dtype)


_OTHER_INPUTS = {"pixel_mask": _all_pixels, "orig_target_sizes": _own_size, RUN.name: _first_run}
"""What detectors of the DETR family take beside the picture, and what a model with random numbers does."""


class Model:
    """A graph with one picture as its input, at one size."""

    def __init__(self, model: Any, weights: Any, outputs: Iterable[str] | None, size: Any) -> None:
        self.engine = Engine(model, weights) if is_engine(model) else None
        """Its plans end at the raw outputs, so only its graph and its settings are of use."""
        names = None if outputs is None else [outputs] if isinstance(outputs, str) else list(outputs)
        graph = self.engine.graph if self.engine else formats.read(model, weights, names)
        if names is not None:
            graph = graph.select(names)
        signature.refuse_sequences(graph, "weldnn.vision")
        self.stated, self._read = stated_in(graph.metadata), graph  # It holds the nodes that the values name.
        self.darknet = None if self.engine else _darknet_settings(model)
        """Darknet's [net] options, if that is the format."""
        self.inputs = list(graph.specs)
        graph, failures = _with_one_input(graph), []
        for channels, last in _arrangements(graph):
            try:
                self._arrange(graph, channels, last, size)
                break
            except ModelError as error:
                failures.append(error)
        else:
            self.require_size()
            raise failures[0]
        self._dequantize()
        self.sizing = self.stated.sizing if self.free and size is None else None

    def _arrange(self, graph: Graph, channels: int, last: bool, size: Any) -> None:
        (self.input,), self.channels, self.channels_last = graph.specs.values(), channels, last
        sides, declared = (
            (shape or (None,) * 4)[2 - last : 4 - last] for shape in (self.input.shape, self.input.declared)
        )
        self.free = not any(isinstance(n, int) for n in sides)
        """Whether the model takes any height and width."""
        if size is None and None in declared:
            size = sides if all(isinstance(n, int) for n in sides) else self.stated.preprocessing.size
        self._sized = size is not None or None not in declared
        if not self._sized:
            size = [n if isinstance(n, int) else _ANY_SIZE for n in sides]
        self.size: Shape = tuple(np.resize(np.array(declared if size is None else size), 2).tolist())
        self.graph, shapes = signature.admit_shapes(graph, {self.input.name: self.shape(1)})
        try:
            self._typed = specialize(self.graph, shapes)  # It holds its values' nodes.
            self.outputs, self.counted = self._typed.outputs, False
            """Typed, for one picture."""
        except DataDependentShape:
            self.outputs, self.counted = self._counted_outputs(), True

    def _counted_outputs(self) -> dict[str, Value]:
        """As the model declares them or, if it leaves too much open, as a blank picture gives them."""
        specs: list[Any] = [self._read.output_specs.get(name) for name in self.graph.outputs]
        if all(spec and spec.shape is not None for spec in specs) and isinstance((1, *specs[0].shape)[-1], int):
            types = [TensorType(s.dtype, tuple(n if isinstance(n, int) else FREE for n in s.shape)) for s in specs]
        else:
            with load(self.graph, device="cpu") as net:
                types = [TensorType(y.dtype, y.shape) for y in net.run(np.zeros(self.shape(1), np.uint8)).values()]
        return {name: Value(None, name, type) for name, type in zip(self.graph.outputs, types, strict=True)}

    def _dequantize(self) -> None:
        """An output in 8 bits or bfloat16 is read as the numbers that it stands for."""
        graph = self.graph
        for name, value in self.outputs.items():
            if is_bfloat16(value.dtype):
                graph = followed_by(graph, Cast(FLOAT32), [graph.outputs[name]], [name], graph.outputs)
            while value.node and isinstance(value.node.op, View):
                value = value.node.inputs[0]
            if value.node and isinstance(value.node.op, Quantize):
                steps = [Value(None, "", x.type, x.constant) for x in value.node.inputs[1:]]
                if all(x.constant and x.type.size == 1 and x.rank <= self.outputs[name].rank for x in steps):
                    graph = followed_by(graph, Dequantize(), [graph.outputs[name], *steps], [name], graph.outputs)
        if graph is not self.graph:
            self.graph, self._typed = graph, specialize(graph, {self.input.name: self.shape(1)})
            self.outputs = self._typed.outputs

    @property
    def takes_rounded(self) -> bool:
        """Whether pictures are resized to bytes as its makers do it. An 8-bit network may notice each byte."""
        nodes = () if self.input.dtype.kind == "f" else self.graph.nodes if self.counted else self._typed.nodes
        return self.stated.rounded or any(isinstance(node.op, Dequantize) for node in nodes)

    def require_size(self) -> None:
        if not self._sized:
            raise InputError(f"input {self.input} has a free size: give --size, or Preprocessing(size=...)")

    def shape(self, batch: int, size: Shape = ()) -> Shape:
        size = size or self.size
        return (batch, *size, self.channels) if self.channels_last else (batch, self.channels, *size)

    def shapes_at(self, batch: int, size: Shape = ()) -> list[Shape] | None:
        """The outputs' shapes, if the model takes such an input."""
        with contextlib.suppress(ModelError, DataDependentShape):
            return [
                y.shape for y in specialize(self.graph, {self.input.name: self.shape(batch, size)}).outputs.values()
            ]
        return None

    def describe_outputs(self) -> str:
        return ", ".join(f"{name}: {str(value.type).replace(str(FREE), 'n')}" for name, value in self.outputs.items())

    def named(self, pattern: str) -> list[str]:
        """The outputs whose names hold this."""
        return [name for name in self.outputs if re.search(pattern, name, re.IGNORECASE)]

    def only_output(self, what: str) -> Value:
        if len(self.outputs) != 1:
            raise ModelError(
                f"{what} takes one output, and the model has {self.describe_outputs()}; outputs= picks one"
            )
        return next(iter(self.outputs.values()))

    def implied(self, fit: str, usual: Preprocessing | None = None) -> Preprocessing:
        """What the format says, and else what is usual. Darknet trains with this fit unless its cfg letterboxes."""
        if self.darknet:
            fit = "letterbox" if self.darknet.flag("letter_box") else fit
            return Preprocessing(fit=fit, mean=0, std=255, bgr=False, fill=128)
        usual = usual or Preprocessing()
        return usual if is_float(self.input.dtype) else replace(usual, mean=128 * (self.input.dtype == np.int8), std=1)

    def labels(self, given: Labels, classes: int, background: bool = False) -> tuple[str, ...]:
        """A name for each class: the given ones, else those in the model's metadata, else the classes' numbers.

        There are 0 classes if the model does not show how many it has.
        """
        if given is None:
            stored = self.stated.names
            if background and set(stored) == set(range(classes - 1)) != set():
                return "background", *(stored[n] for n in range(classes - 1))
            count = classes or max(stored, default=-1) + 1
            stored = stored if count - 1 in stored else {}
            return tuple(stored.get(n, str(n)) for n in range(count))
        names = _lines(Path(given)) if isinstance(given, str | os.PathLike) else list(map(str, given))
        where = given if isinstance(given, str | os.PathLike) else "labels"
        if len(filled := list(filter(None, names))) in (classes, classes - background) and len(names) != classes:
            names = filled
        if background and len(names) == classes - 1:
            names.insert(0, "background")
        if classes and len(names) != classes:
            message = f"{where}: there are {len(names)} labels for the model's {classes} classes"
            if len(names) < classes:
                raise InputError(message)
            warnings.warn(f"{message}, so the first {classes} are used", RuntimeWarning, stacklevel=3)
        return tuple(names[: classes or None])


def followed_by(
    graph: Graph, op: Op, inputs: Iterable[Value], names: Iterable[str], others: Mapping[str, Value] | None = None
) -> Graph:
    """The graph whose outputs are those of one more node, and any others."""
    results = {name: Value(None, name) for name in names}
    node = Node(op, tuple(inputs), tuple(results.values()), ("results",))
    return replace(graph, nodes=[*graph.nodes, node], outputs={**(others or {}), **results}, output_specs={})


def preceded_by(graph: Graph, specs: Sequence[TensorSpec], inputs: Sequence[Value], ops: Mapping[str, Op]) -> Graph:
    """The graph with new inputs, from all of which an operator makes each old one. The caller keeps the old graph."""
    made = {graph.inputs[name]: Value(None, name) for name in ops}
    nodes = [Node(op, tuple(inputs), (made[graph.inputs[name]],), ("preprocessing",)) for name, op in ops.items()]
    for node in graph.nodes:
        nodes.append(twin := copy.copy(node))  # A node that is made anew would claim the outputs.
        twin.inputs = tuple(made.get(value, value) for value in node.inputs)
    outputs, tensors = ({k: made.get(v, v) for k, v in named.items()} for named in (graph.outputs, graph.tensors))
    named = {spec.name: value for spec, value in zip(specs, inputs, strict=True)}
    return Graph({spec.name: spec for spec in specs}, named, nodes, outputs, tensors, {}, graph.metadata)


def _with_one_input(graph: Graph) -> Graph:
    """A batch of pictures, from which come the inputs that only describe it, or one picture without a batch axis."""
    pictures = [spec for name, spec in graph.specs.items() if name not in _OTHER_INPUTS]
    if len(pictures) != 1:
        return graph
    spec, shape = pictures[0], pictures[0].shape or ()
    four_last = shape[3:] == (4,) and not any(isinstance(n, int) and n <= 4 for n in shape[1:3])
    if four_last and len(graph.specs) == 1 and spec.dtype.kind == "f":
        message = f"input {spec} gets zeros as its fourth channel, as MediaPipe's segmenters do without an earlier mask"
        warnings.warn(message, RuntimeWarning, stacklevel=2)
        colours = TensorSpec(spec.name, spec.dtype, (*shape[:3], 3))
        return preceded_by(graph, [colours], [Value(None, spec.name)], {spec.name: Pad(((0, 0),) * 3 + ((0, 1),))})
    alone = len(shape) == 3 and 3 in (shape[0], shape[2])
    if not alone and len(graph.specs) == 1:
        return graph
    makers: dict[str, Callable[..., Value]] = {
        name: partial(_OTHER_INPUTS[name], one) for name, one in graph.specs.items() if one is not spec
    }
    makers[spec.name] = lambda b, x: b.reshape(x, x.shape[alone:])
    batch = TensorSpec(spec.name, spec.dtype, (1, *shape)) if alone else spec
    return preceded_by(graph, [batch], [Value(None, spec.name)], {name: Apply(one) for name, one in makers.items()})


def _arrangements(graph: Graph) -> list[tuple[int, bool]]:
    """The number of channels, and whether they come last. If the model does not say, each is tried."""
    specs = list(graph.specs.values())
    shape = (specs[0].declared or specs[0].shape or (None,) * 4 * (specs[0].shape is None)) if len(specs) == 1 else ()
    every = [(3, False), (3, True), (1, False), (1, True)] if len(shape) == 4 else []
    found = [(n, last) for n, last in sorted(every, key=lambda one: one[1]) if shape[3 if last else 1] == n][:1]
    found = found or [(n, last) for n, last in every if not isinstance(shape[3 if last else 1], int)]
    if not found:
        raise ModelError(f"the model must take one batch of grey or colour pictures, not {', '.join(map(str, specs))}")
    # Only TensorFlow's graphs leave out even the rank, and their convolutions take a height for groups of channels.
    return sorted(found, key=lambda one: not one[1]) if specs[0].shape is None else found


def _darknet_settings(model: Any) -> Any:
    if (
        isinstance(model, str | bytes | os.PathLike)
        and formats.kind_of(source := formats.open_model(model)) == "darknet"
    ):
        return formats.reader("darknet").parse(source)[0]
    return None


def _lines(path: Path) -> list[str]:
    try:
        return [line.strip() for line in path.read_text(encoding="utf-8-sig").rstrip().splitlines()]
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise InputError(f"{path}: labels must be UTF-8 text, one to a line") from None
