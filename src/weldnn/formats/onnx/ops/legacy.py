"""Opsets 1 to 6, and the experimental operators that ONNX dropped in 1.5 and old exporters still write."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, Literal

from weldnn.formats.onnx.ops import norms, pointwise, shapes  # noqa: F401 (it enters what is wrapped here)
from weldnn.formats.onnx.ops.common import full, number, sizes_in
from weldnn.formats.onnx.table import CONVERTERS, Floats, Ints, converts
from weldnn.graph.core import Value
from weldnn.graph.trace import Tracer
from weldnn.graph.types import FLOAT32, INT64, DType, normalize_axis, require


def _until(
    op_type: str, opset: int, wraps: Callable[..., Any] | None = None
) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Enters a function as the operator's meaning before this opset."""
    CONVERTERS[op_type][:] = [replace(c, since=max(c.since, opset)) for c in CONVERTERS[op_type]]
    return converts(op_type, wraps=wraps)


def _enter_broadcasting(op_type: str) -> None:
    function = CONVERTERS[op_type][0].function

    @_until(op_type, 7)
    def aligned(b: Tracer, x: Value, y: Value, *, axis: int | None = None, broadcast: bool = False) -> Value:
        """The second operand lines up with the first one's axes from `axis` on, or else with its last."""
        if broadcast and axis is not None and y.rank:
            rest = x.rank - normalize_axis(axis, x.rank) - y.rank
            require(rest >= 0 or y.type.size == 1, f"shape {y.shape} does not fit in {x.shape} from axis {axis} on")
            y = b.reshape(y, (*y.shape, *[1] * rest))
        return function(b, x, y)


for _op_type in "Add", "Sub", "Mul", "Div", "Pow", "And", "Or", "Xor", "Equal", "Greater", "Less":
    _enter_broadcasting(_op_type)


@_until("Tile", 6)
def tile(b: Tracer, x: Value, tiles: Value, axis: Value | None = None) -> Value:
    """Some exporters wrote the later form, without an axis, in these opsets too."""
    if axis is not None:
        along = normalize_axis(int(number(b, axis)), x.rank)
        tiles = b.constant([number(b, tiles) if i == along else 1 for i in range(x.rank)], INT64)
    return shapes.tile(b, x, tiles)


@_until("MeanVarianceNormalization", 9, wraps=norms.mean_variance_norm)
def mean_variance_norm(
    b: Tracer, x: Value, *, across_channels: bool = False, normalize_variance: bool = True, **attributes: Any
) -> Value:
    """The statistics span the batch, as onnxruntime's do."""
    attributes.setdefault("axes", tuple(axis for axis in range(x.rank) if across_channels or axis != 1))
    if normalize_variance:
        return norms.mean_variance_norm(b, x, **attributes)
    return x - b.reduce(x, "mean", attributes["axes"])


converts("DynamicSlice")(shapes.slices)


@converts("ImageScaler")
def image_scaler(b: Tracer, x: Value, *, bias: Floats = (), scale: float = 1.0) -> Value:
    return b.affine(x * scale, None, b.constant(bias) if bias else None)


@converts("Affine")
def affine(b: Tracer, x: Value, *, alpha: float = 1.0, beta: float = 0.0) -> Value:
    return x * alpha + beta


@converts("Scale")
def scaled(b: Tracer, x: Value, *, scale: float = 1.0) -> Value:
    return x * scale


@converts("ScaledTanh")
def scaled_tanh(b: Tracer, x: Value, *, alpha: float, beta: float) -> Value:
    return b.map("tanh", x * beta) * alpha


@converts("ParametricSoftplus")
def parametric_softplus(b: Tracer, x: Value, *, alpha: float, beta: float) -> Value:
    return b.map("softplus", x * beta) * alpha


@converts("Crop")
def crop(b: Tracer, x: Value, *, border: Ints, scale: Ints = ()) -> Value:
    """`border` is left, top, right and bottom. `scale`, a height and a width, takes the place of the last two."""
    require(x.rank == len(border) == 4 and len(scale) in (0, 2), "it takes 4 axes, 4 borders, and 2 sizes or none")
    for axis, start, end in (2, border[1], border[3]), (3, border[0], border[2]):
        stop = start + scale[axis - 2] if scale else x.shape[axis] - end
        require(0 <= start <= stop <= x.shape[axis], f"positions {start} to {stop} are outside axis {axis}")
        x = b.slice(x, axis, start, stop)
    return x


@converts("ConstantFill")
def constant_fill(
    b: Tracer,
    x: Value | None = None,
    *,
    dtype: DType = FLOAT32,
    extra_shape: Ints = (),
    input_as_shape: Literal[0, 1] = 0,
    shape: Ints = (),
    value: float = 0.0,
) -> Value:
    sizes = [*(shape if x is None else sizes_in(b, x) if input_as_shape else x.shape), *extra_shape]
    require(all(n >= 0 for n in sizes), f"{sizes} has a negative size")
    return full(b, sizes, value, dtype)
