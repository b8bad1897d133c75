"""Convolutions of every geometry, and every fused form, against the reference."""

import itertools

import numpy as np
import pytest

from tests.harness import Case, across_precisions


def conv(x, w, **attributes):
    return lambda t: t.conv(t.x(*x), t.w(*w), t.w(w[0]), **attributes)


def transposed(x, w, **attributes):
    return lambda t: t.conv_transpose(t.x(*x), t.w(*w), **attributes)


def gate_of(t, x, channels, squeezed=6, bias=0.0, rank=2):
    narrow = t.activation(t.mix(t.global_pool(x), channels, squeezed, rank), "swish")
    return t.activation(t.conv(narrow, t.w(channels, squeezed, *[1] * rank), t.w(channels) + bias), "sigmoid")


def features(t, *shape):
    """A product's result, which is known to fit half precision."""
    return t.mix(t.x(*shape), shape[1], shape[1], len(shape) - 2)


def excited(t, shape, squeezed=6, filters=16, bias=0.0):
    x, rank = features(t, *shape), len(shape) - 2
    return t.mix(x * gate_of(t, x, shape[1], squeezed, bias, rank), shape[1], filters, rank)


CASES = {
    "3x3": conv((2, 16, 7, 9), (24, 16, 3, 3), padding=1),
    "1x1": conv((2, 32, 5, 7), (40, 32, 1, 1)),
    "1x1 stride 2": conv((2, 16, 7, 9), (24, 16, 1, 1), stride=2),
    "1x1 padded": conv((2, 16, 3, 3), (24, 16, 1, 1), padding=1),
    "valid": conv((2, 16, 7, 9), (24, 16, 3, 3), padding="valid"),
    "same stride 2": conv((2, 16, 8, 6), (24, 16, 3, 3), stride=2, padding="same"),
    "same lower": conv((2, 16, 7, 9), (24, 16, 2, 4), stride=(2, 1), padding="same_lower"),
    "asymmetric dilated": conv((2, 16, 7, 9), (24, 16, 3, 3), padding=[(0, 3), (2, 1)], dilation=(2, 3)),
    "padding past the window": conv((2, 16, 3, 3), (24, 16, 3, 3), padding=4),
    "odd channels": conv((3, 13, 5, 7), (11, 13, 3, 3), padding=1),
    "one filter": conv((1, 6, 5, 7), (1, 6, 3, 3), padding=1),
    "one pixel": conv((1, 85, 1, 1), (58, 85, 1, 1)),
    "1-D": conv((2, 10, 37), (9, 10, 5), stride=2, padding=[(3, 1)], dilation=2),
    "1-D long window": conv((1, 5, 50), (6, 5, 35), padding=17),
    "3-D": conv((2, 6, 4, 5, 7), (10, 6, 2, 3, 3), stride=(1, 2, 1), padding=[(1, 0), 1, (0, 2)], dilation=(2, 1, 1)),
    "groups": conv((2, 48, 5, 7), (80, 24, 3, 3), padding=1, groups=2),
    "narrow groups": conv((2, 32, 5, 7), (32, 4, 3, 3), padding=1, groups=8),
    "odd groups": conv((2, 39, 5, 7), (57, 13, 3, 1), stride=2, groups=3),
    "stem stride 1": conv((2, 3, 9, 11), (16, 3, 3, 3), padding=1),
    "stem stride 2 odd width": conv((2, 3, 13, 15), (16, 3, 7, 7), stride=2, padding=3),
    "stem of one channel": conv((2, 1, 9, 10), (5, 1, 5, 5), padding=2),
    "stem stride 2 even width": conv((2, 3, 13, 16), (16, 3, 7, 7), stride=2, padding=3),
    "stem stride 4 odd width": conv((2, 3, 13, 15), (16, 3, 4, 4), stride=4),
    "stem stride 4 even width": conv((2, 3, 19, 22), (16, 3, 11, 11), stride=4, padding=2),
    "stem 3-D": conv((1, 3, 4, 6, 8), (8, 3, 3, 3, 3), stride=2, padding=1),
    "stem same": conv((1, 3, 8, 10), (16, 3, 3, 3), stride=2, padding="same"),
    "depthwise": conv((2, 24, 8, 7), (24, 1, 3, 3), padding=1, groups=24),
    "depthwise on 3x3": conv((1, 8, 3, 3), (8, 1, 3, 3), stride=2, padding=1, groups=8),
    "depthwise 5x5 odd": conv((2, 13, 9, 7), (13, 1, 5, 5), stride=2, padding="same", groups=13),
    "depthwise multiplier": conv((2, 5, 6, 7), (15, 1, 3, 3), padding=2, dilation=2, groups=5),
    "depthwise 1-D": conv((2, 3, 19), (3, 1, 4), padding=[(2, 1)], groups=3),
    "depthwise 3-D": conv((2, 6, 3, 4, 5), (12, 1, 2, 3, 3), stride=(1, 1, 2), padding=1, groups=6),
    "transposed": transposed((2, 16, 4, 5), (16, 8, 4, 4), stride=2, padding=1),
    "transposed odd": transposed((1, 7, 4, 5), (7, 5, 3, 2), stride=(2, 3), padding=[(1, 0), (0, -2)]),
    "transposed stride 1": transposed((1, 8, 4, 5), (8, 6, 3, 3), dilation=2, padding=1),
    "transposed groups 1-D": transposed((2, 12, 9), (12, 5, 3), stride=2, dilation=2, groups=2),
    "transposed depthwise": transposed((1, 6, 4, 5), (6, 1, 4, 4), stride=2, padding=1, groups=6),
    "transposed 3-D": transposed((1, 8, 2, 3, 4), (8, 3, 2, 2, 2), stride=2),
    "weights as an input": lambda t: t.conv(t.x(2, 6, 5, 7), t.x(9, 6, 3, 3), padding=1),
    "depthwise weights as an input": lambda t: t.conv(t.x(2, 6, 5, 7), t.x(6, 1, 3, 3), padding=1, groups=6),
    "projection shortcut": lambda t: (
        t.conv(t.x(2, 16, 4, 5), t.w(24, 16, 3, 3), t.w(24), padding=1)
        + t.conv(t.x(2, 16, 7, 9), t.w(24, 16, 1, 1), t.w(24), stride=2)
    ),
    "squeeze and excite": lambda t: excited(t, (1, 24, 5, 7)),
    "squeeze and excite, odd": lambda t: excited(t, (1, 13, 5, 7), squeezed=4, filters=5),
    "squeeze and excite, deep": lambda t: excited(t, (1, 264, 5, 7), squeezed=10, filters=72),
    "after upsampling": lambda t: t.conv(t.resize(t.x(2, 16, 7, 9), scales=(2, 2)), t.w(8, 16, 3, 3), padding=1),
    "odd channels between layers": lambda t: t.mix(t.activation(t.mix(t.x(2, 16, 7, 9), 16, 13), "sigmoid"), 13),
}


@across_precisions(CASES)
def test_convolution(kernel_device, precision, name):
    Case(CASES[name]).check(kernel_device, precision)


@pytest.mark.parametrize("name", ["3x3", "stem stride 2 even width", "depthwise", "squeeze and excite"])
def test_float16_tensors(kernel_device, name):
    Case(CASES[name], np.float16).check(kernel_device)


@pytest.mark.parametrize("stride", [2, 4])
@pytest.mark.parametrize("kernel_device", ["interpret"], indirect=True)
def test_stems_that_take_pixels_in_pairs(kernel_device, stride):
    for size, before, after in itertools.product([2, 3, 4, 5], [0, 1, 2], [0, 3]):
        Case(conv((2, 3, 10), (4, 3, size), stride=stride, padding=[(before, after)])).check(kernel_device, "fp16")


FORMS = {
    "conv": lambda y, other, act: y,
    "act(conv)": lambda y, other, act: act(y),
    "conv+y": lambda y, other, act: y + other,
    "act(conv+y)": lambda y, other, act: act(y + other),
    "act(conv)+y": lambda y, other, act: act(y) + other,
}
ACTIVATIONS = {
    "identity": {},
    "relu": {"slope": 0.1},
    "clip": {"floor": -0.5, "ceiling": 1.5},
    "power": {"exponent": 1.5, "scale": 0.25, "shift": 3.0},
    "tanh": {},
    "sigmoid": {},
    "swish": {},
    "mish": {},
}
EPILOGUES = list(itertools.product([False, True], FORMS, ACTIVATIONS))
COVERING = [
    (i % 2 == 0, ["act(conv)", "act(conv+y)", "act(conv)+y"][i % 3], name) for i, name in enumerate(ACTIVATIONS)
] + [(False, "conv", "identity"), (True, "conv+y", "identity")]


def fused(bias, form, activation):
    def draw(t):
        y = t.conv(t.x(2, 16, 7, 9), t.w(24, 16, 3, 3), t.w(24) if bias else None, padding=1)
        return FORMS[form](y, t.x(2, 24, 7, 9), lambda x: t.activation(x, activation, **ACTIVATIONS[activation]))

    return Case(draw)


@pytest.mark.parametrize(("bias", "form", "activation"), EPILOGUES)
def test_every_fused_form_is_one_launch(bias, form, activation):
    case = fused(bias, form, activation)
    for precision, kernel in ("fp32", "conv"), ("fp16", "conv_wgmma"):
        copy, convolution = case.plan(precision).launches
        assert (copy.label, convolution.kernel.name) == ("copy", kernel)
    case.check("interpret")


@pytest.mark.parametrize(("bias", "form", "activation"), COVERING)
def test_fused_forms(kernel_device, bias, form, activation):
    fused(bias, form, activation).check(kernel_device, "fp32" if bias else "fp16")


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_activations_that_are_stored_narrow(kernel_device, precision):
    """These take the quicker, rougher functions."""

    def draw(t):
        y = t.mix(t.x(2, 16, 7, 9), 16, 16) * 3
        return [t.mix(t.activation(y, name), 16) for name in ("tanh", "swish", "mish")]

    Case(draw).check(kernel_device, precision)
