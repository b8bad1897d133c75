"""Random numbers.

Before a node's own inputs the reader puts `draw`, a sequence of numbers: the node's, the run's, and each loop's turn.
"""

import numpy as np

from weldnn.formats.onnx.table import Ints, converts
from weldnn.graph.core import Value
from weldnn.graph.ops.sequence import items_of
from weldnn.graph.random import normal, random_bits, uniform
from weldnn.graph.trace import MAX_ELEMENTS, Tracer
from weldnn.graph.types import FLOAT32, INT32, INT64, DType, is_float, require


def _bits(b: Tracer, draw: Value, shape: Ints, seed: float | None) -> Value:
    """Without a seed, the node's number stands for one, above all that a float32's bits can be."""
    require(all(0 <= size <= MAX_ELEMENTS >> 8 for size in shape), f"cannot draw numbers of shape {shape}")
    node, *counters = items_of(b, draw)
    if seed is None:
        return random_bits(b, shape, 1 << 32, [node, *counters])
    return random_bits(b, shape, int(np.float32(seed).view(np.uint32)), counters)


def _scaled(b: Tracer, x: Value, factor: float, shift: float, dtype: DType) -> Value:
    require(is_float(dtype), f"it gives floats, not {dtype}")
    return b.cast(x * factor + shift, dtype)


@converts("RandomUniform", lists=True)
def random_uniform(
    b: Tracer,
    draw: Value,
    *,
    shape: Ints,
    dtype: DType = FLOAT32,
    high: float = 1.0,
    low: float = 0.0,
    seed: float | None = None,
) -> Value:
    return _scaled(b, uniform(b, _bits(b, draw, shape, seed)), high - low, low, dtype)


@converts("RandomUniformLike", lists=True)
def uniform_like(
    b: Tracer,
    draw: Value,
    x: Value,
    *,
    dtype: DType | None = None,
    high: float = 1.0,
    low: float = 0.0,
    seed: float | None = None,
) -> Value:
    dtype = x.dtype if dtype is None else dtype
    return random_uniform(b, draw, shape=x.shape, dtype=dtype, high=high, low=low, seed=seed)


@converts("RandomNormal", lists=True)
def random_normal(
    b: Tracer,
    draw: Value,
    *,
    shape: Ints,
    dtype: DType = FLOAT32,
    mean: float = 0.0,
    scale: float = 1.0,
    seed: float | None = None,
) -> Value:
    return _scaled(b, normal(b, _bits(b, draw, shape, seed)), scale, mean, dtype)


@converts("RandomNormalLike", lists=True)
def normal_like(
    b: Tracer,
    draw: Value,
    x: Value,
    *,
    dtype: DType | None = None,
    mean: float = 0.0,
    scale: float = 1.0,
    seed: float | None = None,
) -> Value:
    dtype = x.dtype if dtype is None else dtype
    return random_normal(b, draw, shape=x.shape, dtype=dtype, mean=mean, scale=scale, seed=seed)


@converts("Bernoulli", lists=True)
def bernoulli(b: Tracer, draw: Value, x: Value, *, dtype: DType | None = None, seed: float | None = None) -> Value:
    return b.cast(uniform(b, _bits(b, draw, x.shape, seed)) < b.cast(x, FLOAT32), x.dtype if dtype is None else dtype)


@converts("Multinomial", lists=True)
def multinomial(
    b: Tracer, draw: Value, x: Value, *, dtype: DType = INT32, sample_size: int = 1, seed: float | None = None
) -> Value:
    """The class whose logarithm is largest once Gumbel's noise is added."""
    require(x.rank == 2 and dtype in (INT32, INT64), "it takes a matrix, and gives int32 or int64")
    batch, classes = x.shape
    noise = b.map("log", -b.map("log", uniform(b, _bits(b, draw, (batch, sample_size, classes), seed))))
    scores = b.reshape(b.cast(x, FLOAT32), (batch, 1, classes)) - noise
    return b.cast(b.reduce(scores, "argmax", [2], keepdims=False), dtype)
