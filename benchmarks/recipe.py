"""A network as a list of layers with seeded weights, from which weldnn and each peer build their own."""

import math
from dataclasses import dataclass, field

import numpy as np


@dataclass(frozen=True)
class Layer:
    kind: str
    inputs: tuple[int, ...]
    options: dict
    weights: tuple[np.ndarray, ...]


@dataclass(frozen=True)
class Tensor:
    index: int
    channels: int


@dataclass
class Recipe:
    """Tensors are numbered through the inputs and then the layers. A batch norm after a convolution is folded."""

    inputs: list[np.ndarray] = field(default_factory=list)
    layers: list[Layer] = field(default_factory=list)
    outputs: tuple[int, ...] = ()
    random: np.random.Generator = field(default_factory=lambda: np.random.default_rng(0))

    def noise(self, shape, deviation=1.0):
        return self.random.standard_normal(shape, np.float32) * np.float32(deviation)

    def input(self, array):
        assert not self.layers, "inputs come first"
        self.inputs.append(array)
        return Tensor(len(self.inputs) - 1, array.shape[1])

    def layer(self, kind, *inputs, channels=None, weights=(), **options):
        self.layers.append(Layer(kind, tuple(x.index for x in inputs), options, tuple(weights)))
        return Tensor(len(self.inputs) + len(self.layers) - 1, channels or inputs[0].channels)

    def conv(self, x, filters, size, stride=1, groups=1, then=None, bias=True, gain=1.3):
        """An odd window is padded. The weights keep activations near unit size, so that nothing is timed on zeros."""
        size = (size,) * (self.inputs[0].ndim - 2) if isinstance(size, int) else size
        shape = (filters, x.channels // groups, *size)
        weights = self.noise(shape, math.sqrt(gain / math.prod(shape[1:]))), self.noise(filters, 0.1)
        stride = (stride,) * len(size) if isinstance(stride, int) else stride
        padding = tuple(n // 2 * (n % 2) for n in size)
        options = {"stride": stride, "padding": padding, "groups": groups}
        y = self.layer("conv", x, channels=filters, weights=weights[: 1 + bias], **options)
        return self.layer(then, y) if then else y

    def classify(self, x, classes):
        weights = self.noise((classes, x.channels), x.channels**-0.5), self.noise(classes, 0.1)
        return self.layer("linear", self.layer("mean", x), channels=classes, weights=weights)

    def batch_norm(self, x):
        mean, variance = self.noise(x.channels, 0.1), np.exp(self.noise(x.channels, 0.1))
        return self.layer("batch_norm", x, weights=(mean, variance, *self._scale_and_shift(x)))

    def halves(self, x):
        both = self.layer("halves", x, channels=x.channels // 2)
        return [self.layer("pick", both, index=index) for index in (0, 1)]

    def instance_norm(self, x):
        return self.layer("instance_norm", x, weights=self._scale_and_shift(x))

    def dense(self, x, width, then=None):
        """On the last axis, like `layer_norm`."""
        weights = self.noise((width, x.channels), x.channels**-0.5), self.noise(width, 0.1)
        y = self.layer("dense", x, channels=width, weights=weights)
        return self.layer(then, y) if then else y

    def layer_norm(self, x):
        return self.layer("layer_norm", x, weights=self._scale_and_shift(x))

    def _scale_and_shift(self, x):
        return 1 + self.noise(x.channels, 0.1), self.noise(x.channels, 0.1)

    def concat(self, *parts):
        return self.layer("concat", *parts, channels=sum(part.channels for part in parts))

    def max_pool(self, x, size, stride):
        return self.layer("max_pool", x, size=size, stride=stride, padding=(size - 1) // 2)

    def run(self, operations, inputs, weights):
        """The outputs, where `operations[kind](*inputs, *weights, **options)` computes a layer."""
        values = list(inputs)
        for layer, own in zip(self.layers, weights, strict=True):
            values.append(operations[layer.kind](*[values[index] for index in layer.inputs], *own, **layer.options))
        return [values[index] for index in self.outputs]
