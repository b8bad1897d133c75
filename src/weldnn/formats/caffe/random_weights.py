"""Seeded weights that keep a network's activations near unit size, for inputs of unit size."""

import functools
import math

import numpy as np

from weldnn.formats.caffe.composites import Pooling
from weldnn.graph.core import Value
from weldnn.graph.ops import conv, pointwise, pool, reduce, shape
from weldnn.graph.scalar import FUNCTIONS
from weldnn.graph.types import Array, Shape, require

_SAMPLES = 4096
_MAX_ELEMENTS = 1 << 30
"""Stops a damaged definition from asking for all the memory there is."""


class RandomWeights:
    """Scales each layer's filters by the size of its input.

    One gain for all layers will not do: residual sums would double the variance block after block. So a few thousand
    typical values stand for each tensor, and go through the same pointwise functions.
    """

    def __init__(self) -> None:
        self._rng = np.random.default_rng(0)
        self._typical: dict[Value, Array] = {}
        self._budget = _MAX_ELEMENTS

    def around(self, sizes: Shape, centre: float, reach: float) -> Array:
        self._budget -= math.prod(sizes)
        require(self._budget >= 0, f"the network would need more than {_MAX_ELEMENTS} random weights")
        array = np.asarray(self._rng.random(sizes, np.float32))
        array *= 2 * reach
        array += centre - reach
        array.flags.writeable = False
        return array

    def filters(self, sizes: Shape, x: Value, fan_in: float) -> Array:
        """Weights that sum `fan_in` elements of x to a variance of 1."""
        power = float(np.mean(np.square(self.follow(x))))
        return self.around(sizes, 0, math.sqrt(3 / fan_in / (power if 1e-4 < power < 1e8 else 1)))

    def follow(self, value: Value) -> Array:
        """Typical elements of a tensor. Call it for each new one, which keeps the recursion shallow."""
        if value not in self._typical:
            with np.errstate(all="ignore"):
                self._typical[value] = np.nan_to_num(self._work_out(value)).clip(-1e6, 1e6)
        return self._typical[value]

    def _work_out(self, value: Value) -> Array:
        if value.constant:
            return self._rng.choice(value.constant.array.ravel(), _SAMPLES).astype(np.float64)
        inputs = [self.follow(x) for x in value.node.inputs if x] if value.node else []
        match value.node.op if value.node else None:
            case pointwise.Literal(number):
                return np.full(_SAMPLES, float(number))
            case pointwise.Map(function):
                return FUNCTIONS[function].reference(*inputs).astype(np.float64)
            case pointwise.Eltwise(op, coeffs):
                terms = [x * c for x, c in zip(inputs, coeffs or [1] * len(inputs), strict=True)]
                return functools.reduce(FUNCTIONS[pointwise.ELTWISE[op]].reference, terms)
            case pointwise.ChannelAffine():
                assert value.node
                return inputs[0] * inputs[1] if value.node.inputs[1] else inputs[0] + inputs[1]
            case shape.Concat():
                return self._rng.choice(np.concatenate(inputs), _SAMPLES)
            case Pooling(kind="MAX") | pool.GlobalPool("max"):
                # Neighbours are alike, so a window's maximum is that of fewer draws than it has cells.
                return np.maximum(inputs[0], self._rng.permutation(inputs[0]))
            case None | conv.Conv() | conv.ConvTranspose() | conv.Linear() | reduce.Normalize() | reduce.MVN():
                return self._rng.standard_normal(_SAMPLES)
        return inputs[0]
