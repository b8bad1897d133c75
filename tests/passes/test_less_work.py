"""Rewrites that leave out work or bytes: earlier averages, unused rows, narrow residual streams, means over bins."""

import numpy as np
import pytest

from tests.harness import Case
from tests.passes.test_half_range import assert_right


def transition(t, side, window=2, bias=True, **pooling):
    x = t.mix(t.x(2, 8, side, side), 8, 16)
    x = t.activation(t.affine(t.concat([x, t.mix(x, 16, 16)]), t.w(32), t.w(32)), "relu")
    return t.mix(t.average_pool(t.conv(x, t.w(16, 32, 1, 1), t.w(16) if bias else None), window, **pooling), 16)


@pytest.mark.parametrize(("side", "bias"), [(4, True), (5, False)])
def test_a_transition_averages_in_its_batch_norms_launch(kernel_device, side, bias):
    case = Case(lambda t: transition(t, side, bias=bias))
    apart = case.lower("fp16").apart
    assert [work.label.split()[0] for work in apart] == ["copy", "conv", "conv", "pointwise", "conv", "conv"]
    assert apart[4].task.flops == 2 * (2 * 2 * 2) * 32 * 16
    case.check(kernel_device, "fp16")


@pytest.mark.parametrize("pooling", [{"window": 3}, {"stride": 1}, {"padding": 1}, {"ceil_mode": True}])
def test_other_windows_are_still_pooled(pooling):
    case = Case(lambda t: transition(t, 7, **pooling))
    assert "pool" in case.kernels()
    case.check("interpret")


def test_a_shift_that_differs_between_pixels_is_added_before_the_average():
    Case(lambda t: t.average_pool(t.mix(t.x(1, 8, 4, 4), 8) + t.w(4, 4), 2)).check("interpret")
    Case(lambda t: t.average_pool(t.activation(t.x(1, 8, 4, 4) + t.w(4), "relu"), 2)).check("interpret")


TOKENS, WIDTH = 6, 16


def block(t, x, size=1.0, bias=1.0):
    def dense(x, size=1.0):
        return t.linear(x, t.w(WIDTH, WIDTH) * t.dtype(size), t.w(WIDTH) * t.dtype(bias))

    y = t.mvn(x, -1, eps=1e-12)
    q, k, v = (t.transpose(t.reshape(dense(y), (2, TOKENS, 2, 8)), (0, 2, 1, 3)) for _ in range(3))
    weights = t.softmax(t.matmul(q, t.transpose(k, (0, 1, 3, 2))) * 0.3 + t.w(TOKENS, TOKENS))
    x = x + dense(t.flatten(t.transpose(t.matmul(weights, v), (0, 2, 1, 3)), 2), size)
    return x + dense(t.activation(dense(t.mvn(x, -1, eps=1e-12)), "gelu"), size)


def encoder(t, size=1.0, bias=1.0):
    x = t.linear(t.x(2, TOKENS, WIDTH), t.w(WIDTH, WIDTH) * t.dtype(size))
    return t.mvn(block(t, x, size, bias), -1, eps=1e-12)


def rows_of_products(case):
    return [work.task.flops // (2 * WIDTH**2) for work in case.lower().apart if work.label.startswith("matmul")]


@pytest.mark.parametrize(("start", "stop", "step"), [(0, 1, 1), (4, None, 1), (5, None, -2)])
def test_the_last_layer_computes_only_the_tokens_that_are_used(start, stop, step):
    case = Case(lambda t: t.slice(encoder(t), 1, start, stop, step))
    few = 2 * len(range(TOKENS)[start:stop:step])
    assert sorted(rows_of_products(case)) == [few] * 4 + [2 * TOKENS] * 3, "only keys and values need all"
    case.check("interpret")


def test_tokens_that_another_output_takes_are_computed():
    case = Case(lambda t: [t.slice(x := encoder(t), 1, 0, 1), t.reduce(x, "mean", [1])])
    assert rows_of_products(case) == [2 * TOKENS] * 7


def test_a_slice_does_not_take_steps_out_of_an_epilogue():
    case = Case(lambda t: t.mix(t.slice(t.activation(t.mix(t.x(1, 8, 8, 8), 8), "relu"), 2, 0, 2), 8))
    assert case.kernels() == ["pointwise", "conv", "conv"]


def stored_as(case, precision="fp16"):
    return {work.task.x.tensor.element.name for work in case.lower(precision).work if "normalize" in work.label}


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_a_residual_stream_is_stored_in_half_precision(dtype):
    case = Case(lambda t: t.linear(encoder(t), t.w(8, WIDTH)), dtype)
    assert stored_as(case) == {"fp16"}
    assert_right(case, "interpret", "fp16")


def test_a_stream_may_add_up_to_more_than_half_precision_holds(kernel_device):
    def draw(t):
        first = t.given(np.sign(t.random.standard_normal((2, TOKENS, WIDTH), np.float32)))
        x = t.linear(first, 6e4 * np.eye(WIDTH, dtype=np.float32))
        for _ in range(3):
            x = x + t.linear(t.mvn(x, -1), 2e4 * np.eye(WIDTH, dtype=np.float32), t.w(WIDTH))
        return t.linear(t.mvn(x, -1), t.w(8, WIDTH))

    case = Case(draw)
    assert stored_as(case) == {"fp16"}
    assert_right(case, kernel_device, "fp16")


def test_a_stream_of_small_numbers_stays_in_float32():
    case = Case(lambda t: t.linear(encoder(t, size=2e-4, bias=1e-5), t.w(8, WIDTH)))
    assert "fp32" in stored_as(case)


def test_a_stream_that_something_else_reads_is_not_scaled():
    def draw(t):
        x = block(t, t.linear(t.x(2, TOKENS, WIDTH), t.w(WIDTH, WIDTH)))
        return t.linear(t.mvn(x, -1), t.w(8, WIDTH)), x * 2

    case = Case(draw)
    assert "fp32" in stored_as(case)
    case.check("interpret", "fp16")


MEANS = {
    "a convolution": lambda t: t.conv(t.softmax(t.x(2, 17, 4, 5) * 30, 1), t.w(1, 17, 1, 1)),
    "a matrix product": lambda t: t.matmul(t.softmax(t.x(2, 7, 16)), t.w(16, 1)) * 8,
}


@pytest.mark.parametrize("name", MEANS)
def test_a_mean_over_bins_is_one_launch(kernel_device, name):
    case = Case(MEANS[name])
    assert [kernel for kernel in case.kernels() if kernel != "pointwise"] == ["row_statistic"]
    case.check(kernel_device)


def test_two_filters_or_another_axis_are_no_mean_over_bins():
    for axis, filters in (1, 2), (2, 1):
        case = Case(lambda t, a=axis, n=filters: t.conv(t.softmax(t.x(1, 8, 8, 3), a), t.w(n, 8, 1, 1)))
        assert "row_statistic" not in case.kernels()
