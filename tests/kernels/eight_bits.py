"""Quantised layers as a file would have them."""

import ml_dtypes
import numpy as np
import pytest

from weldnn.devices.opening import open_device
from weldnn.graph.ops.quantize import Dequantize, Quantize
from weldnn.graph.options import Options

FP8 = np.dtype(ml_dtypes.float8_e4m3fn)


def skip_without_fp8(device):
    if device == "cuda" and open_device(device, Options("fp16")).loader.target.arch < 89:
        pytest.skip("this GPU has no fp8")


def quantized(b, x, scale, zero=0, dtype=np.int8):
    terms = b.constant(np.float32(scale)), b.constant(np.float32(zero))
    return b.apply(Dequantize(), b.apply(Quantize(np.dtype(dtype)), x, *terms), *terms)


def weights(b, shape, dtype=np.int8, zero=0, axis=0):
    """With a scale for each position of the axis."""
    w = b.w(shape[axis], np.prod(shape) // shape[axis])
    scale = np.abs(w).max(1, keepdims=True) / 127
    q = Quantize(np.dtype(dtype)).reference(w, scale, np.float32(zero))
    others = np.delete(shape, axis)
    q, scale = np.moveaxis(q.reshape(-1, *others), 0, axis), np.moveaxis(scale.reshape(-1, *[1] * len(others)), 0, axis)
    return b.apply(Dequantize(), b.constant(q), b.constant(scale), b.constant(np.float32(zero)))


def layer(b, x, shape, zero=0, dtype=np.int8, weight_zero=0, residual=None, activation="relu", **options):
    w = weights(b, shape, dtype, weight_zero)
    y = b.conv(x, w, b.w(shape[0]) / 4, **{"padding": shape[-1] // 2} | options)
    return quantized(b, b.activation(y if residual is None else y + residual, activation), STEP, zero, dtype)


STEP = 0.0371


def assert_within_a_step(results, expected, note="", is_fp8=False):
    """Sums in another order may round the other way, and seldom do."""
    for name, array in expected.items():
        assert results[name].shape == array.shape and len(np.unique(array)) > 8
        apart = np.abs(results[name] - array)
        assert (apart <= 1.001 * np.maximum(STEP, is_fp8 * np.abs(array) / 8)).all(), f"{name} {note}"
        assert (apart > STEP / 1000).mean() <= 0.01, f"{name} {note}"


def assert_near_in_fp8(results, expected, device, note=""):
    """Tensor cores keep short sums, and one layer's other rounding moves many of the next's: allow one in all."""
    for name, array in expected.items():
        assert len(np.unique(array)) > 8
        error = np.linalg.norm(results[name] - array) / np.linalg.norm(array)
        assert error <= (2**-4 if device == "cuda" else 2**-8), f"{name} {note}"
