"""Each rewrite fires where it should, keeps the result, and leaves alone what only looks like its case."""

import functools

import numpy as np
import pytest

from tests.harness import Case, assert_close
from tests.kernels.test_conv import CASES, excited, features, gate_of
from tests.kernels.test_families import ALONE
from weldnn.graph.evaluate import evaluate
from weldnn.passes import decompose, fold, reshape_convs
from weldnn.passes.half_range import mark_half_range
from weldnn.passes.rewrite import rewrite

RULES = {rule.__name__: rule for rule in (*fold.RULES, *reshape_convs.RULES, *decompose.RULES)}


def conv(t):
    return t.conv(t.x(2, 6, 5, 5), t.w(5, 6, 3, 3), t.w(5), padding=1)


def batch_norm(t, x, channels):
    return t.batch_norm(x, t.w(channels), t.w(channels) ** 2 + 0.5, t.w(channels), t.w(channels))


def padded(t, pads, **how):
    return t.conv(t.pad(t.x(1, 6, 5, 5), pads, **how), t.w(5, 6 + sum(pads[1]), 3, 3), stride=2, padding=1)


def upsampled(t, scales, size, **how):
    return t.conv(t.resize(t.x(1, 6, 3, 4), scales=scales), t.w(5, 6, *size), **how)


ROUND = [(0, 0), (0, 0), (1, 2), (0, 1)]
FIRES = {
    "fold_scale": [
        lambda t: batch_norm(t, conv(t), 5),
        lambda t: 3 * conv(t),
        lambda t: batch_norm(t, t.conv_transpose(t.x(1, 6, 3, 3), t.w(6, 2, 2, 2), stride=2, groups=3), 6),
        lambda t: t.linear(t.x(4, 6), t.w(5, 6), t.w(5)) * t.w(5),
    ],
    "merge_shifts": [lambda t: conv(t) + t.w(5, 1, 1)],
    "fold_padding": [lambda t: padded(t, ROUND)],
    "recognise_activation": [
        lambda t: (x := conv(t)) * t.map("sigmoid", x),
        lambda t: t.map("tanh", t.map("softplus", x := conv(t))) * x,
    ],
    "conv_of_upsampled": [
        lambda t: upsampled(t, (2, 2), (3, 3), padding=1),
        lambda t: upsampled(t, (3, 1), (4, 2), padding="same"),
        lambda t: upsampled(t, (2, 4), (5, 3), padding=[(4, 0), (0, 2)]),
    ],
    "few_filters": [
        lambda t: t.conv(t.x(1, 5, 128, 256), t.w(2, 5, 5, 5), padding=2),
        lambda t: t.conv(t.x(2, 3, 256, 256), t.w(32, 3, 7, 7), stride=2, padding=3),
    ],
    "narrow_groups": [CASES["narrow groups"]],
    "sum_of_convs": [CASES["projection shortcut"], lambda t: t.mix(t.x(1, 8, 3, 3), 8) + t.mix(t.x(1, 6, 3, 3), 6)],
    "gate_in_weights": [
        CASES["squeeze and excite, odd"],
        lambda t: excited(t, (1, 8, 9), squeezed=1),
        lambda t: t.conv(gate_of(t, x := features(t, 1, 3, 4, 6), 3) * x, t.w(5, 3, 1, 1), stride=2),
        lambda t: excited(t, (1, 3, 2, 3, 4), filters=1),
        lambda t: t.conv(gate_of(t, x := features(t, 1, 8, 5, 5), 8) * x, t.w(5, 8, 1, 1), stride=2, padding=1),
        lambda t: t.mix(features(t, 1, 8, 3, 3) * (t.activation(t.mix(t.x(1, 6, 1, 1), 6) + 3, "clip") / 6), 8),
        lambda t: t.mix(
            features(t, 1, 8, 3, 3) * t.map("tanh", t.conv(t.x(1, 6, 1, 1), t.w(8, 6, 3, 3), padding=1)), 8
        ),
    ],
    "empty_input": [
        lambda t: t.reduce(t.x(3, 0), "sum", [1]) + t.x(3, 1),
        lambda t: t.matmul(t.x(2, 0), t.x(0, 3)),
        lambda t: t.conv(t.x(1, 0, 3), t.x(2, 0, 1), t.w(2)),
        lambda t: t.conv_transpose(t.x(1, 0, 3), t.x(0, 2, 2), t.w(2)),
        lambda t: t.max_pool(t.x(1, 5, 0, 3), 2, padding=1, return_indices=True),
        lambda t: t.max_unpool(t.x(1, 2, 0), t.given(np.zeros((1, 2, 0), np.int64)), 2, output_size=[3]),
    ],
    "transposed_conv": [
        CASES["transposed odd"],
        lambda t: t.conv_transpose(t.x(1, 2, 9), t.w(2, 3, 2), stride=3, padding=[(7, 5)]),
        lambda t: t.conv_transpose(t.x(1, 2, 4), t.w(2, 3, 40), padding=[(-2, 3)]),
    ],
    "long_padded_window": [CASES["1-D long window"]],
    "padding_by_table": [ALONE["wrapped integers"], lambda t: t.pad(t.x(3, 4), [(5, 0), (1, 1)], "reflect")],
    "whole_plane_pool": [lambda t: t.average_pool(t.x(2, 3, 4, 5), (4, 5)), lambda t: t.max_pool(t.x(2, 3, 4), 4)],
    "large_max_pool": [ALONE["max pool large"]],
    "large_normalization": [lambda t: t.mvn(t.x(2, 3, 40, 41))],
    "large_softmax": [ALONE["long softmax"]],
    "small_power": [lambda t, p=p: t.map("pow", t.x(3, 4), p) for p in (2, 3, -1)],
}
DECLINES = {
    "fold_scale": [lambda t: conv(t) * t.w(5), lambda t: [x := conv(t), x * 2], lambda t: t.map("abs", conv(t)) * 2],
    "merge_shifts": [lambda t: [x := conv(t), x + 2]],
    "fold_padding": [
        lambda t: padded(t, ROUND, value=1),
        lambda t: padded(t, ROUND, mode="edge"),
        lambda t: padded(t, [(0, 0), (1, 0), (1, 1), (1, 1)]),
    ],
    "recognise_activation": [lambda t: conv(t) * t.map("sigmoid", conv(t))],
    "sum_of_convs": [
        lambda t: [x := conv(t), x + conv(t)],
        lambda t: (x := conv(t)) + x,
        lambda t: conv(t) * conv(t),
        lambda t: t.conv(t.x(1, 6, 40), t.w(5, 6, 33), padding=16) + t.conv(t.x(1, 6, 40), t.w(5, 6, 1)),
    ],
    "gate_in_weights": [
        lambda t: excited(t, (2, 8, 3, 3)),
        lambda t: t.mix((x := t.x(1, 8, 3, 3)) * gate_of(t, x, 8), 8),
        lambda t: t.mix((x := features(t, 1, 8, 3, 3)) * (gate_of(t, x, 8) * 2), 8),
        lambda t: t.mix(features(t, 2, 8, 3, 3) * gate_of(t, t.x(1, 8, 3, 3), 8), 8),
        lambda t: t.mix(features(t, 1, 1, 3, 3) * gate_of(t, t.x(1, 8, 3, 3), 8), 8),
        lambda t: t.mix(features(t, 1, 8, 3, 3) * (gate_of(t, t.x(1, 8, 3, 3), 8) + t.x(1, 8, 1, 1)), 8),
        lambda t: [gate := gate_of(t, x := features(t, 1, 8, 3, 3), 8), t.mix(x * gate, 8)],
        lambda t: [y := gate_of(t, x := features(t, 1, 8, 3, 3), 8) * x, t.mix(y, 8)],
        lambda t: t.conv(gate_of(t, x := features(t, 1, 8, 3, 3), 8) * x, t.w(5, 8, 3, 3)),
    ],
    "whole_plane_pool": [lambda t: t.average_pool(t.x(2, 3, 4, 4), 4, padding=1, stride=1)],
}


def each(table):
    return [pytest.param(name, draw, id=f"{name}-{i}") for name in table for i, draw in enumerate(table[name])]


def apply(name, case):
    """The rewritten graph, and whether the rule fired."""
    fired = []

    @functools.wraps(RULES[name])
    def watched(*arguments):
        fired.append(RULES[name](*arguments))
        return fired[-1]

    return rewrite(mark_half_range(case.graph).copied(), (watched,)), any(result is not None for result in fired)


def test_every_rule_has_a_case():
    assert set(FIRES) == set(RULES)


@pytest.mark.parametrize(("name", "draw"), each(FIRES))
def test_the_rule_fires_and_keeps_the_result(name, draw):
    case = Case(draw)
    graph, fired = apply(name, case)
    assert fired
    assert_close(evaluate(graph, case.feeds), case.graph, case.feeds)
    case.check("interpret")


@pytest.mark.parametrize(("name", "draw"), each(DECLINES))
def test_the_rule_declines(name, draw):
    assert not apply(name, Case(draw))[1]


def test_a_block_spelled_out_in_many_nodes_is_one_launch():
    def draw(t):
        x = batch_norm(t, padded(t, ROUND), 5)
        return x * t.activation(x + 3, "clip") / 6 + t.x(1, 5, 4, 3)

    case = Case(draw, np.float32)
    assert case.kernels() == ["pointwise", "conv"]
    case.check("interpret")


@pytest.mark.parametrize("scale", [1e-7, 1e7])
def test_a_scale_does_not_push_weights_out_of_half_precision(scale):
    plain, scaled = (Case(lambda t, s=s: conv(t) * s).run("interpret", "fp16")["y0"] for s in (1, scale))
    np.testing.assert_allclose(scaled, plain * scale, rtol=1e-6)


def test_squeeze_and_excite_needs_no_launch_to_scale():
    def draw(t):
        x = t.mix(t.x(1, 8, 5, 5), 8, 24)
        return t.mix(x * gate_of(t, x, 24), 24)

    kernels = [name.removesuffix("_wgmma") for name in Case(draw).kernels("fp16")]
    assert kernels == ["pointwise", "conv", "reduce", "conv", "conv", "conv"]


@pytest.mark.parametrize("size", [0, 1e-3, 1e3])
def test_a_small_gate_does_not_push_weights_out_of_half_precision(size):
    def draw(t):
        x = features(t, 1, 24, 5, 5)
        return t.conv(x * gate_of(t, x, 24, bias=-6), t.w(16, 24, 1, 1) * size)

    case = Case(draw)
    actual, exact = case.run("interpret", "fp16")["y0"], case.run("cpu")["y0"]
    np.testing.assert_allclose(actual, exact, rtol=0, atol=2e-3 * np.abs(exact).max())


def test_a_chain_longer_than_one_launch_may_hold():
    def draw(t):
        x = t.x(5)
        for _ in range(300):
            x = -x + 1
        return x

    case = Case(draw)
    assert 1 < len(case.kernels()) < 5
    case.check("interpret")
