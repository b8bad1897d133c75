"""fp16 is right wherever the products' operands and results fit it, whatever lies between them."""

import numpy as np
import pytest

from tests.harness import Case
from tests.kernels.test_conv import gate_of
from weldnn.graph.evaluate import evaluate


def sized(t, size, *shape):
    return t.given((size * t.random.standard_normal(shape)).astype(t.dtype))


def product(t, size=1):
    return t.mix(sized(t, size, 2, 16, 4, 4), 16, 16)


def unit_length(t, size):
    x = product(t, size)
    return t.mix(x / t.map("sqrt", t.reduce(x * x, "sum", [1])), 16)


def local_energy(t, size):
    x = product(t, size)
    return t.mix(x / t.map("sqrt", t.average_pool(t.map("pow", x, 2), 3, stride=1, padding=1)), 16)


def softmax(t, shift):
    powers = t.map("exp", product(t) + shift)
    return t.mix(powers / t.reduce(powers, "sum", [1]), 16)


def detour(t, factor, through):
    return t.mix(through(product(t) * factor) * (1 / factor), 16)


def scaled(t, inputs, weights, scale):
    return t.conv(sized(t, inputs, 1, 8, 4, 4), weights * t.w(8, 8, 1, 1)) * np.full((8, 1, 1), scale, np.float32)


def masked(t, low, mask):
    """The last row is masked whole, and gets an even softmax."""
    x, hidden = t.x(1, 4, 16), np.tri(4, k=-1, dtype=bool) | (np.arange(4)[:, None] == 3)
    return t.matmul(t.softmax(mask(t.matmul(x, t.w(16, 4)), hidden, np.float32(low))), x)


def attention(t, size):
    q, k = (sized(t, size, *shape) * (1 / size) for shape in ((2, 5, 16), (2, 16, 5)))
    return t.matmul(t.softmax(t.matmul(q, k) * 0.25), t.x(2, 5, 16))


def gated(t, size, gate):
    x = t.mix(t.x(1, 8, 5, 5), 8, 24)
    return t.conv(x * size * gate(x), t.w(16, 24, 1, 1))


def upsampled(t):
    return t.conv(t.resize(sized(t, 0.01, 1, 6, 3, 4), scales=(3, 3)), np.full((5, 6, 3, 3), 2e4, "f4"), padding=1)


def small_part(t, join):
    small = t.map("tanh", product(t) * 1e-7)
    return t.max_pool(small, 2), t.mix(join(small), 32)


def batch_norm(t):
    x = t.conv(sized(t, 2e-4, 1, 8, 4, 4), t.w(8, 8, 1, 1))
    ones = np.ones(8, t.dtype)
    return t.mix(t.batch_norm(x, 0 * ones, 1e-7 * ones, 100 * ones, ones, eps=1e-8), 8)


CASES = {
    "unit length of large values": lambda t: unit_length(t, 300),
    "unit length of small values": lambda t: unit_length(t, 1e-3 / 8),
    "local energy of large values": lambda t: local_energy(t, 300),
    "local energy of small values": lambda t: local_energy(t, 1e-3 / 8),
    "softmax of large scores": lambda t: softmax(t, 20),
    "softmax of small scores": lambda t: softmax(t, -20),
    "large through a pooling": lambda t: detour(t, 1e7, lambda x: t.max_pool(x, 2)),
    "small through a pooling": lambda t: detour(t, 1e-8, lambda x: t.max_pool(x, 2)),
    "large through a concatenation": lambda t: detour(t, 1e7, lambda x: t.concat([x, -x], 2)),
    "small through a resize": lambda t: detour(t, 1e-8, lambda x: t.resize(x, scales=(2, 2), mode="linear")),
    "a scale that would overflow the weights": lambda t: scaled(t, 0.01, 60, 3000),
    "a scale that would underflow the weights": lambda t: scaled(t, 3000, 0.01, 1e-6),
    "a mask of -1e9": lambda t: masked(t, -1e9, lambda s, hidden, low: t.map("where", hidden, low, s)),
    "a mask of the lowest float": lambda t: masked(t, -3e38, lambda s, hidden, low: t.map("where", hidden, low, s)),
    "a mask by multiplication": lambda t: masked(
        t, -1e9, lambda s, hidden, low: s * np.float32(~hidden) + hidden * low
    ),
    "queries that their scale brings down": lambda t: attention(t, 1e6),
    "queries that their scale brings up": lambda t: attention(t, 1e-8),
    "a gate above 1": lambda t: gated(t, 1e-3, lambda x: gate_of(t, x, 24) * 1e6),
    "a gate that brings its input down": lambda t: gated(t, 1e6, lambda x: gate_of(t, x, 24, bias=-12)),
    "a small part of a concatenation": lambda t: small_part(t, lambda x: t.concat([x, product(t)])),
    "a small tensor in large padding": lambda t: small_part(
        t, lambda x: t.pad(x, [(0, 0), (8, 8), (0, 0), (0, 0)], value=1)
    ),
    "taps that upsampling would add up": upsampled,
}


def assert_right(case, device, precision):
    actual, expected = case.run(device, precision)["y0"], evaluate(case.graph, case.feeds, np.float64)["y0"]
    assert expected.any()
    np.testing.assert_allclose(actual, expected, rtol=0, atol=4e-3 * np.abs(expected).max())


@pytest.mark.parametrize("name", CASES)
def test_in_fp16(kernel_device, name):
    assert_right(Case(CASES[name]), kernel_device, "fp16")


@pytest.mark.parametrize("draw", [lambda t: unit_length(t, 300), lambda t: local_energy(t, 300), batch_norm])
def test_a_model_whose_own_type_is_float16(kernel_device, draw):
    assert_right(Case(draw, np.float16), kernel_device, "fp32")


def test_an_ordinary_network_is_still_stored_narrow():
    def draw(t):
        x = t.activation(t.conv(t.x(1, 16, 8, 8), t.w(16, 16, 3, 3), t.w(16), padding=1), "relu")
        x = t.activation(x + t.mix(t.activation(t.mix(x, 16, 16), "mish"), 16, 16), "relu")
        return t.mix(t.concat([t.max_pool(x, 3, stride=1, padding=1), x]), 32)

    *inner, _ = Case(draw).lower("fp16").work
    outs = [work.task.problem.out if hasattr(work.task, "problem") else work.task.out for work in inner]
    assert {tensor.element.name for out in outs for _, tensor in out.outputs} == {"fp16"}
