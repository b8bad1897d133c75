"""Determinants, inverses and Fourier transforms, at the small sizes that vision models take them."""

import numpy as np

from weldnn.formats.onnx.ops.common import number, positions, widened
from weldnn.formats.onnx.ops.linear import matmul
from weldnn.formats.onnx.table import converts
from weldnn.graph.core import Value
from weldnn.graph.ops.index import Gather
from weldnn.graph.trace import Tracer
from weldnn.graph.types import normalize_axis, require

MAX_MATRIX = 64
"""Each row takes a few launches."""
MAX_SIGNAL = 4096
"""A transform is a product with a matrix of twice this size."""


def _eliminated(b: Tracer, x: Value) -> tuple[Value, Value]:
    """The determinant and the inverse, by Gauss-Jordan elimination with the largest pivot of each column."""
    require(x.rank >= 2 and x.shape[-1] == x.shape[-2], f"the last two axes of {x.shape} must be equal")
    size, down = x.shape[-1], x.rank - 2
    require(size <= MAX_MATRIX, f"a matrix of {size} rows is over the limit of {MAX_MATRIX}")
    wide, rows = widened(b, x), positions(b, size, down, x.rank)
    work = b.pad(wide, [*[(0, 0)] * (x.rank - 1), (0, size)]) + b.constant(np.eye(size, 2 * size, size), wide.dtype)
    determinant = b.constant(np.ones((*x.shape[:-2], 1, 1)), wide.dtype)
    singular = b.constant(False)
    for k in range(size):
        best = b.reduce(b.map("where", rows < k, -1, b.map("abs", b.slice(work, -1, k, k + 1))), "argmax", [down])
        chosen = b.apply(Gather(down), work, best)
        work = b.map("where", b.map("equal", rows, best), b.slice(work, down, k, k + 1), work)
        pivot = b.slice(chosen, -1, k, k + 1)
        determinant = determinant * b.map("where", best > k, -pivot, pivot)
        singular = b.map("bit_or", singular, b.map("equal", pivot, 0))
        unit = chosen / b.map("where", singular, 1, pivot)
        work = b.map("where", b.map("equal", rows, k), unit, work - b.slice(work, -1, k, k + 1) * unit)
    inverse = b.map("where", singular, np.nan, b.slice(work, -1, size, None))
    return b.cast(b.reshape(determinant, x.shape[:-2]), x.dtype), b.cast(inverse, x.dtype)


converts("Det")(lambda b, x: _eliminated(b, x)[0])
converts("com.microsoft.Inverse")(lambda b, x: _eliminated(b, x)[1])


@converts("DFT")
def fourier_transform(
    b: Tracer,
    x: Value,
    length: Value | None = None,
    axis_input: Value | None = None,
    *,
    axis: int = 1,
    inverse: bool = False,
    onesided: bool = False,
    opset: int,
) -> Value:
    """The last axis holds a real part, and maybe an imaginary one."""
    along = normalize_axis(int(number(b, axis_input, axis if opset < 20 else -2)), x.rank)
    require(along < x.rank - 1 and x.shape[-1] in (1, 2), "the last axis must hold a number's one or two parts")
    given, parts, to_real = x.shape[along], x.shape[-1], inverse and onesided
    require(not onesided or parts == 1 + inverse, "a one-sided transform goes from real numbers, or back to them")
    size = int(number(b, length, 2 * (given - 1) if to_real else given))
    require(0 < size <= MAX_SIGNAL, f"the signal's length must be from 1 to {MAX_SIGNAL}, not {size}")
    half = size // 2 + 1
    sources, targets = np.arange(min(given, half if to_real else size)), np.arange(half if onesided > inverse else size)
    turns = np.exp((2j if inverse else -2j) * np.pi / size * (np.outer(sources, targets) % size)) / size**inverse
    if to_real:  # Most frequencies stand for their mirror images too.
        turns *= np.where(2 * sources % size, 2, 1)[:, None]
    images = np.stack([turns, turns * 1j][:parts], 1)
    matrix = np.stack([images.real, images.imag][: 2 - to_real], -1).round(15)
    order = [*range(along), *range(along + 1, x.rank - 1), along, x.rank - 1]
    signals = b.flatten(b.transpose(b.slice(widened(b, x), along, 0, len(sources)), order), -2, -1)
    y = matmul(b, signals, b.constant(matrix.reshape(len(sources) * parts, -1), signals.dtype))
    return b.cast(b.transpose(b.reshape(y, (*y.shape[:-1], *matrix.shape[2:])), np.argsort(order)), x.dtype)
