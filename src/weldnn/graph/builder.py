"""The graph builder."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar, Literal, ParamSpec, TypeVar

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from weldnn.errors import ModelError
from weldnn.graph.activations import ACTIVATIONS
from weldnn.graph.constant import Constant
from weldnn.graph.core import Graph, Node, Value
from weldnn.graph.op import Op
from weldnn.graph.ops import conv, pointwise, pool, reduce, resample, shape
from weldnn.graph.types import FLOAT32, FLOAT64, FP8, TensorSpec, Unsupported, real, require, several, whole
from weldnn.graph.window import Padding, Sizes, Window

Operand = Value | ArrayLike
P = ParamSpec("P")
R = TypeVar("R")

MAX_NODES = 200_000
"""In a graph as it is read, and once its composites are expanded."""

_map = functools.cache(pointwise.Map)


def _checked(method: Callable[P, R]) -> Callable[P, R]:
    """Turns a reason into an error that names the builder's method."""

    @functools.wraps(method)
    def checked(*args: P.args, **kwargs: P.kwargs) -> R:
        try:
            return method(*args, **kwargs)
        except Unsupported as reason:
            if type(args[0]) is not Builder:  # Inside a reader or a composite, the caller knows the layer.
                raise
            raise ModelError(f"{method.__name__}: {reason}") from None

    return checked


class Builder:
    """Builds a graph for `weldnn.load`. Tensors are (batch, channels, ...); an array may stand for any of them.

    Shapes are checked when the graph is loaded, since sizes may be free until then.
    """

    _copies: ClassVar[bool] = True
    """Even a read-only array may be a view of memory that the caller changes. A file's reader owns its arrays."""

    def __init__(self) -> None:
        self._graph = Graph({}, {}, [], {})
        self._names: tuple[str, ...] = ()
        self._origin = ""
        self._unbuilt = [self] if type(self) is Builder else []  # A caller's values keep it alive until `build`.

    @_checked
    def input(
        self,
        name: str,
        shape: Iterable[int | str | None] | None,
        dtype: DTypeLike = np.float32,
        declared: Iterable[int] | None = None,
    ) -> Value:
        """A free size is a name or None. `declared` is the shape to prepare when the caller gives none."""
        require(name not in self._graph.inputs, f"there is an input named {name!r} already")
        sizes = None if shape is None else tuple(n if n is None or isinstance(n, str) else int(n) for n in shape)
        require(all(n >= 0 for n in sizes or () if isinstance(n, int)), f"shape {sizes} has a negative size")
        spec = TensorSpec(name, np.dtype(dtype), sizes, None if declared is None else tuple(map(int, declared)))
        self._graph.specs[name] = spec
        value = self._graph.inputs[name] = self.name(Value(self), name)
        return value

    @_checked
    def constant(self, array: ArrayLike, dtype: DTypeLike | None = None) -> Value:
        """Floats become float32, unless they are float16 or a type is given. The array is copied."""
        data = np.asarray(array, dtype)
        require(data.dtype.kind in "fiub" or data.dtype.name == FP8, f"a constant must hold numbers, not {data.dtype}")
        stored = FLOAT32 if dtype is None and data.dtype == FLOAT64 else data.dtype
        if self._copies or stored != data.dtype:
            distinct = data[*(slice(None if stride else 1) for stride in data.strides), ...]
            data = np.broadcast_to(distinct.astype(stored, "C"), data.shape)
        return self.wrap(Constant.of(data, by_content=False))

    def name(self, value: Value, name: str) -> Value:
        """Names a tensor, so that `outputs=` and `keep_fp32=` can refer to it."""
        value.name = value.name or name
        self._graph.tensors[name] = value
        return value

    @_checked
    def build(self, outputs: Value | Mapping[str, Value], metadata: Mapping[str, str] | None = None) -> Graph:
        """The graph that computes these outputs. A lone one without a name is called "output"."""
        named = {outputs.name or "output": outputs} if isinstance(outputs, Value) else outputs
        require(isinstance(named, Mapping) and named, "outputs must be a tensor or a mapping from names to tensors")
        g = self._graph
        self._unbuilt.clear()
        results = {name: self._value(value) for name, value in named.items()}
        return Graph(dict(g.specs), dict(g.inputs), list(g.nodes), results, dict(g.tensors), {}, dict(metadata or {}))

    @_checked
    def conv(
        self,
        x: Operand,
        weights: Operand,
        bias: Operand | None = None,
        *,
        stride: Sizes = 1,
        padding: Padding = 0,
        dilation: Sizes = 1,
        groups: int = 1,
    ) -> Value:
        """Weights are (outputs, inputs / groups, ...).

        Padding is "valid", "same", "same_lower", a number, or for each axis a number or a (before, after) pair.
        """
        y = self.apply(conv.Conv(Window.of(1, stride, padding, dilation), whole(groups, "groups")), x, weights)
        return self.affine(y, None, bias)

    @_checked
    def conv_transpose(
        self,
        x: Operand,
        weights: Operand,
        bias: Operand | None = None,
        *,
        stride: Sizes = 1,
        padding: Padding = 0,
        dilation: Sizes = 1,
        groups: int = 1,
    ) -> Value:
        """Weights are (inputs, outputs / groups, ...). Padding crops the result; a negative one extends it."""
        y = self.apply(conv.ConvTranspose(Window.of(1, stride, padding, dilation), whole(groups, "groups")), x, weights)
        return self.affine(y, None, bias)

    def matmul(self, a: Operand, b: Operand) -> Value:
        return self.apply(conv.MatMul(), a, b)

    def linear(self, x: Operand, weights: Operand, bias: Operand | None = None) -> Value:
        """A dense layer on the last axis. Weights are (outputs, inputs)."""
        return self.apply(conv.Linear(), x, weights, bias)

    @_checked
    def map(self, function: str, *operands: Operand) -> Value:
        """A scalar function such as "exp", "max" or "where", with broadcasting. Numbers take the tensors' type."""
        if set(map(type, operands)) == {Value}:
            return self.apply_many(_map(function), operands, 1)[0]
        values = [x if isinstance(x, int | float | np.number) else self._value(x) for x in operands]
        tensors = [x for x in values[function == "where" :] if isinstance(x, Value)]
        if tensors:
            numbers = (x.item() if isinstance(x, np.number) else x for x in values)
            values = [x if isinstance(x, Value) else self.apply(pointwise.Literal(x), tensors[0]) for x in numbers]
        return self.apply(_map(function), *values)

    def cast(self, x: Operand, dtype: DTypeLike) -> Value:
        return self.apply(pointwise.Cast(np.dtype(dtype)), x)

    @_checked
    def activation(self, x: Operand, name: str, **parameters: Any) -> Value:
        """For example `activation(x, "relu", slope=0.1)`. The manual lists the names and their parameters."""
        require(name in ACTIVATIONS, f"activation {name!r} is none of {', '.join(ACTIVATIONS)}")
        if parameters:
            known = list(inspect.signature(ACTIVATIONS[name]).parameters)[1:]
            require(set(parameters) <= set(known), f"{name} takes {known or 'no parameters'}, not {list(parameters)}")
            for key, value in parameters.items():
                if not isinstance(value, Value | np.ndarray):
                    real(value, key)
        return ACTIVATIONS[name](self._value(x), **parameters)

    @_checked
    def eltwise(self, inputs: Iterable[Operand], op: str = "sum", coeffs: Iterable[float] | None = None) -> Value:
        """`op` is sum, product, max, min, sub or div. A sum may take one coefficient for each input."""
        factors = None if coeffs is None else _reals(coeffs, "coeffs")
        return self.apply(pointwise.Eltwise(op, factors), *several(inputs, "inputs"))

    def shortcut(self, x: Operand, other: Operand) -> Value:
        """Adds the channels that both have. The result has x's shape."""
        return self.apply(pointwise.Shortcut(), x, other)

    def affine(self, x: Operand, scale: Operand | None, shift: Operand | None, axis: int = 1) -> Value:
        """`x * scale + shift`, where the two line up with x's axes from `axis` on. Either may be None."""
        if scale is None and shift is None:
            return self._value(x)
        return self.apply(pointwise.ChannelAffine(axis), x, scale, shift)

    @_checked
    def batch_norm(
        self,
        x: Operand,
        mean: Operand,
        var: Operand,
        scale: Operand | None = None,
        shift: Operand | None = None,
        eps: float = 1e-5,
    ) -> Value:
        return self.apply(pointwise.BatchNorm(real(eps, "eps")), x, mean, var, scale, shift)

    @_checked
    def mvn(self, x: Operand, split_axis: int = 2, normalize_variance: bool = True, eps: float = 1e-9) -> Value:
        """Normalises the axes from `split_axis` on. With `affine` after it, this is instance norm or layer norm."""
        return self.apply(reduce.MVN(whole(split_axis, "split_axis"), normalize_variance, real(eps, "eps")), x)

    @_checked
    def group_norm(self, x: Operand, groups: int, eps: float = 1e-5) -> Value:
        return self.apply(reduce.GroupNorm(whole(groups, "groups"), real(eps, "eps")), x)

    @_checked
    def max_pool(
        self,
        x: Operand,
        kernel: Sizes,
        *,
        stride: Sizes | None = None,
        padding: Padding = 0,
        dilation: Sizes = 1,
        ceil_mode: bool = False,
        return_indices: bool = False,
    ) -> Any:
        """The stride defaults to the kernel. With `return_indices`, gives (values, positions within each plane)."""
        window = Window.of(kernel, kernel if stride is None else stride, padding, dilation, ceil_mode)
        if return_indices:
            return self.apply_many(pool.MaxPool(window, "plane"), [x], 2)
        return self.apply(pool.MaxPool(window), x)

    @_checked
    def average_pool(
        self,
        x: Operand,
        kernel: Sizes,
        *,
        stride: Sizes | None = None,
        padding: Padding = 0,
        dilation: Sizes = 1,
        ceil_mode: bool = False,
        count_padding: bool = False,
    ) -> Value:
        window = Window.of(kernel, kernel if stride is None else stride, padding, dilation, ceil_mode)
        return self.apply(pool.AveragePool(window, count_padding), x)

    def global_pool(self, x: Operand, kind: Literal["mean", "max"] = "mean") -> Value:
        """Pools each plane to size 1."""
        return self.apply(pool.GlobalPool(kind), x)

    @_checked
    def max_unpool(
        self,
        x: Operand,
        indices: Operand,
        kernel: Sizes,
        *,
        stride: Sizes | None = None,
        padding: Padding = 0,
        output_size: Sequence[int] | Value | None = None,
    ) -> Value:
        """`output_size` is the spatial size, or a tensor that has it. By default it is what the window implies."""
        window = Window.of(kernel, kernel if stride is None else stride, padding)
        if isinstance(output_size, Value):
            return self.apply(pool.UnpoolLike(window), x, indices, output_size)
        spatial = None if output_size is None else _ints(output_size, "output_size")
        return self.apply(pool.MaxUnpool(window, spatial), x, indices)

    @_checked
    def reduce(self, x: Operand, kind: str, axes: Iterable[int] | None = None, keepdims: bool = True) -> Value:
        """`kind` is sum, mean, max, min, prod, argmax or argmin."""
        return self.apply(reduce.Reduction(kind, None if axes is None else _ints(axes, "axes"), keepdims), x)

    def softmax(self, x: Operand, axis: int = -1) -> Value:
        return self.apply(reduce.Softmax((axis,)), x)

    @_checked
    def reshape(self, x: Operand, sizes: Iterable[int]) -> Value:
        return self.apply(shape.Reshape(_ints(sizes, "sizes")), x)

    def flatten(self, x: Operand, first: int = 1, last: int = -1) -> Value:
        return self.apply(shape.Flatten(first, last), x)

    @_checked
    def transpose(self, x: Operand, order: Iterable[int]) -> Value:
        return self.apply(shape.Transpose(_ints(order, "order")), x)

    @_checked
    def slice(self, x: Operand, axis: int, start: int | None, stop: int | None, step: int = 1) -> Value:
        first, last = (None if n is None else whole(n, "a bound") for n in (start, stop))
        return self.apply(shape.Slice(whole(axis, "axis"), first, last, whole(step, "step")), x)

    @_checked
    def split(self, x: Operand, parts: int | Iterable[int], axis: int = 1) -> tuple[Value, ...]:
        """`parts` is a number of equal parts, or their sizes."""
        op = shape.Split(axis, parts if isinstance(parts, int) else _ints(parts, "parts"))
        count = op.parts if isinstance(op.parts, int) else len(op.parts)
        require(count > 0, f"cannot split into {count} parts")
        return self.apply_many(op, [x], count)

    @_checked
    def concat(self, parts: Iterable[Operand], axis: int = 1) -> Value:
        return self.apply(shape.Concat(axis), *several(parts, "parts"))

    @_checked
    def pad(self, x: Operand, pads: Iterable[Sequence[int]], mode: str = "constant", value: float = 0) -> Value:
        """`pads` has a (before, after) pair for every axis. `mode` is constant, reflect, edge or wrap."""
        pairs = [_ints(pair, "an axis's pads") for pair in several(pads, "pads")]
        require(all(len(pair) == 2 for pair in pairs), "pads must hold a (before, after) pair for every axis")
        fill = np.asarray(value)  # The caller may change an array that is given for it.
        require(fill.size == 1 and fill.dtype.kind in "fiub", f"value must be a number, not {value!r}")
        return self.apply(shape.Pad(tuple((before, after) for before, after in pairs), mode, fill.item()), x)

    @_checked
    def resize(
        self,
        x: Operand,
        *,
        sizes: Iterable[int] | None = None,
        scales: Iterable[float] | None = None,
        mode: str = "nearest",
        align_corners: bool = False,
    ) -> Value:
        """Resizes the last axes as PyTorch's `interpolate` does. `mode` is nearest, linear or cubic."""
        op = resample.Resize(
            _ints(sizes, "sizes") if sizes else None, _reals(scales, "scales") if scales else None, mode
        )
        if align_corners:
            op = replace(op, coordinates="align_corners")
        elif mode == "nearest":
            op = replace(op, coordinates="asymmetric", rounding="floor")
        return self.apply(op, x)

    @contextlib.contextmanager
    def layer(self, *names: str, origin: str = "") -> Iterator[None]:
        """Names the nodes added inside, for errors and reports. `origin` is the layer's place in a file."""
        outer, self._names, self._origin = (self._names, self._origin), names, origin
        try:
            yield
        finally:
            self._names, self._origin = outer

    # The rest serves readers, composites and passes, and is not public.

    def apply(self, op: Op, *inputs: Operand | None) -> Value:
        return self.apply_many(op, inputs, 1)[0]

    @_checked
    def apply_many(self, op: Op, inputs: Iterable[Operand | None], count: int) -> tuple[Value, ...]:
        """Adds a node with `count` outputs."""
        return self._append(op, self._values(inputs), tuple(Value(self) for _ in range(count)))

    def wrap(self, constant: Constant) -> Value:
        return Value(self, "", constant.type, constant)

    def _append(self, op: Op, inputs: tuple[Value, ...], outputs: tuple[Value, ...]) -> tuple[Value, ...]:
        nodes = self._graph.nodes
        check_node_count(len(nodes) + 1, self._origin or "the graph")
        names = self._names or (f"{type(op).__name__.lower()}_{len(nodes)}",)
        nodes.append(Node(op, inputs, outputs, names, self._origin))
        return outputs

    def _value(self, x: Operand) -> Value:
        if not isinstance(x, Value):
            return self.constant(x)
        if x._builder() is not self:  # Not `require`: writing the reason out would take a sixth of all planning.
            raise Unsupported(f"{x!r} belongs to another builder")
        return x

    def _values(self, inputs: Iterable[Operand | None]) -> tuple[Any, ...]:
        return tuple(
            [x if x is None or (type(x) is Value and x._builder() is self) else self._value(x) for x in inputs]
        )


def check_node_count(count: int, where: str) -> None:
    """Readers also call it with a file's count of layers, before they read any."""
    if count > MAX_NODES:
        raise ModelError(f"{where}: it is over the limit of {MAX_NODES} nodes")


def _ints(numbers: Iterable[int], what: str) -> tuple[int, ...]:
    return tuple([n if type(n) is int else whole(n, f"each of {what}") for n in several(numbers, what)])


def _reals(numbers: Iterable[float], what: str) -> tuple[float, ...]:
    return tuple(real(n, f"each of {what}") for n in several(numbers, what))
