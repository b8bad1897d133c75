"""Resize and Upsample."""

import math
from dataclasses import replace
from typing import Any, Literal

import numpy as np

from weldnn.formats.onnx.ops.common import along, as_float, integers, positions, sizes_in, widened
from weldnn.formats.onnx.table import Ints, converts
from weldnn.graph.core import Value
from weldnn.graph.counts import Size, Undecided, capacity, counts_in, same
from weldnn.graph.ops.index import Gather
from weldnn.graph.ops.resample import Resize
from weldnn.graph.ops.shape import Repeat
from weldnn.graph.trace import Tracer
from weldnn.graph.types import FLOAT32, INT64, Array, normalize_axis, require

Coordinates = Literal[
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "align_corners",
    "asymmetric",
    "tf_half_pixel_for_nn",
    "tf_crop_and_resize",
]
Targets = dict[int, tuple[int, float]]
"""For each resized axis, its new size and its scale."""


def _by_scales(b: Tracer, x: Value, axes: list[int], scales: Value) -> Targets:
    factors, targets = b.known(scales).astype(np.float32).ravel(), {}
    require(len(factors) == len(axes), f"{len(factors)} scales for {len(axes)} axes")
    require(np.isfinite(factors).all() and (factors > 0).all(), f"scales must be positive, not {factors.tolist()}")
    for axis, factor in zip(axes, factors, strict=True):
        n = x.shape[axis]
        if factor == 1:
            targets[axis] = n, 1.0
            continue
        size = int(factor * np.float32(n))  # In float32, as onnxruntime: 0.7 of 10 is 7.
        targets[axis] = size, size / n if n and np.float32(size / n) == factor else float(factor)
    return targets


def _by_sizes(x: Value, axes: list[int], sizes: list[int], policy: str) -> Targets:
    require(len(sizes) == len(axes), f"{len(sizes)} sizes for {len(axes)} axes")
    require(min(sizes) >= 0, f"sizes must not be negative, not {sizes}")
    scales = [size / x.shape[axis] if x.shape[axis] else 1.0 for axis, size in zip(axes, sizes, strict=True)]
    if policy == "stretch":
        return {axis: (size, scale) for axis, size, scale in zip(axes, sizes, scales, strict=True)}
    scale = min(scales) if policy == "not_larger" else max(scales)
    return {axis: (math.floor(x.shape[axis] * scale + 0.5), scale) for axis in axes}


def _changed(x: Value, targets: Targets) -> Targets:
    targets = {a: target for a, target in targets.items() if not (same(target[0], x.shape[a]) and target[1] == 1)}
    for axis, (size, _) in targets.items():
        require(bool(size) == bool(x.shape[axis]), f"cannot resize axis {axis} from {x.shape[axis]} to {size}")
    return {axis: target for axis, target in targets.items() if target[0]}


def _positions(op: Resize, n: int, size: int, scale: float) -> Array:
    """Nearest positions are rounded as onnxruntime's are, in float32, since at a tie that picks the pixel."""
    if op.mode != "nearest":
        return op.source_positions(n, size, scale)
    if op.coordinates == "half_pixel_symmetric" and scale == size / n:
        op = replace(op, coordinates="half_pixel")
    shift = 0.5 if op.coordinates in ("half_pixel", "half_pixel_symmetric", "pytorch_half_pixel") else 0
    at = (op.source_positions(n, size, float(np.float32(scale))) + shift).astype(np.float32).astype(float) - shift
    halfway = np.floor(at) + 0.5
    return np.where(np.abs(at - halfway) <= 1e-6, halfway, at)


def _sample(b: Tracer, op: Resize, x: Value, sources: dict[int, tuple[Array, float]]) -> Value:
    if op.mode == "nearest" or x.dtype.kind == "f":
        return op.sample(b, x, sources)
    y, limits = op.sample(b, as_float(b, x), sources), np.iinfo(x.dtype)
    if op.mode == "cubic" or op.antialias:
        y = b.activation(b.map("round", y), "clip", floor=limits.min, ceiling=limits.max)
    return b.cast(y, x.dtype)


@converts("Upsample", "Resize", promoted=("scales",))
def upsample(
    b: Tracer, x: Value, scales: Value, *, mode: Literal["nearest", "linear", "bilinear"] = "nearest"
) -> Value:
    op, sources = Resize(None, None, mode.removeprefix("bi"), "asymmetric", "floor"), {}
    if y := _enlarged(b, op, x, list(range(x.rank)), scales, None):
        return y
    for axis, (size, scale) in _changed(x, _by_scales(b, x, list(range(x.rank)), scales)).items():
        at = _positions(op, x.shape[axis], size, scale)
        sources[axis] = np.ceil(at) if mode == "nearest" and scale < 1 else at, scale
    return _sample(b, op, x, sources)


@converts("Resize", since=11)
def resize(
    b: Tracer,
    x: Value,
    roi: Value | None = None,
    scales: Value | None = None,
    sizes: Value | None = None,
    *,
    antialias: bool = False,
    axes: Ints = (),
    coordinate_transformation_mode: Coordinates = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: bool = False,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: Literal["stretch", "not_larger", "not_smaller"] = "stretch",
    mode: Literal["nearest", "linear", "cubic"] = "nearest",
    nearest_mode: Literal["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"] = "round_prefer_floor",
) -> Value:
    chosen = [normalize_axis(axis, x.rank) for axis in axes or range(x.rank)]
    scales, sizes = (value if value and value.type.size else None for value in (scales, sizes))
    require((scales is None) != (sizes is None), "it takes either scales or sizes")
    plain = mode == "linear" and x.dtype.kind == "f" and not antialias and keep_aspect_ratio_policy == "stretch"
    if plain and sizes and counts_in([*x.shape, *(wanted := sizes_in(b, sizes))]) and len(wanted) == len(chosen):
        return _linear_by_counts(b, x, dict(zip(chosen, wanted, strict=True)), coordinate_transformation_mode)
    op = Resize(
        None, None, mode, coordinate_transformation_mode, nearest_mode, cubic_coeff_a, antialias, exclude_outside
    )
    if keep_aspect_ratio_policy == "stretch" and (y := _enlarged(b, op, x, chosen, scales, sizes)):
        return y
    if scales:
        targets = _by_scales(b, x, chosen, scales)
    else:
        targets = _by_sizes(x, chosen, integers(b, sizes), keep_aspect_ratio_policy)
    changed = _changed(x, targets)
    if coordinate_transformation_mode == "tf_crop_and_resize":
        return _crop_and_resize(b, op, x, targets, roi, extrapolation_value)
    return _sample(b, op, x, {a: (_positions(op, x.shape[a], *t), t[1]) for a, t in changed.items()})


def _enlarged(b: Tracer, op: Resize, x: Value, axes: list[int], scales: Value | None, sizes: Any) -> Value | None:
    """By whole factors, where the inputs' sizes are counts."""
    if (
        not b.assumes
        or not counts_in(x.shape)
        or len(given := b.known(scales).ravel() if scales else sizes_in(b, sizes)) != len(axes)
    ):
        return None
    factors = [1] * x.rank
    for axis, n in zip(axes, given, strict=True):
        factor = float(n) if scales else capacity(n) / capacity(x.shape[axis])
        if factor < 1 or not factor.is_integer():
            return None
        factors[axis] = int(factor)
    if op.mode == "linear" and scales and x.dtype.kind == "f":
        return _linear_by_counts(b, x, {axis: x.shape[axis] * factors[axis] for axis in axes}, op.coordinates)
    if op.mode != "nearest" or op.coordinates in ("align_corners", "tf_crop_and_resize"):
        return None
    if not all(np.array_equal(op.nearest(_positions(op, 3, 3 * k, k)), np.arange(3).repeat(k)) for k in factors):
        return None
    for axis, n in () if scales else zip(axes, given, strict=True):
        b.assume_equal(n, x.shape[axis] * factors[axis])
    return b.apply(Repeat(tuple(factors)), x)


def _linear_by_counts(b: Tracer, x: Value, sizes: dict[int, Size], coordinates: str) -> Value:
    """Where a size is a count, the run works out the positions and weights."""
    if coordinates not in ("half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric"):
        raise Undecided
    y = widened(b, x)
    for axis, size in sizes.items():
        if same(size, x.shape[axis]):
            continue
        require(size >= 0, f"sizes must not be negative, not {size}")
        n, m = (b.cast(b.constant(number, INT64), FLOAT32) for number in (x.shape[axis], size))
        at = positions(b, size, axis, x.rank, FLOAT32)
        if coordinates == "align_corners":
            at = at * (n - 1) / b.map("max", m - 1, 1)
        else:
            at = at * n / m if coordinates == "asymmetric" else (at + 0.5) * n / m - 0.5
        at = b.map("min", b.map("max", at, 0), n - 1)
        at = b.map("where", m > 1, at, 0) if coordinates == "pytorch_half_pixel" else at
        first = b.map("floor", at)
        near, far = (b.apply(Gather(axis), y, b.cast(i, INT64)) for i in (first, b.map("min", first + 1, n - 1)))
        y = near + (far - near) * b.cast(at - first, y.dtype)
    return b.cast(y, x.dtype)


def _crop_and_resize(b: Tracer, op: Resize, x: Value, targets: Targets, roi: Value | None, fill: float) -> Value:
    corners = b.known(roi).ravel().tolist() if roi and roi.type.size else [0] * len(targets) + [1] * len(targets)
    require(len(corners) == 2 * len(targets), f"roi has {len(corners)} entries for {len(targets)} axes")
    sources = {}
    for (axis, (size, scale)), start, end in zip(targets.items(), corners, corners[len(targets) :], strict=False):
        fractions = np.linspace(start, end, size) if size != 1 else np.array([(start + end) / 2])
        sources[axis] = (fractions * (x.shape[axis] - 1)).round(9), scale
    y = _sample(b, op, x, sources)
    for axis, (at, _) in sources.items():
        if (outside := (at < 0) | (at > x.shape[axis] - 1)).any():
            y = b.map("where", along(b, b.constant(outside), axis, x.rank), b.constant(fill, x.dtype), y)
    return y
