"""Random convolutional networks, in floats and in 8 bits, with random fusions and configurations of them."""

from dataclasses import replace

import numpy as np
import pytest

from tests.harness import Case, Forced, assert_close
from tests.kernels.eight_bits import FP8, STEP, assert_near_in_fp8, quantized, skip_without_fp8, weights
from tests.passes.test_random_graphs import WIDE
from weldnn.compiler.assemble import Choice
from weldnn.graph.evaluate import evaluate
from weldnn.kernels.conv.dense import Layers

SEEDS = WIDE[: max(len(WIDE) // 5, 1)]


class Network:
    def __init__(self, b, seed, dtype=None):
        """`dtype` is that of the weights, if they are quantised."""
        self.b, self.random, self.dtype = b, np.random.default_rng(seed), dtype
        self.channels = int(self.pick(3, 3, 4, 8, 20, 32))
        self.x = self.stored(b.x(self.pick(1, 2), self.channels, *self.random.integers(5, 15, 2)))

    def pick(self, *choices):
        return choices[self.random.integers(len(choices))]

    def stored(self, x):
        if self.dtype is None:
            return x
        if self.dtype == FP8:
            return quantized(self.b, x, STEP, 0, FP8)
        zero, dtype = self.pick((0, np.int8), (-128, np.int8), (-37, np.int8), (0, np.uint8), (101, np.uint8))
        return quantized(self.b, x, STEP, zero, dtype)

    def product(self, x, channels, filters, size=1, stride=1, groups=1):
        shape = filters, channels // groups, size, size
        w = self.b.w(*shape) if self.dtype is None else weights(self.b, shape, self.dtype)
        return self.b.conv(x, w, self.b.w(filters), stride=stride, padding=size // 2, groups=groups)

    def conv(self, filters, residual=None, **options):
        y = self.product(self.x, self.channels, filters, **options)
        name, parameters = self.pick(("relu", {}), ("relu", {"slope": 0.1}), ("clip", {}), ("identity", {}))
        self.x = self.stored(self.b.activation(y if residual is None else y + residual, name, **parameters))
        self.channels = filters

    def width(self):
        return int(self.pick(8, 16, 24, 33, 64, 76, 140))

    def stem(self):
        self.conv(self.pick(32, 40), size=self.pick(3, 5, 7), stride=self.pick(1, 2, 2))
        self.x = self.b.max_pool(
            self.x, self.pick(2, 3), stride=2, padding=self.pick(0, 1), ceil_mode=self.pick(False, True)
        )

    def bottleneck(self):
        x, channels, stride, wide = self.x, self.channels, self.pick(1, 1, 2), self.pick(self.channels, self.width())
        self.conv(self.pick(16, 24, 32))
        self.conv(self.channels, size=3, stride=stride)
        self.conv(wide, x if (stride, wide) == (1, channels) else self.product(x, channels, wide, stride=stride))

    def inverted(self):
        x, channels, stride = self.x, self.channels, self.pick(1, 2)
        self.conv(self.width())
        self.conv(self.channels, size=3, stride=stride, groups=self.channels)
        self.conv(channels, x if stride == 1 else None)

    def dense(self):
        x, channels = self.x, self.channels
        scale, shift = (self.b.w(channels)[:, None, None] for _ in range(2))
        self.x = self.stored(self.b.activation(x * scale + shift, "relu"))
        self.conv(self.width())
        self.conv(16, size=self.pick(1, 3))
        self.x, self.channels = self.stored(self.b.concat([x, self.x], 1)), channels + 16

    def draw(self):
        if self.channels <= 4:
            self.stem()
        for _ in range(2):
            self.pick(self.bottleneck, self.inverted, self.dense)()
        self.conv(self.width())
        return self.b.transpose(self.x, (0, 2, 3, 1))


def run_fused(case, device, precision, seed):
    forced, random = Forced(case, device, precision), np.random.default_rng(seed)
    forced.fuse(*(one for one in forced.lowered.fusions if random.random() < 0.7))
    choices = []
    for task in (work.task for work in forced.lowered.work):
        target = forced.target if isinstance(task, Layers) else replace(forced.target, interpreted=device != "cuda")
        configs = task.configs(target) if isinstance(task, Layers) else [task.untuned(target)]
        choices.append(Choice(configs[random.integers(len(configs))]))
    with forced.program(choices) as program:
        return program.run(case.feeds)


@pytest.mark.parametrize("seed", SEEDS)
def test_in_floats(kernel_device, seed):
    case, precision = Case(lambda b: Network(b, seed).draw()), ("fp16", "bf16", "fp16", "tf32")[seed % 4]
    assert_close(run_fused(case, kernel_device, precision, seed), case.graph, case.feeds, precision)


@pytest.mark.parametrize("seed", SEEDS)
def test_in_int8(kernel_device, seed):
    """The sums are exact. A rare tie is rounded the other way, and moves a few results of the later layers."""
    case = Case(lambda b: Network(b, seed, np.int8).draw())
    (result,), (expected,) = (
        run_fused(case, kernel_device, "fp16", seed).values(),
        evaluate(case.graph, case.feeds, np.float64).values(),
    )
    steps = np.abs(result - expected) / STEP
    assert len(np.unique(expected)) > 4 and steps.max() < 3.01 and steps.mean() < 0.02


@pytest.mark.parametrize("seed", SEEDS)
def test_in_fp8(kernel_device, seed):
    skip_without_fp8(kernel_device)
    case = Case(lambda b: Network(b, seed, FP8).draw())
    expected = evaluate(case.graph, case.feeds, np.float64)
    assert_near_in_fp8(run_fused(case, kernel_device, "fp16", seed), expected, kernel_device)
