"""Seeded random weights that keep activations near unit size at any depth.

Each tensor is modelled by a sample of the values that it holds, and a kernel is scaled by its input's sample.
"""

import math

import numpy as np

from weldnn.formats.darknet.ops import Gate, LocallyConnected, Residual
from weldnn.formats.darknet.weights import Request, Weights
from weldnn.graph.core import Value
from weldnn.graph.ops.conv import Conv, Linear
from weldnn.graph.ops.pointwise import Literal, Map
from weldnn.graph.ops.pool import MaxPool
from weldnn.graph.ops.shape import Concat
from weldnn.graph.types import FLOAT32, Array, require

_MOST_WEIGHTS = 1 << 30
_SAMPLE = 2048
_BRANCH = 0.3
"""The size of what a residual block adds. Dozens of blocks in a row add up."""
_BIAS = 0.3
"""The part of a layer's output that ignores its input. It pulls any drift in size back towards 1."""
_RANGES = {"scale": (0.8, 1.2), "variance": (0.8, 1.25), "mean": (-0.1, 0.1), "mix": (0.5, 1.0)}


class SeededWeights(Weights):
    present = True

    def __init__(self) -> None:
        self._random = np.random.default_rng(0)
        self._samples: dict[Value, Array] = {}
        self._sizes: dict[Value, float] = {}
        """By a layer's input, the size that its output was scaled to."""
        self._total = 0

    def take(self, request: Request) -> Array:
        self._total += math.prod(request.shape)
        require(self._total <= _MOST_WEIGHTS, f"the network has more than {_MOST_WEIGHTS} weights")
        size = _BRANCH if request.into_shortcut else 1.0
        if request.role == "kernel":
            power = max(float(np.square(self._sample(request.x)).mean()), 1e-2)
            self._sizes[request.x] = size
            high = size * math.sqrt(3 * (1 - _BIAS**2) / (power * math.prod(request.shape[1:])))
        else:
            high = size * math.sqrt(3) * _BIAS
        low, high = _RANGES.get(request.role, (-high, high))
        array = self._random.random(request.shape, FLOAT32)
        array *= high - low
        array += low
        array.flags.writeable = False
        return array

    def _sample(self, value: Value) -> Array:
        pending = [value]
        while pending:
            node = pending[-1].node
            if missing := [x for x in (node.inputs if node else ()) if x and x not in self._samples]:
                pending += missing
            elif (ready := pending.pop()) not in self._samples:
                with np.errstate(all="ignore"):
                    self._samples[ready] = np.nan_to_num(np.clip(self._model(ready), -1e6, 1e6))
        return self._samples[value]

    def _model(self, value: Value) -> Array:
        """A sample of this tensor from those of its inputs."""
        if value.constant:
            return np.resize(value.constant.array.flat[:_SAMPLE], _SAMPLE)
        if value.node is None:
            return self._random.random(_SAMPLE)  # A picture scaled to 0..1.
        inputs = [self._samples[x] for x in value.node.inputs if x]
        match op := value.node.op:
            case Conv() | Linear() | LocallyConnected():
                return self._random.normal(0, self._sizes.get(value.node.inputs[0], 1), _SAMPLE)
            case Literal():
                return np.full(_SAMPLE, op.value)
            case Map():
                return op.reference(*inputs)
            case Residual():
                return op.alpha * inputs[0] + op.beta * inputs[1]
            case Gate():
                return inputs[0] * inputs[1]
            case Concat():
                return self._random.choice(np.concatenate(inputs), _SAMPLE)
            case MaxPool():  # Neighbouring pixels are much alike, so the maximum gains little.
                return inputs[0] + 0.25 * inputs[0].std()
        return inputs[0]
