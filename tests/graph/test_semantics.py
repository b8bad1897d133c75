"""What the core operators mean, on every device, with results worked out by hand or by NumPy."""

import itertools

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from tests.harness import Case
from weldnn import Builder, InputError, ModelError, load, ops

RANDOM = np.random.default_rng


def test_same_padding_puts_the_odd_cell_at_the_end(device):
    ramp, ones = np.arange(16).reshape(1, 1, 4, 4), np.ones((1, 1, 3, 3))
    assert_array_equal(ops.conv(ramp, ones, stride=2, padding="same", device=device)[0, 0], [[45, 39], [66, 50]])
    assert_array_equal(ops.conv(ramp, ones, stride=2, padding="same_lower", device=device)[0, 0], [[10, 24], [51, 90]])


def test_depthwise_reads_nothing_outside_a_small_plane(device):
    x = np.ones((3, 8, 3, 3))
    x[0] = x[2] = np.nan
    y = ops.conv(x, np.ones((8, 1, 3, 3)), stride=2, padding=1, groups=8, device=device)
    assert_array_equal(y[1], np.full((8, 2, 2), 4))


def test_a_residual_goes_before_or_after_the_activation(device):
    x, other = np.float32([[[-2, 1, 3]]]), np.float32([[[1, -4, 1]]])
    how = {"activation": ("relu", {"slope": 0.5}), "residual": other, "device": device}
    assert_array_equal(ops.conv(x, [[[2]]], [1], **how), [[[-1, -0.5, 8]]])
    assert_array_equal(ops.conv(x, [[[2]]], [1], residual_after_activation=True, **how), [[[-0.5, -1, 8]]])


def test_activations(device):
    x = np.float32([-30, -3, -1, -0.25, 0, 0.5, 2, 7, 30])
    v = x.astype(np.float64)
    with np.errstate(invalid="ignore"):
        expected = [
            ("relu", {}, np.maximum(v, 0)),
            ("relu", {"slope": 0.1}, np.where(v < 0, 0.1 * v, v)),
            ("relu", {"slope": 2}, np.where(v < 0, 2 * v, v)),
            ("relu", {"slope": -1}, np.abs(v)),
            ("clip", {"floor": -1, "ceiling": 6}, v.clip(-1, 6)),
            ("power", {"exponent": 3, "scale": 2, "shift": 1}, (1 + 2 * v) ** 3),
            ("power", {"exponent": 5}, v**5),
            ("power", {"exponent": 0.5}, v**0.5),
            ("tanh", {}, np.tanh(v)),
            ("sigmoid", {}, 1 / (1 + np.exp(-v))),
            ("swish", {}, v / (1 + np.exp(-v))),
            ("mish", {}, v * np.tanh(np.log1p(np.exp(v)))),
        ]

    def draw(t):
        value = t.given(x) * 1
        return [t.activation(value, name, **parameters) for name, parameters, _ in expected]

    for result, (name, parameters, values) in zip(Case(draw).run(device).values(), expected, strict=True):
        assert_allclose(result, values, rtol=1e-5, err_msg=f"{name} {parameters}")


def test_a_sum_with_coefficients(device):
    assert_array_equal(ops.eltwise([np.ones((2, 3))] * 3, coeffs=[2, 1, 1], device=device), np.full((2, 3), 4))


@pytest.mark.parametrize(
    ("op", "result"), [("sum", 18), ("product", 96), ("max", 12), ("min", 2), ("sub", 6), ("div", 1.5)]
)
def test_eltwise_goes_from_left_to_right(device, op, result):
    assert ops.eltwise([[12], [2], [4]], op, device=device) == [result]


def test_a_convolution_into_other_eltwise_operations(device):
    x, other = RANDOM(0).integers(-5, 6, (2, 1, 8, 3, 3)).astype(np.float32)
    w = RANDOM(1).integers(-2, 3, (8, 8)).astype(np.float32)
    y = np.einsum("kc,nchw->nkhw", w, x)

    def draw(t):
        a, b = t.conv(t.given(x), w[..., None, None]), t.given(other)
        eltwise = t.eltwise([a, b], "product"), t.eltwise([a, b], "max"), t.eltwise([a, b], "sum", [2, -3])
        return *eltwise, t.shortcut(a, t.slice(b, 1, 0, 3)), t.shortcut(t.slice(b, 1, 0, 3), a)

    fewer = np.concatenate([(y + other)[:, :3], y[:, 3:]], 1)
    expected = y * other, np.maximum(y, other), 2 * y - 3 * other, fewer, fewer[:, :3]
    for result, values in zip(Case(draw).run(device).values(), expected, strict=True):
        assert_array_equal(result, values)


SHAPES = [shape for rank in range(1, 6) for shape in itertools.product([1, 3], repeat=rank)]


def test_broadcasting(device):
    """The CPU takes every pair of shapes. Kernels take a sample, since nearly every pair has its own."""
    pairs = list(itertools.product(SHAPES, repeat=2))[:: {"cpu": 1, "interpret": 13, "cuda": 331}[device]]
    case = Case(lambda t: [t.x(*a) - t.x(*b) for a, b in pairs])
    arrays = list(case.feeds.values())
    for result, a, b in zip(case.run(device).values(), arrays[::2], arrays[1::2], strict=True):
        assert_array_equal(result, a - b, strict=True)


def test_shortcut(device):
    assert_array_equal(ops.shortcut([[10, 20, 30]], [[1, 2]], device=device), [[11, 22, 30]])
    assert_array_equal(ops.shortcut([[10, 20]], [[1, 2, 3]], device=device), [[11, 22]])


def test_padding_never_wins_and_the_first_maximum_does(device):
    inf, nan = np.inf, np.nan
    x = np.float32([[[-5, -7, -7, -inf, -inf, nan, nan, 1, nan, -inf]]])
    values, indices = ops.max_pool(x, 2, padding=1, return_indices=True, device=device)
    assert_array_equal(values, [[[-5, -7, -inf, nan, nan, -inf]]])
    assert_array_equal(indices, np.int64([[[0, 1, 3, 5, 8, 9]]]), strict=True)
    assert_array_equal(ops.max_pool(x, 2, padding=1, device=device), values)


def test_half_precision_keeps_positions_on_a_large_plane(device):
    x = RANDOM(0).uniform(1, 2, (1, 2, 256, 256)).astype(np.float16)
    windows = x.reshape(1, 2, 128, 2, 128, 2).swapaxes(3, 4).reshape(1, 2, 128, 128, 4)
    (rows, columns), tap = np.indices((128, 128)), windows.argmax(-1)
    positions = (2 * rows + tap // 2) * 256 + 2 * columns + tap % 2
    values, indices = ops.max_pool(x, 2, return_indices=True, device=device, precision="fp16")
    assert_array_equal(indices, positions)
    expected = np.zeros_like(x)
    np.put_along_axis(expected.reshape(2, -1), positions.reshape(2, -1), windows.max(-1).reshape(2, -1), 1)
    assert_array_equal(ops.max_unpool(values, indices, 2, device=device, precision="fp16"), expected, strict=True)


def test_among_equal_unpooling_indices_the_last_wins(device):
    y = ops.max_unpool([[[9, 1, 2], [3, 4, -5]]], [[[5, 5, 0], [2, 2, 2]]], 2, device=device)
    assert_array_equal(y, [[[2, 0, 0, 0, 0, 1], [0, 0, -5, 0, 0, 0]]])


@pytest.mark.parametrize("index", [-1, 6, 2**32 + 3, -(2**32) + 3, 2**63 - 1])
def test_an_unpooling_index_outside_the_plane(device, index):
    with pytest.raises(InputError, match="negative or past the end"):
        ops.max_unpool([[[9, 1, 2], [3, 4, 5]]], [[[0, index, 4], [0, 2, 4]]], 2, device=device)


@pytest.mark.parametrize("size", [6, 64], ids=["in registers", "in two passes"])
def test_mvn_far_from_zero(device, size):
    signs = np.resize(np.float32([1, -1]), (1, 2, size, size))
    assert_allclose(ops.mvn(10000 + signs, device=device), signs, rtol=1e-6)
    assert_array_equal(
        ops.mvn(np.float16(1000 * signs), device=device, precision="fp16"), np.float16(signs), strict=True
    )
    for eps in 1e-9, 0:
        assert_array_equal(ops.mvn(np.full_like(signs, 0.1), eps=eps, device=device), 0)


def test_mvn_of_two_inputs_the_first_with_groups_of_one(device):
    first, second = ops.mvn([np.float32([[[3], [4]]]), np.float32([[[1, 3], [10, 30]]])], device=device)
    assert_array_equal(first, [[[0], [0]]])
    assert_allclose(second, [[[-1, 1], [-1, 1]]], rtol=1e-6)


@pytest.mark.parametrize(("axis", "variance"), [(0, True), (1, False), (-1, True), (3, True)])
def test_mvn_at_any_split_axis(device, axis, variance):
    x = RANDOM(0).normal(3, 2, (2, 3, 5))
    axes = tuple(range(3)[axis:])
    expected = (x - x.mean(axes, keepdims=True)) / (np.sqrt(x.var(axes, keepdims=True) + 0.5) if variance else 1)
    assert_allclose(ops.mvn(x, axis, variance, 0.5, device=device), expected, atol=2e-6)


X, W = np.ones((1, 4, 5, 5)), np.ones((6, 4, 3, 3))
BAD = {
    "channels": (lambda **k: ops.conv(X, W[:, :3], **k), "4 channels and the weights expect 3"),
    "rank": (lambda **k: ops.conv(X, W[0], **k), "rank 4 and the weights have rank 3"),
    "no spatial axis": (lambda **k: ops.conv(X[0, 0], W[0, 0], **k), "1 to 3 spatial axes"),
    "groups": (lambda **k: ops.conv(X, W, groups=4, **k), "4 groups"),
    "fractional groups": (lambda **k: ops.conv(X, W[:, :2], groups=1.5, **k), "groups"),
    "stride": (lambda **k: ops.conv(X, W, stride=0, **k), "stride must be positive"),
    "strides": (lambda **k: ops.conv(X, W, stride=(1, 1, 1), **k), "stride has 3 entries"),
    "fractional stride": (lambda **k: ops.conv(X, W, stride=1.5, **k), "whole numbers"),
    "padding": (lambda **k: ops.conv(X, W, padding="full", **k), "'full' is none of"),
    "negative padding": (lambda **k: ops.conv(X, W, padding=-1, **k), "must not be negative"),
    "window": (lambda **k: ops.conv(X, W, dilation=3, **k), "larger than the padded input"),
    "bias": (lambda **k: ops.conv(X, W, np.ones(5), **k), r"shape \(5,\) does not match"),
    "residual": (lambda **k: ops.conv(X, W, residual=X, **k), "do not broadcast"),
    "activation": (lambda **k: ops.conv(X, W, activation="selu", **k), "'selu' is none of"),
    "activation's form": (lambda **k: ops.conv(X, W, activation=("relu", 0.1), **k), "activation"),
    "parameter": (lambda **k: ops.conv(X, W, activation=("relu", {"alpha": 1}), **k), "slope"),
    "parameter's value": (lambda **k: ops.conv(X, W, activation=("relu", {"slope": "a"}), **k), "slope"),
    "text": (lambda **k: ops.conv("picture.png", W, **k), "x must hold real numbers"),
    "complex": (lambda **k: ops.mvn(X * 1j, **k), "real numbers"),
    "ragged": (lambda **k: ops.shortcut([[1], [1, 2]], X, **k), "x is not an array"),
    "one input": (lambda **k: ops.eltwise([X], **k), "two or more"),
    "no inputs": (lambda **k: ops.eltwise(3, **k), "inputs"),
    "op": (lambda **k: ops.eltwise([X, X], "mean", **k), "'mean' is none of"),
    "coeffs of a product": (lambda **k: ops.eltwise([X, X], "product", [1, 2], **k), "only a sum"),
    "coeffs": (lambda **k: ops.eltwise([X, X], coeffs=[1], **k), "1 coeffs for 2"),
    "coeffs' form": (lambda **k: ops.eltwise([X, X], coeffs=2, **k), "coeffs"),
    "shortcut": (lambda **k: ops.shortcut(X, X[..., :4], **k), "only in their channels"),
    "kernel": (lambda **k: ops.max_pool(X, 0, **k), "kernel must be positive"),
    "indices' type": (lambda **k: ops.max_unpool(X, X, 2, **k), "must be integers"),
    "indices' shape": (lambda **k: ops.max_unpool(X, np.zeros((1, 4), int), 2, **k), "the indices"),
    "output size": (lambda **k: ops.max_unpool(X, X.astype(int), 2, output_size=[9], **k), "cannot unpool"),
    "output size's form": (lambda **k: ops.max_unpool(X, X.astype(int), 2, output_size=9.5, **k), "output_size"),
    "split axis": (lambda **k: ops.mvn(X, 5, **k), "split_axis 5"),
    "fractional split axis": (lambda **k: ops.mvn(X, 1.5, **k), "split_axis"),
    "eps": (lambda **k: ops.mvn(X, eps=-1, **k), "eps must not be negative"),
    "eps's form": (lambda **k: ops.mvn(X, eps=None, **k), "eps"),
    "eight bits": (lambda **k: ops.mvn(X, precision="int8", **k), "'int8' needs calibration"),
    "precision": (lambda **k: ops.mvn(X, precision="int4", **k), "'int4' is none of"),
    "device": (lambda **k: ops.mvn(X, device="gpu"), "'gpu' is none of"),
}


@pytest.mark.parametrize("name", BAD)
def test_a_bad_argument_is_named(name):
    call, message = BAD[name]
    with pytest.raises(InputError, match=message):
        call(device="cpu")


@pytest.mark.parametrize(
    ("draw", "message"),
    [
        (lambda t, x: t.reshape(x, (2.5, -1)), "reshape: each of sizes must be a whole number"),
        (lambda t, x: t.reduce(x, "sum", 1), "reduce: axes must be a sequence"),
        (lambda t, x: t.softmax(x, "last"), "axis must be a number"),
        (lambda t, x: t.concat(x), "concat: parts must be a sequence"),
        (lambda t, x: t.pad(x, [1, 1, 1]), "pad: an axis's pads must be a sequence"),
        (lambda t, x: t.resize(x, scales=2), "resize: scales must be a sequence"),
        (lambda t, x: t.cast(x, np.uint8) + 300, "300 is not a value of type uint8"),
        (lambda t, x: t.pad(t.cast(x, np.uint8), [(1, 1)] * 3, value=-1), "-1 is not a value of type uint8"),
        (lambda t, x: t.slice(x, 1, 0, 1.5), "slice: a bound must be a whole number"),
    ],
)
def test_the_builder_names_an_argument_of_the_wrong_form(draw, message):
    b = Builder()
    with pytest.raises(ModelError, match=message):
        load(b.build(draw(b, b.input("x", (1, 4, 5)))), device="cpu")
