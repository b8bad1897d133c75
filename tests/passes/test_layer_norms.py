"""Layer norm folded into the dense layers after it."""

import numpy as np
import pytest

from tests.harness import Case, Forced
from weldnn.passes import layer_norms


@pytest.fixture(autouse=True)
def at_any_size(monkeypatch):
    monkeypatch.setattr(layer_norms, "_LEAST_ELEMENTS", 0)


def tokens(t, mean=0.0):
    return t.linear(t.x(2, 5, 16), t.w(24, 16), t.w(24) + np.float32(mean))


def norm(t, x, scale=1.0):
    return t.mvn(x, -1, eps=1e-12) * (t.w(24) * np.float32(scale)) + t.w(24)


def dense(t, x):
    return t.linear(x, t.w(8, 24), t.w(8))


def mlp_after_depthwise(t):
    x = t.conv(t.mix(t.x(2, 8, 4, 4), 8, 24), t.w(24, 1, 3, 3), t.w(24), padding=1, groups=24)
    y = t.activation(t.linear(norm(t, t.transpose(x, (0, 2, 3, 1))), t.w(64, 24), t.w(64)), "gelu")
    return t.linear(y, t.w(24, 64))


FOLDED = {
    "one layer": lambda t: dense(t, norm(t, tokens(t))),
    "three layers": lambda t: [dense(t, y) for y in [norm(t, tokens(t))] * 3],
    "no scale, shift or bias": lambda t: t.linear(t.mvn(tokens(t), -1), t.w(8, 24)),
    "a large mean": lambda t: dense(t, norm(t, tokens(t, 30))),
    "a residual stream": lambda t: dense(t, norm(t, tokens(t) + tokens(t))),
    "after a depthwise convolution": mlp_after_depthwise,
}
LEFT = {
    "another reader": lambda t: [dense(t, y := norm(t, tokens(t))), y],
    "a float32 input": lambda t: dense(t, norm(t, t.x(2, 5, 24))),
    "rows that are out of order": lambda t: dense(t, norm(t, t.transpose(tokens(t), (1, 0, 2)))),
    "weights that would overflow": lambda t: t.linear(t.mvn(tokens(t), -1) * np.full(24, 200, "f4"), 2e3 * t.w(8, 24)),
    "weights that would underflow": lambda t: dense(t, norm(t, tokens(t), 1e-3)),
}


@pytest.mark.parametrize("name", FOLDED)
def test_only_a_factor_for_each_row_is_written(name):
    case = Case(FOLDED[name])
    kernels = case.kernels("fp16")
    assert kernels.count("row_statistic") == 1 and "rowwise" not in kernels
    assert "pointwise" not in kernels[kernels.index("row_statistic") :]
    case.check("interpret", "fp16")


def test_with_the_tiles_and_fused_layers_of_a_gpu(kernel_device):
    Forced(Case(mlp_after_depthwise), kernel_device, "fp16").check()


@pytest.mark.parametrize("name", LEFT)
def test_what_would_lose_is_left(name):
    assert "rowwise" in Case(LEFT[name]).kernels("fp16")


@pytest.mark.parametrize("precision", ["fp32", "tf32", "bf16"])
def test_other_precisions_keep_the_norm(precision):
    assert "rowwise" in Case(FOLDED["one layer"]).kernels(precision)


def test_a_constant_row_gives_the_shift(kernel_device):
    def draw(t):
        x = t.linear(t.given(np.ones((3, 16), np.float32)), np.full((24, 16), 0.7, np.float32))
        return dense(t, norm(t, x))

    case = Case(draw)
    assert "row_statistic" in case.kernels("fp16")
    case.check(kernel_device, "fp16")
