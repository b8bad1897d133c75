"""Puts `Quantize` and `Dequantize` into a float graph, where calibration has found scales.

A tensor is quantised once, where it is computed, and all its readers take the dequantised value. What only moves
elements keeps their grid. A node that the scales do not know stays in floats, so the result is right for any graph.
"""

from collections import Counter
from typing import NamedTuple

import numpy as np

from weldnn.graph.core import Graph, Node, Value
from weldnn.graph.op import Op
from weldnn.graph.ops.conv import Conv, ConvTranspose, MatMul
from weldnn.graph.ops.fused import PRODUCTS
from weldnn.graph.ops.pool import MaxPool
from weldnn.graph.ops.quantize import Dequantize, Quantize
from weldnn.graph.ops.resample import Take
from weldnn.graph.ops.shape import Concat, Pad, Repeat, Slice, View
from weldnn.graph.options import Options
from weldnn.graph.scales import Grid
from weldnn.graph.trace import Copy, Tracer
from weldnn.graph.types import FLOAT32, Array, DType
from weldnn.passes.fold import merge_shifts
from weldnn.passes.rewrite import function_of, rewrite

LARGEST = {"int8": 127.0, "fp8": 448.0}


def stored_type(precision: str) -> DType:
    if precision == "int8":
        return np.dtype(np.int8)
    import ml_dtypes

    return np.dtype(ml_dtypes.float8_e4m3fn)


def keys_of(graph: Graph) -> dict[Value, str]:
    """A name for each input and each node's first result in a simplified graph, which is the same at any input size.

    Engines hold these names.
    """
    keys, seen = {value: f"{name}|input" for name, value in graph.inputs.items()}, Counter[str]()
    for node in graph.nodes:
        stem = f"{node.name}|{function_of(node.op) or type(node.op).__name__}"
        keys[node.outputs[0]] = f"{stem}|{seen[stem]}"
        seen[stem] += 1
    return keys


def moved(node: Node | None) -> tuple[Value, ...]:
    """The tensors whose elements, or zeros, are all that a node's result is made of. None if it computes."""
    if node is None or len(node.outputs) > 1:
        return ()
    match node.op:
        case Concat():
            return () if any(part.constant for part in node.inputs) else node.inputs
        case View() | MaxPool() | Pad(value=0) | Take(fill=0):
            return () if node.inputs[0].constant else node.inputs[:1]
    return ()


def keeps_channels(node: Node) -> bool:
    """Whether each channel of what a node has `moved` is one whole channel of an input."""
    match node.op:
        case _ if node.outputs[0].rank < 3:
            return False
        case Pad(pads):
            return not any(pads[1])
        case Repeat(factors):
            return factors[1] == 1
        case Take(axes):
            return 1 not in axes
    return node.op == Concat(1) or isinstance(node.op, Slice | MaxPool)


def moved_gains(op: Op, parts: list[Array]) -> Array:
    """The gains of the result of an operator that `keeps_channels`, from those of its inputs."""
    gains = np.concatenate(parts)
    return gains[op.start : op.stop : op.step] if isinstance(op, Slice) and op.axis == 1 else gains


def evened_weights(b: Tracer, op: Op, w: Value, gains: Array | None) -> Value:
    """A product's weights in float32, for an input that has these gains."""
    w = b.cast(w, FLOAT32)
    if gains is None:
        return w
    assert isinstance(op, Conv)
    grouped = b.reshape(w, (op.groups, w.shape[0] // op.groups, w.shape[1], -1))
    return b.reshape(grouped / b.constant(gains.reshape(op.groups, 1, -1, 1), FLOAT32), w.shape)


def rounded_weights(b: Tracer, op: Op, w: Value, precision: str) -> tuple[Value, Value]:
    """Float32 weights in 8 bits, and a scale for each output channel."""
    assert w.constant
    axis = int(not isinstance(op, Conv))
    peaks, shape = w.constant.peaks(axis) / LARGEST[precision], (-1, *[1] * (w.rank - 1 - axis))
    scale = b.constant(np.where(peaks >= np.finfo(FLOAT32).tiny, peaks, 1).reshape(shape), FLOAT32)
    return b.apply(Quantize(stored_type(precision)), w, scale, b.constant(0, FLOAT32)), scale


def _round_trip(b: Tracer, x: Value, grid: Grid, precision: str, has_gains: bool = False) -> Value:
    """A tensor quantised and dequantised, in float32 and with its gains on it."""
    x, scale, zero = b.cast(x, FLOAT32), b.constant(grid.scale, FLOAT32), b.constant(grid.zero, FLOAT32)
    if grid.gains is not None and not has_gains:
        x = x * _by_channel(b, grid.gains, x)
    return b.apply(Dequantize(), b.apply(Quantize(stored_type(precision)), x, scale, zero), scale, zero)


def _without_gains(b: Tracer, x: Value, grid: Grid) -> Value:
    """What `_round_trip` gave, dequantised by channel, so that a reader takes the 8 bits as it does without gains."""
    assert x.node
    q, _, zero = x.node.inputs
    return x if grid.gains is None else b.apply(Dequantize(), q, _by_channel(b, grid.scale / grid.gains, x), zero)


def _by_channel(b: Tracer, numbers: Array, like: Value) -> Value:
    return b.constant(numbers.reshape(-1, *[1] * (like.rank - 2)), FLOAT32)


class _Stored(NamedTuple):
    value: Value
    """Dequantised, with its gains still on it."""
    grid: Grid


class _Quantizer:
    def __init__(self, graph: Graph, options: Options) -> None:
        assert options.scales
        self._graph, self._options, self._scales = graph, options, options.scales
        self._b, self._keys = Tracer(), keys_of(graph)
        self._copy = Copy(self._b, graph)
        self._stored: dict[Value, _Stored] = {}
        self._unrounded: dict[Value, Value] = {}
        self.products: set[Node] = set()
        """The given graph's nodes that have become 8-bit products."""

    def run(self) -> Graph:
        b, copy, graph = self._b, self._copy, self._graph
        for name, value in graph.inputs.items():
            copy[value].fits_half = value.fits_half
            with b.layer(name):
                self._round(value)
        for node in graph.nodes:
            with b.layer(*node.names, origin=node.origin):
                self._add(node)
        copy.update({value: self._exact(value) for value in graph.outputs.values()})
        return copy.finish(graph)

    def _add(self, node: Node) -> None:
        copy, result = self._copy, node.outputs[0]
        if not self._options.keep_fp32.isdisjoint(node.names):
            copy.record(node.outputs, self._b.repeat(node, [*map(self._exact, node.inputs)]))
        elif not self._move(node):
            product = self._product(node)
            copy.record(node.outputs, [product] if product else self._b.repeat(node, [copy[x] for x in node.inputs]))
            self._round(result)

    def _round(self, value: Value) -> None:
        grid = self._scales.tensors.get(self._keys[value])
        if not grid or (grid.gains is not None and value.shape[1:2] != grid.gains.shape):
            return
        self._unrounded[value] = self._copy[value]
        self._store(value, self._copy[value], grid)

    def _store(self, value: Value, x: Value, grid: Grid, has_gains: bool = False) -> None:
        x = _round_trip(b := self._b, x, grid, self._options.precision, has_gains)
        self._stored[value] = _Stored(x, grid)
        self._copy.record([value], [b.cast(_without_gains(b, x, grid), value.dtype)])

    def _move(self, node: Node) -> bool:
        sources = moved(node)
        if not sources or not all(source in self._stored for source in sources):
            return False
        values, grids = zip(*(self._stored[source] for source in sources), strict=True)
        if len({(grid.scale, grid.zero) for grid in grids}) > 1:
            return False
        gains = None
        if any(grid.gains is not None for grid in grids):
            if not keeps_channels(node):
                return False
            parts = [np.ones(x.shape[1]) if g.gains is None else g.gains for x, g in zip(sources, grids, strict=True)]
            gains = moved_gains(node.op, parts)
        x = self._b.apply(node.op, *values, *(self._copy[table] for table in node.inputs[len(sources) :]))
        self._store(node.outputs[0], x, Grid(grids[0].scale, grids[0].zero, gains), has_gains=True)
        return True

    def _product(self, node: Node) -> Value | None:
        """A product that reads a stored tensor directly: in 8 bits, or else with the gains in its float weights."""
        b, op, result = self._b, node.op, node.outputs[0]
        if not isinstance(op, Conv | ConvTranspose | MatMul) or not (x := self._stored.get(node.inputs[0])):
            return None
        if not node.inputs[1].constant or not (isinstance(op, Conv) or x.grid.gains is None):
            return None
        shift = self._scales.layers.get(self._keys[result])
        if shift is None and x.grid.gains is None:
            return None
        w = evened_weights(b, op, self._copy[node.inputs[1]], x.grid.gains)
        if shift is not None:
            w = b.apply(Dequantize(), *rounded_weights(b, op, w, self._options.precision), b.constant(0, FLOAT32))
            self.products.add(node)
        y = b.apply(op, x.value, w)
        y.fits_half = result.fits_half
        if shift is not None and shift.any():
            y = y + (b.constant(shift, FLOAT32) if isinstance(op, MatMul) else _by_channel(b, shift, y))
        return b.cast(y, result.dtype)

    def _exact(self, value: Value) -> Value:
        """A tensor as it was before it was rounded, for outputs and for layers that are kept in float32."""
        if value in self._stored and value not in self._unrounded:
            assert value.node
            with self._b.layer(*value.node.names, origin=value.node.origin):
                (self._unrounded[value],) = self._b.repeat(value.node, [*map(self._exact, value.node.inputs)])
        return self._unrounded.get(value) or self._copy[value]


def apply_scales(graph: Graph, options: Options) -> Graph:
    """A simplified graph in the 8-bit precision that was calibrated, if one was."""
    return rewrite(_Quantizer(graph, options).run(), (merge_shifts,)) if options.scales else graph


def float_products(graph: Graph, options: Options) -> tuple[int, list[tuple[Node, str]]]:
    """How many of a simplified graph's products `apply_scales` puts in 8 bits; and the others, each with the reason."""
    assert options.scales
    (quantizer := _Quantizer(graph, options)).run()
    keys, others = keys_of(graph), []
    for node in graph.nodes:
        if isinstance(node.op, PRODUCTS) and node not in quantizer.products:
            reason = options.scales.reasons.get(keys[node.outputs[0]], "its input was not calibrated")
            others.append((node, reason if options.keep_fp32.isdisjoint(node.names) else "kept in fp32"))
    return len(quantizer.products), others
