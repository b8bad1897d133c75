"""Each kind of layer against a plain computation, element by element, of what Darknet defines."""

import math

import numpy as np
import pytest

import weldnn
from tests.formats.darknet.files import cfg, noise, weights
from weldnn import dnn

KEEP = "[dropout]"
"""A first layer that later ones can refer to the input by."""


def run(device, layers, x, stored=None, outputs=None):
    with weldnn.load(cfg(layers, *x.shape[1:]), stored, device=device, outputs=outputs, shapes=x.shape) as net:
        results = net.run(x)
    return results if outputs else list(results.values())[-1]


def check(actual, expected):
    assert actual.shape == np.shape(expected)
    np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=2e-5)


def logistic(x):
    return 1 / (1 + np.exp(-x))


def normalized(x, scale, mean, variance, bias):
    scale, mean, variance, bias = (np.reshape(a, (-1, *[1] * (x.ndim - 2))) for a in (scale, mean, variance, bias))
    return (x - mean) / np.sqrt(variance + 1e-5) * scale + bias


def statistics(channels):
    """A scale, a mean and a variance so small that the epsilon shows."""
    return noise(channels, seed=1) * 0.01, noise(channels, seed=2), noise(channels, seed=3) ** 2 * 1e-4


def convolve(x, kernel, strides=(1, 1), padding=0, dilation=1, groups=1):
    x = np.pad(x.astype(float), [(0, 0), (0, 0), (padding, padding), (padding, padding)])
    span, inputs = (kernel.shape[2] - 1) * dilation + 1, kernel.shape[1]
    y = np.zeros((len(x), len(kernel), *((n - span) // s + 1 for n, s in zip(x.shape[2:], strides, strict=True))))
    for n, k, i, j in np.ndindex(y.shape):
        first, top, left = k // (len(kernel) // groups) * inputs, i * strides[0], j * strides[1]
        patch = x[n, first : first + inputs, top : top + span : dilation, left : left + span : dilation]
        y[n, k, i, j] = (patch * kernel[k]).sum()
    return y


@pytest.mark.parametrize(
    ("options", "settings"),
    [
        ("pad=1 stride=2 groups=2", {"padding": 1, "strides": (2, 2), "groups": 2}),
        ("padding=1 dilation=2 stride_x=2", {"padding": 2, "dilation": 2, "strides": (1, 2)}),
    ],
)
def test_convolution_is_logistic_by_default(device, options, settings):
    x, bias, kernel = noise(2, 4, 5, 7), noise(6), noise(6, 4 // settings.get("groups", 1), 3, 3)
    y = run(device, f"[convolutional] filters=6 size=3 {options}", x, weights(bias, kernel))
    check(y, logistic(convolve(x, kernel, **settings) + bias[:, None, None]))


def test_convolution_gives_each_of_its_stages(device):
    x, bias, kernel, stats = noise(1, 3, 4, 4), noise(5), noise(5, 3, 1, 1), statistics(5)
    layers = "[conv] filters=5 batch_normalize=1 activation=leaky"
    y = run(device, layers, x, weights(bias, *stats, kernel), ["conv_0", "bn_0", "leaky_1"])
    expected = normalized(convolve(x, kernel), *stats, bias)
    check(y["conv_0"], convolve(x, kernel))
    check(y["bn_0"], expected)
    check(y["leaky_1"], np.where(expected > 0, expected, expected * 0.1))


def test_flipped_kernels_are_stored_with_filters_last():
    x, kernel = noise(1, 3, 4, 4), noise(2, 3, 3, 3)
    stored = weights([0, 0], kernel.transpose(1, 2, 3, 0))
    check(run("cpu", "[conv] filters=2 size=3 flipped=1 activation=linear", x, stored), convolve(x, kernel))


def test_connected_keeps_its_statistics_after_its_kernel(device):
    x, bias, kernel, stats = noise(2, 3, 2, 4), noise(5), noise(5, 24), statistics(5)
    y = run(device, "[connected] output=5 batch_normalize=1 activation=linear", x, weights(bias, kernel, *stats))
    check(y, normalized(x.reshape(2, -1) @ kernel.T, *stats, bias))


@pytest.mark.parametrize(
    ("version", "seen"), [((0, 1, 0), "i"), ((0, 2, 5), "q"), ((1, 0, 0), "q"), ((1001, 0, 0), "i")]
)
def test_headers_and_a_convolution_after_a_dense_layer(version, seen):
    x, dense, kernel = noise(2, 3, 2, 2), noise(5, 12), noise(2, 5, 1, 1)
    stored = weights(np.zeros(5), dense.T if version[0] > 1000 else dense, [0, 0], kernel, version=version, seen=seen)
    y = run("cpu", "[connected] output=5 [conv] filters=2 activation=linear", x, stored)
    check(y, convolve(logistic(x.reshape(2, -1) @ dense.T)[..., None, None], kernel))


@pytest.mark.parametrize("original", [False, True])
def test_batchnorm_has_a_bias_only_in_the_fork(device, original):
    x, bias, stats = noise(2, 3, 2, 2), noise(3), statistics(3)
    y = run(device, "[batchnorm]", x, weights(*stats) if original else weights(bias, *stats))
    check(y, normalized(x, *stats, bias * (not original)))


@pytest.mark.parametrize(
    ("layer", "function", "size", "strides", "padding"),
    [
        ("[maxpool] stride=2", np.max, 2, (2, 2), 1),
        ("[maxpool] size=2 stride=1", np.max, 2, (1, 1), 1),
        ("[maxpool] size=3 stride_x=2 padding=0", np.max, 3, (1, 2), 0),
        ("[local_avgpool] size=4 stride=2", np.mean, 4, (2, 2), 3),
    ],
)
def test_pools(device, layer, function, size, strides, padding):
    x = noise(1, 2, 5, 6) - 3
    y = np.zeros((1, 2, (5 + padding - size) // strides[0] + 1, (6 + padding - size) // strides[1] + 1))
    for n, c, i, j in np.ndindex(y.shape):
        top, left = i * strides[0] - padding // 2, j * strides[1] - padding // 2
        y[n, c, i, j] = function(x[n, c, max(top, 0) : top + size, max(left, 0) : left + size])
    check(run(device, layer, x), y)


def test_route_takes_a_group_of_each_layer(device):
    x = noise(2, 4, 3, 3)
    y = run(device, f"{KEEP} [activation] activation=relu [route] layers=-1,0 groups=2 group_id=1", x)
    check(y, np.concatenate([x[:, 2:].clip(0), x[:, 2:]], 1))


def test_upsample_both_ways(device):
    x = noise(1, 2, 4, 6)
    check(run(device, "[upsample] stride=3 scale=0.5", x), np.kron(x, np.full((3, 3), 0.5)))
    check(run(device, "[upsample] stride=-2", x), x.reshape(1, 2, 2, 2, 3, 2).sum((3, 5)))


def add_shortcut(x, other, alpha=1.0, beta=1.0):
    read, write, y = max(other.shape[3] // x.shape[3], 1), max(x.shape[3] // other.shape[3], 1), x.copy()
    for n, c, i, j in np.ndindex(*np.minimum(x.shape, other.shape)):
        at = n, c, i * write, j * write
        y[at] = alpha * x[at] + beta * other[n, c, i * read, j * read]
    return y


@pytest.mark.parametrize(
    ("between", "change"),
    [
        ("[route] layers=0,0", lambda x: np.tile(x, (1, 2, 1, 1))),
        ("[route] layers=0 groups=2 group_id=1", lambda x: x[:, 2:]),
        ("[maxpool] size=1 stride=2 [route] layers=-1,-1", lambda x: np.tile(x[..., ::2, ::2], (1, 2, 1, 1))),
        ("[upsample]", lambda x: x.repeat(2, 2).repeat(2, 3)),
    ],
    ids=["more channels", "fewer channels", "from a larger map", "from a smaller map"],
)
def test_shortcut_between_unequal_shapes(device, between, change):
    x = noise(2, 4, 4, 6)
    y = run(device, f"{KEEP} {between} [shortcut] from=0 alpha=0.5 beta=3 activation=relu", x)
    check(y, add_shortcut(change(x), x, 0.5, 3).clip(0))


@pytest.mark.parametrize(
    ("kind", "normalization"),
    [("none", "none"), ("per_feature", "relu"), ("per_channel", "softmax"), ("per_channel", "none")],
)
def test_shortcut_from_several_layers_with_weights(device, kind, normalization):
    x, mix = noise(2, 4, 3, 3), noise(3, 4 if kind == "per_channel" else 1)
    mix[1] = -abs(mix[1])
    layers = f"{KEEP} [route] layers=0 groups=2 group_id=1 [route] layers=0 [activation] activation=tanh"
    layers += f" [shortcut] from=0,1 weights_type={kind} weights_normalization={normalization}"
    y = run(device, layers, x, None if kind == "none" else weights(mix))
    if normalization != "none":
        mix = np.exp(mix - mix.max(0)) if normalization == "softmax" else mix.clip(0.001)
        mix /= mix.sum(0) + 1e-4
    a, b, c = np.broadcast_to(1 if kind == "none" else mix, (3, 4))[..., None, None]
    check(y, add_shortcut(a * np.tanh(x) + b * x, c[:2] * x[:, 2:]))


def test_gates_and_the_global_pool(device):
    x = noise(2, 4, 3, 5)
    layers = f"{KEEP} [avgpool] [scale_channels] from=0 [sam] from=0 activation=logistic"
    layers += " [route] layers=-1 groups=4 [scale_channels] from=0 scale_wh=1"
    check(run(device, layers, x), logistic(x * x * x.mean((2, 3), keepdims=True))[:, :1] * x)


def block_order(channels, height, width, stride):
    """For each element of a (channels, height, width) tensor, its place among fewer and larger planes."""
    k, j, i = np.indices((channels, height, width))
    offset, plane = np.divmod(k, channels // stride**2)
    return (
        i * stride + offset % stride + width * stride * (j * stride + offset // stride + height * stride * plane)
    ).ravel()


def test_reorg(device):
    x = noise(2, 8, 4, 6)
    flat = x.reshape(2, -1)
    check(run(device, "[reorg] stride=2", x), flat[:, block_order(8, 4, 6, 2)].reshape(2, 32, 2, 3))
    check(run(device, "[reorg3d] stride=2", x), flat[:, block_order(32, 2, 3, 2)].reshape(2, 32, 2, 3))
    backwards = flat[:, block_order(8, 4, 6, 2).argsort()].reshape(2, 2, 8, 12)
    check(run(device, "[reorg] stride=2 reverse=1", x), backwards)


def test_softmax_spans_the_whole_picture(device):
    x = noise(2, 4, 2, 3)
    powers = np.exp(x / 2).reshape(2, 2, 12)
    y = run(device, "[softmax] groups=2 temperature=2 [cost] type=sse", x)
    check(y, (powers / powers.sum(2, keepdims=True)).reshape(x.shape))
    check(run(device, "[softmax] spatial=1", x), np.exp(x) / np.exp(x).sum(1, keepdims=True))


SCALARS = {
    "logistic": logistic,
    "loggy": lambda x: 2 * logistic(x) - 1,
    "relu": lambda x: max(x, 0),
    "relu6": lambda x: min(max(x, 0), 6),
    "elu": lambda x: x if x >= 0 else math.expm1(x),
    "selu": lambda x: 1.0507 * (x if x >= 0 else 1.6732 * math.expm1(x)),
    "gelu": lambda x: 0.5 * x * (1 + math.tanh(0.797885 * x + 0.035677 * x**3)),
    "relie": lambda x: x if x > 0 else 0.01 * x,
    "ramp": lambda x: x * (x > 0) + 0.1 * x,
    "leaky": lambda x: x if x > 0 else 0.1 * x,
    "revleaky": lambda x: x if x > 0 else 0.1 * x,
    "tanh": math.tanh,
    "plse": lambda x: 0.01 * (x + 4) if x < -4 else 0.01 * (x - 4) + 1 if x > 4 else x / 8 + 0.5,
    "stair": lambda x: math.floor(x / 2) + (x % 1 if math.floor(x) % 2 else 0),
    "hardtan": lambda x: min(max(x, -1), 1),
    "lhtan": lambda x: 0.001 * x if x < 0 else 0.001 * (x - 1) + 1 if x > 1 else x,
    "swish": lambda x: x * logistic(x),
    "mish": lambda x: x * math.tanh(math.log1p(math.exp(x))),
    "hard_mish": lambda x: x if x > 0 else x * x / 2 + x if x > -2 else 0,
}


def test_activations(device):
    x = np.linspace(-8, 8, 105, dtype=np.float32).reshape(1, 5, 7, 3).transpose(0, 3, 1, 2)
    expected = {name: np.vectorize(function, [float])(x) for name, function in SCALARS.items()}
    for name, parts in (
        ("normalize_channels", x.clip(0)),
        ("normalize_channels_softmax", np.exp(x)),
        ("normalize_channels_softmax_maxval", np.exp(x - x.max(1, keepdims=True))),
    ):
        expected[name] = parts / (parts.sum(1, keepdims=True) + 1e-4)
    layers = KEEP + "".join(f" [route] layers=0 [activation] activation={name}" for name in expected)
    names = [f"{name}_{2 * i + 3}" for i, name in enumerate(expected)]
    for (name, y), wanted in zip(run(device, layers, x, outputs=names).items(), expected.values(), strict=True):
        np.testing.assert_allclose(y, wanted, rtol=1e-4, atol=1e-5, err_msg=name)


def decode(head, anchors, size, threshold, scale=1.0, new=False, softmax=False, least=0.0):
    batch, _, height, width = head.shape
    cells = head.astype(float).reshape(batch, len(anchors), -1, height, width)
    rows = []
    for n, y, x, a in np.ndindex(batch, height, width, len(anchors)):
        raw = cells[n, a, :, y, x]
        p = raw if new else logistic(raw)
        centre = ((x, y) + p[:2] * scale - (scale - 1) / 2) / (width, height)
        extent = (4 * raw[2:4] ** 2 if new else np.exp(raw[2:4])) * anchors[a] / size
        scores = (np.exp(raw[5:]) / np.exp(raw[5:]).sum() if softmax else p[5:]) * p[4] * (p[4] >= least)
        rows.append([*centre, *extent, p[4], *np.where(scores > threshold, scores, 0)])
    return np.reshape(rows, (batch, height * width * len(anchors), -1))


YOLO = "[yolo] classes=3 num=3 anchors=1,2,3,4,5.5,6 mask=2,0"
REGION = "[region] classes=3 num=2 anchors=5.5,6,1,2"


@pytest.mark.parametrize(
    ("layer", "size", "settings"),
    [
        (YOLO, (6, 4), {"threshold": 0.2}),
        (f"{YOLO} scale_x_y=2 new_coords=1 thresh=0.1", (6, 4), {"threshold": 0.1, "scale": 2, "new": True}),
        (f"{REGION} softmax=1 thresh=.15", (3, 2), {"threshold": 0.15, "softmax": True}),
        (f"{YOLO} scale_x_y=0", (6, 4), {"threshold": 0.2, "scale": 0}),
        (f"{REGION} classfix=-1", (3, 2), {"threshold": 0.001, "least": 0.5}),
    ],
)
def test_boxes_at_a_size_other_than_the_declared(device, layer, size, settings):
    x = noise(2, 16, 4, 6)
    x = logistic(x) if settings.get("new") else x
    with weldnn.load(cfg(f"[maxpool] size=1 stride=2 {layer}", 16, 8, 8), device=device, shapes=x.shape) as net:
        (y,) = net.run(x).values()
    expected = decode(x[..., ::2, ::2], np.array([[5.5, 6], [1, 2]]), size, **settings)
    assert 0 < np.count_nonzero(expected[..., 5:]) < expected[..., 5:].size
    check(y, expected)


def test_suppression_inside_a_layer_is_a_tensor_of_its_own(device):
    names = ["detection_out", "detection_out/nms"]
    rows, suppressed = run(device, f"{REGION} softmax=1 thresh=0.1", noise(2, 16, 2, 3), outputs=names).values()
    expected = rows.copy()
    for picture in expected:
        boxes = np.c_[picture[:, :2] - picture[:, 2:4] / 2, picture[:, 2:4]]
        for scores in picture.T[5:]:
            scores[~np.isin(np.arange(len(scores)), dnn.NMSBoxes(boxes, scores, 0, 0.4))] = 0
    assert (expected != rows).any()
    check(suppressed, expected)


def test_a_huge_class_logit_leaves_its_box_finite(device):
    x = noise(1, 16, 2, 2)
    x[:, 5] = 200
    check(run(device, YOLO, x), decode(x, np.array([[5.5, 6], [1, 2]]), (2, 2), 0.2))


@pytest.mark.parametrize(
    ("layers", "factor"),
    [("[upsample] stride=1 scale=0", 0), ("[shortcut] from=0 alpha=0 beta=2", 2), ("[shortcut] from=0 beta=0", 1)],
)
def test_a_factor_of_zero_is_not_the_default(device, layers, factor):
    x = noise(1, 2, 3, 4)
    check(run(device, f"{KEEP} {layers}", x), x * factor)


def test_a_threshold_of_zero_keeps_every_score(device):
    x = noise(1, 16, 2, 3)
    check(run(device, f"{YOLO} thresh=0", x), decode(x, np.array([[5.5, 6], [1, 2]]), (3, 2), 0))
