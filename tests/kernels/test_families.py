"""The kernels other than convolution's, against the reference."""

import numpy as np
import pytest

from tests.harness import Case, across_precisions
from weldnn.graph.ops.pool import MaxPool, MaxUnpool
from weldnn.graph.ops.reduce import Softmax
from weldnn.graph.window import Window

SPECIAL = np.float32([[1, np.nan, np.nan], [-np.inf] * 3, [-np.inf, 1, 2], [0, np.inf, np.inf]])


def unpooled(t, x, kernel, **window):
    """Positions come from whole numbers, so rounding cannot move them."""
    guide = t.given(t.random.integers(-99, 99, (2, 13, 6, 9)).astype(np.float32))
    _, indices = t.max_pool(guide, kernel, return_indices=True, **window)
    return t.max_unpool(t.max_pool(x, kernel, **window), indices, kernel, output_size=(6, 9), **window)


BETWEEN = {
    "max pool": lambda t, x: t.max_pool(x, 3, stride=2, padding=1),
    "average pool": lambda t, x: t.average_pool(x, 3, stride=2, padding=1),
    "unpool": lambda t, x: unpooled(t, x, 2),
    "global mean": lambda t, x: t.global_pool(x),
    "gate": lambda t, x: x * t.activation(t.global_pool(x, "max"), "sigmoid"),
    "mvn": lambda t, x: t.activation(t.mvn(x), "relu"),
    "softmax over channels": lambda t, x: t.softmax(x, 1),
    "linear resize": lambda t, x: t.resize(x, sizes=(8, 7), mode="linear"),
    "reflect": lambda t, x: t.pad(x, [(0, 0), (0, 0), (2, 1), (0, 3)], "reflect"),
    "matmul": lambda t, x: t.matmul(x, t.transpose(x, (0, 1, 3, 2))),
    "shortcut": lambda t, x: t.shortcut(x, t.x(2, 5, 6, 9)),
    "moments": lambda t, x: t.mvn(t.resize(x, scales=(2, 2)), 1),
}


@across_precisions(BETWEEN)
def test_between_convolutions(kernel_device, precision, name):
    """Here a tensor has its channels last, padding after them, and the precision's type."""
    Case(lambda t: t.mix(BETWEEN[name](t, t.mix(t.x(2, 16, 6, 9), 16, 13)), 13)).check(kernel_device, precision)


def whole(t, dtype, *shape, low=-9):
    return t.given(t.random.integers(low, 10, shape).astype(dtype))


def unpool_flat(t):
    window = Window.of(2, 2)
    return t.apply(MaxUnpool(window, flat=True), *t.apply_many(MaxPool(window, "flat"), [t.x(2, 3, 4, 6)], 2))


def pool_and_unpool(t, shape, kernel, **window):
    values, indices = t.max_pool(t.x(*shape), kernel, return_indices=True, **window)
    return t.max_unpool(values, indices, kernel, output_size=shape[2:], **window), indices


def shuffle(t):
    x = t.reshape(t.mix(t.x(2, 16, 6, 9), 16, 12), (2, 3, 4, 6, 9))
    return t.reshape(t.transpose(x, (0, 2, 1, 3, 4)), (2, 12, 6, 9))


ALONE = {
    "max pool 1-D dilated": lambda t: t.max_pool(t.x(2, 3, 17), 3, stride=2, dilation=2, return_indices=True),
    "max pool ceil": lambda t: t.max_pool(t.x(2, 5, 8, 7), 3, stride=2, ceil_mode=True, return_indices=True),
    "max pool 3-D": lambda t: t.max_pool(t.x(1, 3, 4, 5, 6), (2, 3, 2), padding=[0, 1, (1, 0)], return_indices=True),
    "max pool large": lambda t: t.max_pool(t.x(1, 8, 7, 7), 9, stride=1, padding=4),
    "max pool of bytes": lambda t: t.max_pool(whole(t, np.int8, 1, 3, 5, 5), 2, padding=1),
    "average with padding": lambda t: t.average_pool(
        t.x(2, 5, 6, 7), 3, stride=2, padding=1, ceil_mode=True, count_padding=True
    ),
    "average 3-D": lambda t: t.average_pool(t.x(1, 3, 4, 5, 6), 2, stride=1, padding="same"),
    "unpool 1-D": lambda t: pool_and_unpool(t, (2, 3, 12), 3),
    "unpool 3-D": lambda t: pool_and_unpool(t, (1, 3, 4, 4, 6), 2),
    "unpool overlapping": lambda t: pool_and_unpool(t, (2, 3, 7, 9), 3, stride=2, padding=1),
    "unpool flat": unpool_flat,
    "unpool any indices": lambda t: t.max_unpool(t.x(2, 5, 3, 4), whole(t, np.int64, 2, 5, 3, 4, low=0), 2),
    "sum of rows": lambda t: t.reduce(t.x(5, 300), "sum", [1]),
    "mean of columns": lambda t: t.reduce(t.x(300, 5), "mean", [0], keepdims=False),
    "min over axes apart": lambda t: t.reduce(t.x(3, 4, 5, 6), "min", [0, 2]) * 2,
    "max of all": lambda t: t.reduce(t.x(3, 4, 5) - 9, "max"),
    "product": lambda t: t.reduce(t.x(7, 5), "prod", [1]),
    "sum of integers": lambda t: t.reduce(whole(t, np.int64, 3, 70) * (1 << 40), "sum", [1]),
    "any": lambda t: t.reduce(t.x(9, 3) > 1, "max", [1]),
    "argmax with ties": lambda t: t.reduce(whole(t, t.dtype, 3, 5000), "argmax", [1]),
    "argmin of integers": lambda t: t.reduce(whole(t, np.int32, 40, 7), "argmin", [0]),
    "softmax": lambda t: t.softmax(t.x(3, 1000) * 30),
    "log softmax": lambda t: t.apply(Softmax((1,), log=True), t.x(2, 21, 5)),
    "long softmax": lambda t: t.softmax(t.x(1500, 3), 0),
    "layer norm": lambda t: t.affine(t.mvn(t.x(2, 7, 96), 2, eps=1e-5), t.w(96), t.w(96), axis=2),
    "group norm": lambda t: t.group_norm(t.x(2, 12, 5, 7), 3),
    "long centring": lambda t: t.mvn(t.x(2, 3, 40, 41), 2, normalize_variance=False),
    "constant padding": lambda t: t.pad(t.x(2, 3, 4, 5), [(1, 0), (0, 2), (1, 1), (3, 0)], value=-1.5),
    "wrapped integers": lambda t: t.pad(whole(t, np.int32, 4, 5), [(2, 1), (0, 7)], "wrap"),
    "nearest resize": lambda t: t.resize(t.x(2, 3, 5, 7), sizes=(8, 4)),
    "cubic resize": lambda t: t.resize(t.x(1, 3, 5, 7), sizes=(8, 9), mode="cubic", align_corners=True),
    "trilinear resize": lambda t: t.resize(t.x(1, 2, 3, 4, 5), scales=(2, 1.5, 0.6), mode="linear"),
    "batched matmul": lambda t: t.matmul(t.x(2, 1, 19, 70), t.x(3, 70, 5)),
    "matmul with a constant on the left": lambda t: t.matmul(t.w(6, 9), t.x(2, 9, 5)),
    "integer matmul": lambda t: t.matmul(whole(t, np.int32, 2, 3, 4), whole(t, np.int32, 4, 5)),
    "dense": lambda t: t.activation(t.linear(t.x(2, 3, 37), t.w(10, 37), t.w(10)), "gelu"),
    "broadcast sum": lambda t: t.eltwise([t.x(2, 1, 5, 1), t.x(3, 1, 7), t.x()], "sum", [2, -1, 0.5]),
    "transposed operand": lambda t: t.transpose(t.x(37, 45), (1, 0)) + t.x(45, 37),
    "reversed slice": lambda t: t.slice(t.slice(t.x(3, 11, 6), 1, 9, 0, -2), 2, 1, None, 3),
    "channel shuffle": shuffle,
    "unaligned concat": lambda t: t.concat([t.x(2, 3, 5) * 2, t.x(2, 1, 5), t.w(2, 2, 5)]),
}
EDGES = {
    "softmax of infinities": lambda t: t.softmax(t.given(SPECIAL)),
    "extremes with NaN": lambda t: [t.reduce(t.given(SPECIAL), kind, [1]) for kind in ("argmax", "max")],
    "windows of padding alone": lambda t: t.max_pool(t.x(1, 2, 3), 2, padding=3, return_indices=True),
    "rank 0 and constant results": lambda t: [t.x() * 2, t.constant(np.arange(3.0))],
}
IN_HALF = ["max pool ceil", "unpool any indices", "sum of rows", "argmax with ties", "layer norm", "batched matmul"]


@pytest.mark.parametrize("name", ALONE | EDGES)
def test_on_inputs_as_they_come(kernel_device, name):
    Case((ALONE | EDGES)[name]).check(kernel_device)


@pytest.mark.parametrize(
    ("kernel_device", "name"),
    [("interpret", name) for name in ALONE] + [("cuda", name) for name in IN_HALF],
    indirect=["kernel_device"],
)
def test_on_float16_inputs(kernel_device, name):
    Case(ALONE[name], np.float16).check(kernel_device)
