"""OpenCV's bilinear resize, which does not antialias. For uint8 it gives the same bits."""

import sys

import numpy as np

from weldnn.dnn._arguments import Size
from weldnn.graph.types import Array

_ONE = 1 << 11
"""A weight of 1 in the fixed-point arithmetic for uint8."""


def _taps(n: int, size: int, scale: float) -> tuple[Array, Array, Array]:
    """For each of `size` positions, its two neighbours among `n`, and the weight of the second."""
    at = ((np.arange(size) + 0.5) * (1 / scale) - 0.5).astype(np.float32)
    first = np.floor(at)
    return first.astype(np.intp).clip(0, n - 1), (first.astype(np.intp) + 1).clip(0, n - 1), at - first


def _pair(weight: Array, fixed_point: bool) -> list[Array]:
    return [np.rint(w * _ONE).astype(np.int32) if fixed_point else w for w in (1 - weight, weight)]


def resize(picture: Array, size: Size, factor: float | None = None) -> Array:
    """Resizes (height, width, channels). `factor` is the exact scale that `size` was rounded from, if there is one."""
    (height, width, channels), fixed_point = picture.shape, picture.dtype == np.uint8
    if size == (width, height):
        return picture
    if (cv2 := sys.modules.get("cv2")) and picture.dtype in (np.uint8, np.float32):  # The same result, faster.
        resized = cv2.resize(picture, None, fx=factor, fy=factor) if factor else cv2.resize(picture, size)
        return resized.reshape(size[1], size[0], channels)

    left, right, across = _taps(width, size[0], factor or size[0] / width)
    top, bottom, down = _taps(height, size[1], factor or size[1] / height)
    used, places = np.unique(np.concatenate([top, bottom]), return_inverse=True)
    source = picture[used].reshape(len(used), -1)
    left, right = ((columns[:, None] * channels + np.arange(channels)).ravel() for columns in (left, right))
    a, b = _pair(np.where(left == right, 0, across.repeat(channels)), fixed_point)
    rows = source.take(left, 1) * a + source.take(right, 1) * b
    upper, lower = np.split((rows >> 4 if fixed_point else rows)[places], 2)
    a, b = _pair(down[:, None], fixed_point)
    if fixed_point:
        result = ((upper * a >> 16) + (lower * b >> 16) + 2) >> 2
    else:
        result = upper * a + lower * b
        result = result if picture.dtype.kind == "f" else np.rint(result)
    return result.astype(picture.dtype).reshape(size[1], size[0], channels)
