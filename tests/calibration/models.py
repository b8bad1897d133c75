"""Small networks with seeded weights, and a look at what calibration made of them."""

import numpy as np

import weldnn
from weldnn.graph.ops.quantize import Quantize
from weldnn.net.measuring import program_for


class Drawing(weldnn.Builder):
    def __init__(self):
        super().__init__()
        self.random = np.random.default_rng(0)

    def weights(self, *shape):
        return (self.random.standard_normal(shape) / np.sqrt(np.prod(shape[1:]))).astype(np.float32)

    def unit(self, name, x, channels, filters, size=1, relu=True, groups=1, plus=None, gains=1):
        """A convolution with its batch norm, residual sum and activation."""
        with self.layer(name):
            y = self.conv(x, self.weights(filters, channels // groups, size, size), padding=size // 2, groups=groups)
            shift, variance = self.random.normal(0, 0.1, filters), self.random.uniform(0.5, 1, filters)
            y = self.batch_norm(y, shift, variance, np.ones(filters) * gains)
            y = y if plus is None else y + plus
            return self.name(self.activation(y, "relu") if relu else y, name)


def classifier(shape=("n", 3, "h", "w"), declared=(1, 3, 8, 8)):
    """A stem, a bottleneck with a projection, a separable block, a concatenation and a dense layer."""
    b = Drawing()
    x = b.unit("stem", b.input("x", shape, declared=declared), 3, 16, 3)
    with b.layer("pool"):
        x = b.max_pool(x, 2)
    y = b.unit("spatial", b.unit("reduce", x, 16, 16), 16, 16, 3)
    y = b.unit("expand", y, 16, 32, plus=b.unit("projection", x, 16, 32, relu=False))
    z = b.unit("pointwise", b.unit("depthwise", y, 32, 32, 3, groups=32), 32, 32, plus=y)
    with b.layer("join"):
        z = b.concat([y, z])
    z = b.flatten(b.global_pool(b.unit("last", z, 64, 16)))
    with b.layer("dense"):
        return b.build({"y": b.linear(z, b.weights(10, 16))})


def normal(*shape, seed=1):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


def rounded(net, x):
    """By layer: the scale and the zero point of the tensor that it stores in 8 bits."""
    graph = program_for(net, {"x": x}).graph
    nodes = [node for node in graph.nodes if isinstance(node.op, Quantize)]
    return {node.name: tuple(value.constant.array.item() for value in node.inputs[1:]) for node in nodes}


def error(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)
