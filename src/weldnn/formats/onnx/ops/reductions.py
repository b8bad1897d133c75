"""Reductions, running sums and the softmax family."""

import math
from collections.abc import Callable, Iterable

from weldnn.formats.onnx.ops.common import as_float, flipped, integers, number, positions, widened
from weldnn.formats.onnx.table import converts
from weldnn.graph.core import Value
from weldnn.graph.ops.index import CumSum
from weldnn.graph.ops.reduce import Softmax
from weldnn.graph.trace import Tracer
from weldnn.graph.types import INT64, normalize_axes, normalize_axis

Axes = Iterable[int]


def p_norm(b: Tracer, x: Value, p: int, axes: Axes) -> Value:
    if p == 1:
        return b.reduce(b.map("abs", x), "sum", axes)
    if p == 2:
        return b.map("sqrt", b.reduce(x * x, "sum", axes))
    return b.map("pow", b.reduce(b.map("pow", b.map("abs", x), p), "sum", axes), 1 / p)


def _mean(b: Tracer, x: Value, axes: Axes) -> Value:
    if x.dtype.kind == "f":
        return b.reduce(x, "mean", axes)
    return b.reduce(b.cast(x, INT64), "sum", axes) / math.prod(x.shape[axis] for axis in axes)


def _log_sum_exp(b: Tracer, x: Value, axes: Axes) -> Value:
    x = as_float(b, x)
    peak = b.reduce(x, "max", axes)
    shift = b.map("where", b.map("abs", peak) < math.inf, peak, 0)
    return b.map("log", b.reduce(b.map("exp", x - shift), "sum", axes)) + shift


def _plain(kind: str) -> Callable[[Tracer, Value, Axes], Value]:
    return lambda b, x, axes: b.reduce(x, kind, axes)


_REDUCTIONS: dict[str, Callable[[Tracer, Value, Axes], Value]] = {
    **{name: _plain(name.lower()) for name in ("Sum", "Max", "Min", "Prod")},
    "Mean": _mean,
    "L1": lambda b, x, axes: p_norm(b, x, 1, axes),
    "L2": lambda b, x, axes: p_norm(b, as_float(b, x), 2, axes),
    "SumSquare": lambda b, x, axes: b.reduce(x * x, "sum", axes),
    "LogSum": lambda b, x, axes: b.map("log", b.reduce(as_float(b, x), "sum", axes)),
    "LogSumExp": _log_sum_exp,
}


def _without(b: Tracer, y: Value, axes: Axes) -> Value:
    return b.reshape(y, [n for axis, n in enumerate(y.shape) if axis not in axes])


def _enter_reduction(op_type: str, function: Callable[[Tracer, Value, Axes], Value]) -> None:
    @converts(op_type, promoted=("axes",))
    def reduce(
        b: Tracer, x: Value, axes: Value | None = None, *, keepdims: bool = True, noop_with_empty_axes: bool = False
    ) -> Value:
        chosen = normalize_axes(integers(b, axes) or (() if noop_with_empty_axes else None), x.rank)
        y = b.cast(function(b, x, chosen), x.dtype)
        return y if keepdims else _without(b, y, chosen)


def _enter_search(op_type: str) -> None:
    @converts(op_type)
    def search(b: Tracer, x: Value, *, axis: int = 0, keepdims: bool = True, select_last_index: bool = False) -> Value:
        found = b.reduce(flipped(b, x, axis) if select_last_index else x, op_type.lower(), [axis], keepdims)
        return x.shape[axis] - 1 - found if select_last_index else found


def _hardmax(b: Tracer, x: Value, axes: tuple[int, ...]) -> Value:
    rows = b.flatten(x, axes[0], axes[-1])
    chosen = b.map("equal", b.reduce(rows, "argmax", axes[:1]), positions(b, rows.shape[axes[0]], axes[0], rows.rank))
    return b.reshape(b.cast(chosen, x.dtype), x.shape)


def _enter_softmax(op_type: str, function: Callable[[Tracer, Value, tuple[int, ...]], Value]) -> None:
    @converts(op_type)
    def from_axis_on(b: Tracer, x: Value, *, axis: int = 1) -> Value:
        return function(b, x, tuple(range(normalize_axis(axis, x.rank), x.rank)))

    @converts(op_type, since=13)
    def on_axis(b: Tracer, x: Value, *, axis: int = -1) -> Value:
        return function(b, x, (normalize_axis(axis, x.rank),))


for _name, _function in _REDUCTIONS.items():
    _enter_reduction(f"Reduce{_name}", _function)
_enter_search("ArgMax")
_enter_search("ArgMin")
_enter_softmax("Softmax", lambda b, x, axes: b.apply(Softmax(axes), x))
_enter_softmax("LogSoftmax", lambda b, x, axes: b.apply(Softmax(axes, log=True), x))
_enter_softmax("Hardmax", _hardmax)


def _cumulative(
    b: Tracer, x: Value, axis: Value, exclusive: bool, reverse: bool, start: int, scan: Callable[[Value, int], Value]
) -> Value:
    along = normalize_axis(int(number(b, axis)), x.rank)
    terms = flipped(b, x, along) if reverse else x
    if exclusive:
        terms = b.slice(b.pad(terms, [(i == along, 0) for i in range(x.rank)], value=start), along, 0, -1)
    y = b.cast(scan(widened(b, terms), along), x.dtype)
    return flipped(b, y, along) if reverse else y


@converts("CumSum")
def cumulative_sum(b: Tracer, x: Value, axis: Value, *, exclusive: bool = False, reverse: bool = False) -> Value:
    return _cumulative(b, x, axis, exclusive, reverse, 0, lambda x, along: b.apply(CumSum(along), x))


def _running(b: Tracer, x: Value, axis: int, combine: Callable[[Value, Value], Value]) -> Value:
    """Each element combined with all before it. Each turn doubles how far back the results reach."""
    for bit in range(max(int(x.shape[axis]) - 1, 0).bit_length()):
        done, rest = b.slice(x, axis, 0, 1 << bit), b.slice(x, axis, 1 << bit, None)
        x = b.concat([done, combine(b.slice(x, axis, 0, -(1 << bit)), rest)], axis)
    return x


@converts("CumProd")
def cumulative_product(b: Tracer, x: Value, axis: Value, *, exclusive: bool = False, reverse: bool = False) -> Value:
    return _cumulative(b, x, axis, exclusive, reverse, 1, lambda x, along: _running(b, x, along, Value.__mul__))


@converts("LogCumSumExp")
def log_cumulative_sum_exp(b: Tracer, x: Value, *, axis: int = 0) -> Value:
    def log_add_exp(x: Value, y: Value) -> Value:
        gap = b.map("where", b.map("equal", x, y), 0, -b.map("abs", x - y))  # Infinities may be equal.
        return b.map("max", x, y) + b.map("softplus", gap)

    return b.cast(_running(b, widened(b, x), normalize_axis(axis, x.rank), log_add_exp), x.dtype)
