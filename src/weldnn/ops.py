"""Single operators as functions on arrays. Tensors are (batch, channels, ...).

Each call plans anew; to repeat one at speed, build a graph and load it. Results have the input's float type.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from weldnn.errors import InputError, ModelError
from weldnn.graph.builder import Builder
from weldnn.graph.core import Value
from weldnn.graph.op import as_tuple
from weldnn.graph.options import EIGHT_BITS
from weldnn.graph.types import FLOAT16, FLOAT32, Array
from weldnn.graph.window import Padding, Sizes
from weldnn.net import load

__all__ = ["conv", "eltwise", "max_pool", "max_unpool", "mvn", "shortcut"]

Activation = str | tuple[str, Mapping[str, float]]


def conv(
    x: ArrayLike,
    weights: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    stride: Sizes = 1,
    padding: Padding = 0,
    dilation: Sizes = 1,
    groups: int = 1,
    activation: Activation = "identity",
    residual: ArrayLike | None = None,
    residual_after_activation: bool = False,
    device: str = "auto",
    precision: str = "fp32",
) -> Array:
    """Convolution in 1 to 3 dimensions, with weights (outputs, inputs / groups, ...).

    Padding is "valid", "same", "same_lower", a number, or for each axis a number or a (before, after) pair.
    An activation is a name, or a name and its parameters: `("relu", {"slope": 0.1})`.
    """
    match (activation, {}) if isinstance(activation, str) else activation:
        case [str(name), Mapping() as parameters]:
            pass
        case _:
            raise InputError(f"activation must be a name, or a name and a dict of parameters, not {activation!r}")
    arrays = _floats({"x": x} if residual is None else {"x": x, "residual": residual})
    dtype = arrays["x"].dtype

    def build(b: Builder, x: Value, residual: Value | None = None) -> Value:
        filters = b.constant(_numbers("weights", weights), dtype)
        shift = None if bias is None else _numbers("bias", bias)
        y = b.conv(x, filters, shift, stride=stride, padding=padding, dilation=dilation, groups=groups)
        if residual is None:
            return b.activation(y, name, **parameters)
        if residual_after_activation:
            return b.activation(y, name, **parameters) + residual
        return b.activation(y + residual, name, **parameters)

    return _run("conv", build, arrays, device, precision)[0]


def eltwise(
    inputs: Iterable[ArrayLike],
    op: str = "sum",
    coeffs: Iterable[float] | None = None,
    *,
    device: str = "auto",
    precision: str = "fp32",
) -> Array:
    """Combines two or more inputs from left to right, with broadcasting: sum, product, max, min, sub or div."""
    if not np.iterable(inputs):
        raise InputError(f"inputs must be a sequence of arrays, not {inputs!r}")
    arrays = _floats({f"inputs[{i}]": x for i, x in enumerate(inputs)})
    return _run("eltwise", lambda b, *values: b.eltwise(values, op, coeffs), arrays, device, precision)[0]


def shortcut(x: ArrayLike, other: ArrayLike, *, device: str = "auto", precision: str = "fp32") -> Array:
    """Adds the channels that both inputs have. The result has x's shape."""
    return _run("shortcut", Builder.shortcut, _floats({"x": x, "other": other}), device, precision)[0]


def max_pool(
    x: ArrayLike,
    kernel: Sizes,
    *,
    stride: Sizes | None = None,
    padding: Padding = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
    device: str = "auto",
    precision: str = "fp32",
) -> Any:
    """The stride defaults to the kernel. With `return_indices`, gives (values, int64 positions within each plane)."""

    def build(b: Builder, x: Value) -> Any:
        return b.max_pool(
            x,
            kernel,
            stride=stride,
            padding=padding,
            dilation=dilation,
            ceil_mode=ceil_mode,
            return_indices=return_indices,
        )

    results = _run("max_pool", build, _floats({"x": x}), device, precision)
    return tuple(results) if return_indices else results[0]


def max_unpool(
    x: ArrayLike,
    indices: ArrayLike,
    kernel: Sizes,
    *,
    stride: Sizes | None = None,
    padding: Padding = 0,
    output_size: Sequence[int] | None = None,
    device: str = "auto",
    precision: str = "fp32",
) -> Array:
    """Writes each value at its index within its plane, and zero elsewhere. Among equal indices the last wins.

    `output_size` is the spatial size or the whole shape. By default it is what the window implies.
    """
    arrays = _floats({"x": x}) | {"indices": _numbers("indices", indices)}
    if np.iterable(output_size) and tuple(output_size)[: 2 - arrays["x"].ndim] == arrays["x"].shape[:2]:
        output_size = tuple(output_size)[2:]

    def build(b: Builder, x: Value, indices: Value) -> Value:
        return b.max_unpool(x, indices, kernel, stride=stride, padding=padding, output_size=output_size)

    return _run("max_unpool", build, arrays, device, precision)[0]


def mvn(
    x: ArrayLike | Sequence[Array],
    split_axis: int = 2,
    normalize_variance: bool = True,
    eps: float = 1e-9,
    *,
    device: str = "auto",
    precision: str = "fp32",
) -> Any:
    """Subtracts the mean over the axes from `split_axis` on and, if asked, divides by `sqrt(var + eps)`.

    A list or tuple of arrays gives a list, each normalised separately.
    """
    several = isinstance(x, list | tuple) and len(x) > 0 and all(isinstance(part, np.ndarray) for part in x)
    parts: Any = x if several else [x]
    arrays = {name: _floats({name: part})[name] for name, part in ((f"x[{i}]", p) for i, p in enumerate(parts))}

    def build(b: Builder, *values: Value) -> list[Value]:
        return [b.mvn(value, split_axis, normalize_variance, eps) for value in values]

    results = _run("mvn", build, arrays, device, precision)
    return results if several else results[0]


def _numbers(name: str, given: ArrayLike) -> Array:
    try:
        array = np.asarray(given)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"{name} is not an array: {error}") from None
    if array.dtype.kind not in "fiub":
        raise InputError(f"{name} must hold real numbers, not {array.dtype}")
    return array


def _floats(given: Mapping[str, ArrayLike]) -> dict[str, Array]:
    """The arrays in float16 if all of them are, and otherwise in float32."""
    arrays = {name: _numbers(name, array) for name, array in given.items()}
    dtype = FLOAT16 if all(array.dtype == FLOAT16 for array in arrays.values()) else FLOAT32
    return {name: array.astype(dtype, copy=False) for name, array in arrays.items()}


def _run(name: str, build: Callable[..., Any], arrays: dict[str, Array], device: str, precision: str) -> list[Array]:
    if precision in EIGHT_BITS:
        raise InputError(f"precision {precision!r} needs calibration, which a single operator does not take")
    b = Builder()
    try:
        with b.layer(name):
            results = as_tuple(build(b, *(b.input(key, array.shape, array.dtype) for key, array in arrays.items())))
        graph = b.build({str(i): value for i, value in enumerate(results)})
        with load(graph, device=device, precision=precision) as net:
            return list(net.run(arrays).values())
    except ModelError as error:
        raise InputError(str(error)) from None
