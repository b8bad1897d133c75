"""Random numbers as a function of a key and a counter, in integer operators, so that every device has the same."""

import math
from collections.abc import Sequence

import numpy as np

from weldnn.graph.core import Value
from weldnn.graph.trace import Tracer
from weldnn.graph.types import FLOAT32

UINT64 = np.dtype(np.uint64)
_GAMMA = 0x9E3779B97F4A7C15
_DIGITS = 23


def _mixed(b: Tracer, z: Value) -> Value:
    """SplitMix64's output for this state."""
    for shift, factor in (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB):
        z = b.map("bit_xor", z, z / (1 << shift)) * factor
    return b.map("bit_xor", z, z / (1 << 31))


def random_bits(b: Tracer, shape: Sequence[int], seed: int, counters: Sequence[Value]) -> Value:
    """SplitMix64's numbers, in C order. Each counter in turn picks one of the seed's numbers as the next seed."""
    state = b.constant(seed, UINT64)
    for counter in counters:
        state = _mixed(b, state + (b.cast(b.reshape(counter, ()), UINT64) + 1) * _GAMMA)
    state, step = state + _GAMMA, _GAMMA
    for later, size in enumerate(reversed(shape)):  # Axis by axis, so that no constant is as large as the result.
        steps = np.arange(size, dtype=UINT64) * np.uint64(step)
        state, step = state + b.constant(steps.reshape(size, *[1] * later)), step * size % (1 << 64)
    return _mixed(b, state)


def uniform(b: Tracer, bits: Value, field: int = 0) -> Value:
    """Float32 strictly between 0 and 1, from the highest digits of the upper half of the bits, or of the lower."""
    whole = b.map("bit_and", bits / (1 << 64 - 32 * field - _DIGITS), (1 << _DIGITS) - 1)
    return (b.cast(b.cast(whole, np.int32), FLOAT32) + 0.5) * 2.0**-_DIGITS


def normal(b: Tracer, bits: Value) -> Value:
    """By Box and Muller's method."""
    radius = b.map("sqrt", b.map("log", uniform(b, bits)) * -2)
    return radius * b.map("cos", (uniform(b, bits, 1) - 0.5) * (2 * math.pi))
