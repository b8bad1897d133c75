"""Random models at the edges: long windows, extreme channel counts, values of every size, norms and masks spelled out.

Only the operands and results of convolutions and matrix products are kept within the range of half precision.
"""

import math

import numpy as np

from tests.harness import UNIT, rounded
from tests.passes.random_graphs import MOST_ELEMENTS, Generator, random_model
from weldnn import onnx_backend
from weldnn.graph.evaluate import evaluate
from weldnn.graph.ops.fused import PRODUCTS

_PRODUCTS = "Conv", "ConvTranspose", "MatMul"
_LEAST, _MOST = 2.0**-9, 2.0**15
"""The largest magnitude of a product's operand or result lies between these."""
_MOST_TAPS, _MOST_WEIGHTS = 130, 400_000


class WideGenerator(Generator):
    """It computes each tensor as it goes, to know its size."""

    def __init__(self, seed):
        super().__init__(seed)
        self.values = {}

    def first_shape(self):
        if self.pick(True, False):
            spatial = [self.pick(1, 2, 3, 4) for _ in range(self.pick(0, 1, 1, 2))]
            spatial.insert(self.random.randint(0, len(spatial)), self.pick(16, 33, 48, 70))
            return self.pick(1, 1, 2), self.pick(1, 2, 3, 4, 6, 8, 16), *spatial
        spatial = [self.pick(1, 2, 3, 4) for _ in range(self.pick(1, 2, 2))]
        return self.pick(1, 1, 2), self.pick(1, 7, 16, 31, 33, 64, 65, 129, 256, 515, 1030), *spatial

    def draws(self):
        return super().draws() + [name for name in vars(WideGenerator) if name.startswith("wide_")] * 3

    def accepts(self, y, nodes):
        if not all(name in self.values for node in nodes for name in node.output):
            return False
        products = [node for node in nodes if node.op_type in _PRODUCTS]
        fitting = [name for node in products for name in (*node.input[:2], *node.output)]
        if not all(_LEAST <= self.peak(name) <= _MOST for name in fitting):
            return False
        # Far enough inside the range of float32 that squares are too.
        return all(peak == 0 or 1e-14 < peak < 1e14 for peak in (self.peak(node.output[0]) for node in nodes))

    def peak(self, name):
        return float(np.abs(self.values[name]).max()) if name in self.values else math.nan

    def size(self, low, high):
        """Often 1, and else any order of magnitude between these."""
        return self.pick(1.0, 10 ** self.random.uniform(low, high), 10 ** self.random.uniform(low, high))

    def input(self, shape):
        x = super().input(shape)
        self.feeds[x.name] *= np.float32(self.size(-5, 5))
        self.values[x.name] = self.feeds[x.name]
        return x

    def constant(self, array):
        x = super().constant(array)
        self.values[x.name] = np.asarray(array)
        return x

    def node(self, op, inputs, shape=None, **attributes):
        if op in _PRODUCTS:
            inputs = self.fitted(*inputs)
        y = super().node(op, inputs, shape, **attributes)
        node = self.nodes[-1]
        self.values.pop(y.name, None)
        if 0 < math.prod(y.shape) <= 2 * MOST_ELEMENTS and all(name in self.values for name in node.input if name):
            given = {name: self.values[name] for name in node.input if name}
            if op not in _PRODUCTS or given[node.input[1]].size <= _MOST_WEIGHTS:
                (self.values[y.name],) = onnx_backend.run_node(node, given, opset_version=19)
        return y

    def within(self, x, low, high):
        """x, scaled if its largest magnitude does not lie between these."""
        peak = self.peak(x.name)
        if not peak > 0 or low <= peak <= high:
            return x
        return self.node("Mul", [x, np.float32(math.exp(self.random.uniform(*np.log([low, high]))) / peak)])

    def fitted(self, x, w, bias=None):
        """A product's operands, at sizes that make it likely to fit."""
        x = self.within(x, 4 * _LEAST, _MOST)
        if not self.peak(x.name) > 0:
            return [x, w]
        low, high = max(_LEAST, 8 * _LEAST / self.peak(x.name)), min(_MOST, _MOST / 8 / self.peak(x.name))
        if w.name.startswith("c"):
            factor = min(max(self.size(-4, 4), 8 * low / self.peak(w.name)), high / self.peak(w.name))
            w = self.constant(self.values[w.name] * np.float32(factor))
            bias = bias and self.constant(self.values[bias.name] * np.float32(factor * self.peak(x.name) / 3))
        return [x, self.within(w, low, high), *([bias] if bias else [])]

    def axis(self, n, pool):
        size = self.pick(1, 2, 3, 3, 5, 7, 15, 31, 32, 33, 41, 65)
        stride, dilation = self.pick(1, 1, 1, 2, 3, 9), 1 if pool else self.pick(1, 1, 1, 2, 5)
        span = (size - 1) * dilation + 1
        pads = [(span // 2, (span - 1) // 2), (0, 0), (0, span - 1), (span - 1, 0), (0, span // 2)]
        before, after = self.pick(*pads, *([] if pool else [(span + 1, 2)]))
        room = n + before + after - span
        return (size, stride, dilation, before, after, room // stride + 1) if room >= 0 else self.axis(n, pool)

    def window(self, x, pool=False):
        size, strides, dilations, before, after, output = zip(*(self.axis(n, pool) for n in x.shape[2:]), strict=True)
        if math.prod(size) > _MOST_TAPS or math.prod(size) * x.shape[1] > 8192:
            return self.window(x, pool)
        return output, {"kernel_shape": size, "strides": strides, "dilations": dilations, "pads": before + after}

    def same_conv(self, x, filters, size=None):
        """A convolution that keeps the picture's size, by default with one long side."""
        if size is None:
            size = [self.pick(1, 1, 3) for _ in x.shape[2:]]
            size[self.random.randrange(len(size))] = self.pick(1, 3, 7, *([29, 33, 40] if x.shape[1] < 70 else []))
        pads = [n // 2 for n in size] + [(n - 1) // 2 for n in size]
        inputs = [x, self.weights(filters, x.shape[1], *size), self.pick(self.weights(filters), None)]
        return self.node("Conv", inputs, (x.shape[0], filters, *x.shape[2:]), pads=pads)

    def filters(self):
        return self.pick(1, 2, 5, 8, 16, 17, 64, 130, 257)

    def reduced(self, op, x, axis):
        return self.node(op, [x, [axis]], [1 if i == axis else n for i, n in enumerate(x.shape)])

    def square(self, x):
        return self.node("Mul", [x, x]) if self.pick(True, False) else self.node("Pow", [x, np.float32(2)])

    def used(self, x):
        """Often a product of x, so that x lies on the way to one."""
        if len(x.shape) < 2 or self.pick(False, False, False, True):
            return x
        return self.same_conv(x, 8, [1] * (len(x.shape) - 2)) if 3 <= len(x.shape) <= 5 else self.draw_matmul(x)

    def wide_sum_of_convs(self, x):
        if 3 <= len(x.shape) <= 5:
            filters = self.filters()
            return self.node("Add", [self.same_conv(x, filters), self.same_conv(self.like(x), filters)])

    def wide_scaled_conv(self, x):
        if 3 <= len(x.shape) <= 5:
            y = self.same_conv(x, filters := self.filters())
            spread = 10 ** self.numbers.uniform(-self.pick(0, 1, 4), 0, (filters, *[1] * (len(x.shape) - 2)))
            return self.node("Mul", [y, (spread * self.size(-7, 7)).astype(np.float32)])

    def wide_detour(self, x):
        """Far out of range, through something that stores it."""
        y = self.node("Mul", [x, np.float32(self.size(-9, 9))])
        y = self.pick(self.draw_activation, lambda y: y, lambda y: self.node("Add", [y, self.like(y)]))(y)
        draws = self.draw_pool, self.draw_concat, self.draw_pad, self.draw_resize, self.draw_slice, self.draw_reduce
        return (y := self.pick(*draws)(y)) and self.used(y)

    def wide_norm(self, x):
        axis, kind = self.random.randrange(len(x.shape)), self.pick("length", "rms", "layer", "sum")
        if kind == "layer":
            x = self.node("Sub", [x, self.reduced("ReduceMean", x, axis)])
        if kind == "sum":
            x = self.node(self.pick("Abs", "Sigmoid"), [x])
        total = x if kind == "sum" else self.square(x)
        total = self.reduced("ReduceMean" if kind in ("rms", "layer") else "ReduceSum", total, axis)
        total = self.node("Add", [total, np.float32(self.pick(1e-12, 1e-5))])
        return self.used(self.node("Div", [x, total if kind == "sum" else self.node("Sqrt", [total])]))

    def wide_softmax(self, x):
        axis, x = self.random.randrange(len(x.shape)), self.within(x, 0.1, 30)
        if self.pick(True, False):
            powers = self.node("Exp", [x])
            y = self.node("Div", [powers, self.reduced("ReduceSum", powers, axis)])
        else:
            y = self.node("Softmax", [x], axis=axis)
        return self.used(self.node("Log", [y]) if self.pick(True, False) else y)

    def wide_attention(self, x):
        if len(x.shape) < 2:
            return None
        q, order = self.within(x, 0.1, 3), [*range(len(x.shape) - 2), len(x.shape) - 1, len(x.shape) - 2]
        k = self.within(self.like(x), 0.1, 3)
        k = self.node("Transpose", [k], [x.shape[axis] for axis in order], perm=order)
        scores = self.node("MatMul", [q, k], shape := (*x.shape[:-1], x.shape[-2]))
        scores = self.node("Mul", [scores, np.float32(4 / (self.peak(scores.name) or 1))])
        masked, low = self.numbers.random(shape[-2:]) < 0.4, np.float32(self.pick(-1e4, -1e9, -1e13))
        if self.pick(True, False):
            masked[-1] = True  # A padded row gets an even softmax.
            scores = self.node("Where", [masked, low, scores], shape)
        elif self.pick(True, True, False):
            masked[:, 0] = False
            scores = self.node("Add", [scores, masked * low])
        return self.node("MatMul", [self.node("Softmax", [scores]), self.like(x)], x.shape)

    def wide_gate(self, x):
        if 3 <= len(x.shape) <= 5:
            ones = [1] * (len(x.shape) - 2)
            x = self.pick(lambda x: x, lambda x: self.draw_activation(self.same_conv(x, 24, ones)))(x)
            mean = self.node("GlobalAveragePool", [x], (*x.shape[:2], *ones))
            gate = self.within(self.same_conv(mean, x.shape[1], ones), 0.5, 3)
            gate = self.node("Add", [gate, np.float32(self.pick(0, 0, -12, 10))])
            gate = self.node(self.pick("Sigmoid", "Sigmoid", "HardSigmoid", "Exp"), [gate])
            return self.same_conv(self.node("Mul", [x, gate]), self.filters(), ones)

    def wide_upsampled(self, x):
        if len(x.shape) == 4:
            shape = (*x.shape[:2], *(n * self.pick(1, 2, 3, 5) for n in x.shape[2:]))
            x = self.within(x, 4 * _LEAST, _MOST)
            return self.same_conv(self.node("Resize", [x, None, None, shape], shape), self.pick(1, 3, 8))

    def wide_transposed(self, x):
        if 3 <= len(x.shape) <= 4 and x.shape[1] < 70:
            size, strides = [self.pick(1, 2, 3) for _ in x.shape[2:]], [self.pick(1, 2, 5) for _ in x.shape[2:]]
            size[self.random.randrange(len(size))] = self.pick(8, 31, 33, 64)
            pads = [self.random.randrange((k + 1) // 2) for k in size * 2]
            axes = zip(x.shape[2:], strides, size, pads, pads[len(size) :], strict=False)
            groups, filters = self.pick(1, 1, x.shape[1]), self.pick(1, 2, 8)
            shape = (x.shape[0], filters * groups, *((n - 1) * s + k - p - q for n, s, k, p, q in axes))
            w = self.weights(x.shape[1], filters, *size)
            return self.node("ConvTranspose", [x, w], shape, strides=strides, pads=pads, group=groups)


def wide_model(seed, steps=3):
    return random_model(seed, steps, WideGenerator)


def allowances(graph, feeds, precision, trials=3):
    """The right outputs, and how far each may be off.

    That is found by rounding every tensor to the precision's digits, on grids that differ from trial to trial. The
    exponent has no limit, except where the model's products take or give a tensor in fp16.
    """
    unit, random = UNIT[precision] / (8 if precision == "fp32" else 1), np.random.default_rng(0)
    products = [node for node in graph.nodes if isinstance(node.op, PRODUCTS)] if precision == "fp16" else []
    halves = {value for node in products for value in (*node.inputs, *node.outputs)}

    def round_off(value, array):
        if value.dtype.kind != "f":
            return array
        fraction, exponent = np.frexp(array * (stretch := random.uniform(1, 2)))
        near = np.ldexp(np.rint(fraction / unit) * unit, exponent) / stretch
        if value in halves:
            near = np.rint(near * stretch * 2**23) / 2**23 / stretch
        return np.where((rounded(array, "bf16") == array) & (np.abs(array) > 2**-14), array, near)

    def allowed(name, y):
        errors = np.abs([run[name] - y for run in runs])
        return 4 * errors[np.isfinite(errors)].max(initial=0) + 2 * UNIT[precision] * np.abs(y).max()

    runs = [evaluate(graph, feeds, np.float64, round_off) for _ in range(trials)]
    return {name: (y, allowed(name, y)) for name, y in evaluate(graph, feeds, np.float64).items()}
