"""The NumPy meanings, which every kernel is held to, against PyTorch's."""

import numpy as np
import pytest

from tests.harness import Case
from weldnn import ops


@pytest.fixture(scope="module")
def torch():
    return pytest.importorskip("torch")


def same(ours, theirs):
    np.testing.assert_allclose(ours, theirs.numpy(), rtol=0, atol=1e-5 * float(theirs.abs().max()))


def geometry(seed):
    """The rank, an input, and a window's sizes, strides, dilations and padding."""
    random, rank = np.random.default_rng(seed), 1 + seed % 3
    size, stride, dilation = (random.integers(1, most, rank).tolist() for most in (5, 4, 3))
    x = random.standard_normal((2, 6, *random.integers(7, 11, rank)), np.float32)
    return random, rank, x, size, stride, dilation, [int(random.integers(k // 2 + 1)) for k in size]


@pytest.mark.parametrize("seed", range(18))
def test_convolution_and_its_transpose(torch, seed):
    random, rank, x, size, stride, dilation, padding = geometry(seed)
    groups = (1, 2, 6)[seed // 3 % 3]
    how = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
    w, back, bias = (
        random.standard_normal(s, np.float32) for s in [(12, 6 // groups, *size), (6, 12 // groups, *size), 12]
    )
    conv, transpose = (getattr(torch.nn.functional, f"{name}{rank}d") for name in ("conv", "conv_transpose"))
    same(ops.conv(x, w, bias, device="cpu", **how), conv(*map(torch.tensor, (x, w, bias)), **how))
    ours = Case(lambda t: t.conv_transpose(t.given(x), back, bias, **how)).run("cpu")["y0"]
    same(ours, transpose(*map(torch.tensor, (x, back, bias)), **how))


@pytest.mark.parametrize("seed", range(18))
def test_pooling_and_unpooling(torch, seed):
    _, rank, x, size, stride, dilation, padding = geometry(seed)
    x, how = np.rint(x * 2), {"stride": stride, "padding": padding, "ceil_mode": seed % 2 == 1}
    pool, average, unpool = (
        getattr(torch.nn.functional, f"{n}{rank}d") for n in ("max_pool", "avg_pool", "max_unpool")
    )
    for count in False, True:
        ours = Case(lambda t, count=count: t.average_pool(t.given(x), size, count_padding=count, **how)).run("cpu")
        same(ours["y0"], average(torch.tensor(x), size, count_include_pad=count, **how))
    for step in dilation, 1:
        ours = ops.max_pool(x, size, dilation=step, return_indices=True, device="cpu", **how)
        theirs = pool(torch.tensor(x), size, dilation=step, return_indices=True, **how)
        np.testing.assert_array_equal(ours[0], theirs[0])
        np.testing.assert_array_equal(ours[1], theirs[1])
    if not how.pop("ceil_mode"):
        same(
            ops.max_unpool(*ours, size, output_size=x.shape, device="cpu", **how),
            unpool(*theirs, size, output_size=x.shape, **how),
        )


MEANINGS = {
    "group norm": (lambda t, x: t.group_norm(x, 2), lambda f, x: f.group_norm(x, 2)),
    "instance norm": (lambda t, x: t.mvn(x, eps=1e-5), lambda f, x: f.instance_norm(x)),
    "layer norm": (lambda t, x: t.mvn(x, 1, eps=1e-5), lambda f, x: f.layer_norm(x, x.shape[1:])),
    "softmax": (lambda t, x: t.softmax(x, 1), lambda f, x: f.softmax(x, 1)),
    "nearest": (lambda t, x: t.resize(x, sizes=(8, 4)), lambda f, x: f.interpolate(x, (8, 4))),
    "linear": (
        lambda t, x: t.resize(x, scales=(1.5, 0.6), mode="linear"),
        lambda f, x: f.interpolate(x, scale_factor=(1.5, 0.6), mode="bilinear"),
    ),
    "cubic": (
        lambda t, x: t.resize(x, sizes=(8, 9), mode="cubic", align_corners=True),
        lambda f, x: f.interpolate(x, (8, 9), mode="bicubic", align_corners=True),
    ),
    "gelu": (lambda t, x: t.activation(x, "gelu"), lambda f, x: f.gelu(x)),
    "tanh gelu": (lambda t, x: t.activation(x, "gelu", approximate=True), lambda f, x: f.gelu(x, approximate="tanh")),
    "elu": (lambda t, x: t.activation(x, "elu", alpha=0.5), lambda f, x: f.elu(x, 0.5)),
    "hard swish": (lambda t, x: t.activation(x, "hard_swish"), lambda f, x: f.hardswish(x)),
    "mish": (lambda t, x: t.activation(x, "mish"), lambda f, x: f.mish(x)),
}


@pytest.mark.parametrize("name", MEANINGS)
def test_other_operators(torch, name):
    ours, theirs = MEANINGS[name]
    x = np.random.default_rng(0).standard_normal((2, 4, 5, 7), np.float32) * 3
    same(Case(lambda t: ours(t, t.given(x))).run("cpu")["y0"], theirs(torch.nn.functional, torch.tensor(x)))
