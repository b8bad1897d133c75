"""Seeded random ONNX models: odd sizes, shared and requested inner tensors, and views in every place."""

import math
import random
from typing import NamedTuple

import numpy as np
from onnx import TensorProto, helper, numpy_helper

MOST_ELEMENTS = 6000


class Tensor(NamedTuple):
    name: str
    shape: tuple


class Generator:
    """Each `draw_` method adds a few nodes that read x, or gives None if x does not suit it."""

    def __init__(self, seed):
        self.random, self.numbers = random.Random(seed), np.random.default_rng(seed)
        self.nodes, self.constants, self.feeds, self.tensors = [], [], {}, []

    def pick(self, *choices):
        return self.random.choice(choices)

    def first_shape(self):
        spatial = [self.pick(1, 3, 4, 5, 6, 7) for _ in range(self.pick(1, 2, 2, 2, 3))]
        return self.pick(1, 2, 3), self.pick(1, 3, 5, 8, 8, 16), *spatial

    def draws(self):
        names = [name for name in vars(Generator) if name.startswith("draw_")]
        return names + ["draw_conv"] * 3 + ["draw_binary", "draw_concat", "draw_slice"]

    def accepts(self, y, nodes):
        return 0 < math.prod(y.shape) <= MOST_ELEMENTS

    def input(self, shape):
        """Its array is often not contiguous."""
        name, normal = f"x{len(self.feeds)}", self.numbers.standard_normal
        wide = normal((*shape[:-1], 2 * shape[-1]), np.float32)
        self.feeds[name] = self.pick(normal(shape, np.float32), normal(shape[::-1], np.float32).T, wide[..., ::-2])
        return Tensor(name, tuple(shape))

    def constant(self, array):
        self.constants.append(numpy_helper.from_array(np.asarray(array), f"c{len(self.constants)}"))
        return Tensor(self.constants[-1].name, np.shape(array))

    def weights(self, *shape, scale=None):
        scale = scale or 1 / math.sqrt(math.prod(shape[1:]))
        return self.constant((self.numbers.standard_normal(shape) * scale).astype(np.float32))

    def node(self, op, inputs, shape=None, **attributes):
        name = f"t{len(self.nodes)}"
        names = [x.name if isinstance(x, Tensor) else "" if x is None else self.constant(x).name for x in inputs]
        self.nodes.append(helper.make_node(op, names, [name], f"{op}{len(self.nodes)}", **attributes))
        self.tensors.append(Tensor(name, inputs[0].shape if shape is None else tuple(shape)))
        return self.tensors[-1]

    def like(self, x):
        """Another tensor of x's shape, or x."""
        return self.pick(*(t for t in self.tensors if t.shape == x.shape))

    def window(self, x, pool=False):
        axes = []
        for n in x.shape[2:]:
            size, stride, dilation = self.pick(1, 2, 3, 3), self.pick(1, 1, 2), 1 if pool else self.pick(1, 1, 2)
            before, after = self.pick((size // 2, (size - 1) // 2), (0, 0), (0, size - 1), (size - 1, 0))
            if (room := n + before + after - (size - 1) * dilation - 1) < 0:
                size, before, after, room = 1, 0, 0, n - 1
            axes.append((size, stride, dilation, before, after, room // stride + 1))
        size, strides, dilations, before, after, output = zip(*axes, strict=True)
        return output, {"kernel_shape": size, "strides": strides, "dilations": dilations, "pads": before + after}

    def draw_conv(self, x):
        if 3 <= len(x.shape) <= 5:
            channels, (output, window) = x.shape[1], self.window(x)
            groups = self.pick(1, 1, channels, self.pick(*(n for n in (1, 2, 3, 4) if channels % n == 0)))
            filters = groups * self.pick(1, 1, 2) if groups > 4 else groups * self.pick(1, 3, 5, 8, 16)
            w, bias = self.weights(filters, channels // groups, *window["kernel_shape"]), self.weights(filters)
            return self.node(
                "Conv", [x, w, self.pick(bias, None)], (x.shape[0], filters, *output), group=groups, **window
            )

    def draw_residual(self, x):
        if 3 <= len(x.shape) <= 5:
            rank, filters = len(x.shape) - 2, self.pick(x.shape[1], 8)

            def conv(x, size):
                inputs = [x, self.weights(filters, x.shape[1], *[size] * rank), self.weights(filters)]
                return self.node("Conv", inputs, (x.shape[0], filters, *x.shape[2:]), pads=[size // 2] * 2 * rank)

            return self.node("Add", [conv(self.draw_activation(x), 3), x if filters == x.shape[1] else conv(x, 1)])

    def draw_transposed(self, x):
        if 3 <= len(x.shape) <= 4:
            size, strides, pads = ([self.pick(*c) for _ in x.shape[2:]] for c in ((2, 3, 4), (1, 2, 3), (0, 1)))
            output = [(n - 1) * s + k - p for n, s, k, p in zip(x.shape[2:], strides, size, pads, strict=True)]
            groups, filters = self.pick(1, 1, x.shape[1]), self.pick(1, 2, 8)
            w, shape = self.weights(x.shape[1], filters, *size), (x.shape[0], filters * groups, *output)
            return self.node("ConvTranspose", [x, w], shape, strides=strides, pads=pads + [0] * len(pads), group=groups)

    def draw_pool(self, x):
        if 3 <= len(x.shape) <= 5:
            (output, window), op = self.window(x, pool=True), self.pick("MaxPool", "AveragePool")
            window |= {"count_include_pad": self.pick(0, 1)} if op == "AveragePool" else {}
            return self.node(op, [x], (*x.shape[:2], *output), **window)

    def draw_batch_norm(self, x):
        if len(x.shape) >= 2:
            variance = self.numbers.uniform(0.5, 2, x.shape[1]).astype(np.float32)
            return self.node("BatchNormalization", [x, *(self.weights(x.shape[1]) for _ in range(3)), variance])

    def draw_activation(self, x):
        match self.pick("Relu", "LeakyRelu", "Tanh", "Sigmoid", "HardSwish", "Softplus", "Abs", "swish", "mish"):
            case "swish":
                return self.node("Mul", [x, self.node("Sigmoid", [x])])
            case "mish":
                return self.node("Mul", [self.node("Tanh", [self.node("Softplus", [x])]), x])
            case op:
                return self.node(op, [x])

    def draw_binary(self, x):
        shape = [self.pick(n, 1) for n in x.shape][self.random.randrange(len(x.shape)) :]
        kind = self.pick("tensor", "tensor", "constant", "input")
        other = (
            self.like(x)
            if kind == "tensor"
            else self.weights(*shape, scale=1)
            if kind == "constant"
            else self.input(shape)
        )
        return self.node(
            self.pick("Add", "Add", "Sub", "Mul", "Max", "Min"), self.pick([x, other], [other, x]), x.shape
        )

    def draw_reduce(self, x):
        axes = self.random.sample(range(len(x.shape)), self.pick(1, min(2, len(x.shape))))
        shape = [1 if axis in axes else n for axis, n in enumerate(x.shape)]
        y = self.node(self.pick("ReduceMean", "ReduceMax", "ReduceMin"), [x, axes], shape)
        return self.pick(y, self.node("Sub", [x, y]), self.node("Expand", [y, x.shape], x.shape))

    def draw_softmax(self, x):
        return self.node(self.pick("Softmax", "LogSoftmax"), [x], axis=self.random.randrange(len(x.shape)))

    def draw_norm(self, x):
        if len(x.shape) >= 3 and self.pick(True, False):
            return self.node("InstanceNormalization", [x, *(self.weights(x.shape[1]) for _ in "ab")], epsilon=0.1)
        return self.node("LayerNormalization", [x, *(self.weights(x.shape[-1]) for _ in "ab")], epsilon=0.1)

    def draw_concat(self, x):
        axis = self.pick(min(1, len(x.shape) - 1), self.random.randrange(len(x.shape)))
        fitting = [t for t in self.tensors if _with(t.shape, axis, 0) == _with(x.shape, axis, 0)]
        parts = [x, self.draw_activation(x), *self.random.choices(fitting, k=2)][: self.pick(2, 3, 4)]
        self.random.shuffle(parts)
        return self.node("Concat", parts, _with(x.shape, axis, sum(t.shape[axis] for t in parts)), axis=axis)

    def draw_slice(self, x):
        axis = self.pick(min(1, len(x.shape) - 1), self.random.randrange(len(x.shape)))
        n, at = x.shape[axis], self.random.randrange(x.shape[axis])
        start, stop, step = self.pick((0, at + 1, 1), (at, n, 1), (n // 2, n, 1), (at % 2, n, 2), (at, -n - 1, -1))
        shape = _with(x.shape, axis, len(range(n)[start:stop:step]))
        return self.node("Slice", [x, [start], [stop], [axis], [step]], shape)

    def draw_transpose(self, x):
        order = self.random.sample(range(len(x.shape)), len(x.shape))
        return self.node("Transpose", [x], [x.shape[axis] for axis in order], perm=order)

    def draw_reshape(self, x):
        shape, axis = list(x.shape), self.random.randrange(len(x.shape))
        if len(shape) > 3 or self.pick(True, False):
            shape[axis : axis + 2] = [math.prod(shape[axis : axis + 2])]
        if len(shape) < 5 and self.pick(True, True, False):
            axis = self.random.randrange(len(shape))
            factor = self.pick(*(n for n in range(1, shape[axis] + 1) if shape[axis] % n == 0))
            shape[axis : axis + 1] = factor, shape[axis] // factor
        return self.node("Reshape", [x, shape], shape)

    def draw_pad(self, x):
        first = self.pick(0, 2, 2)
        pads = [[min(self.pick(0, 1, 2), n - 1) * (axis >= first) for axis, n in enumerate(x.shape)] for _ in "ab"]
        shape = [n + before + after for n, before, after in zip(x.shape, *pads, strict=True)]
        return self.node(
            "Pad", [x, pads[0] + pads[1]], shape, mode=self.pick("constant", "constant", "reflect", "edge")
        )

    def draw_resize(self, x):
        if len(x.shape) == 4:
            shape = (*x.shape[:2], *(n * self.pick(1, 2, 2, 3) for n in x.shape[2:]))
            return self.node("Resize", [x, None, None, shape], shape, mode=self.pick("nearest", "nearest", "linear"))

    def draw_matmul(self, x):
        if len(x.shape) >= 2:
            shape = (x.shape[-1], self.pick(1, 5, 8))
            w = self.weights(*shape, scale=shape[0] ** -0.5) if self.pick(True, True, False) else self.input(shape)
            return self.node("MatMul", [x, w], (*x.shape[:-1], shape[1]))


def _with(shape, axis, size):
    return (*shape[:axis], size, *shape[axis + 1 :])


def random_model(seed, steps=9, generator=Generator):
    """A model and its inputs. Every tensor that nothing reads is an output, and so are some others."""
    g = generator(seed)
    g.tensors.append(g.input(g.first_shape()))
    ends = []
    while len(ends) < steps:
        sizes = [len(items) for items in (g.nodes, g.tensors)]
        x = g.pick(*ends[-1:] * 3 * len(g.tensors), *g.tensors)
        y = getattr(g, g.pick(*g.draws()))(x)
        if y and g.accepts(y, g.nodes[sizes[0] :]):
            ends.append(y)
        else:
            del g.nodes[sizes[0] :], g.tensors[sizes[1] :]
    read = {name for node in g.nodes for name in node.input}
    outputs = dict.fromkeys(
        [y for y in ends if y.name not in read or y is ends[-1]] + g.random.choices(g.tensors[1:], k=g.pick(0, 1, 2))
    )
    feeds = {name: array for name, array in g.feeds.items() if name in read}

    def ports(tensors):
        return [helper.make_tensor_value_info(name, TensorProto.FLOAT, shape) for name, shape in tensors]

    inputs = ports((name, array.shape) for name, array in feeds.items())
    graph = helper.make_graph(
        g.nodes, f"seed {seed}", inputs, ports(outputs), [c for c in g.constants if c.name in read]
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 19)], ir_version=9), feeds
