"""Each type of layer in a network of its own, against OpenCV or against its formula."""

from dataclasses import dataclass

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import weldnn
from tests.formats.caffe.models import (
    assert_close,
    caffemodel,
    definition,
    layer,
    noise,
    opencv_net,
    random_blobs,
    run_opencv,
)

MAP, VOLUME = (2, 4, 7, 6), (1, 2, 4, 5, 5)


@dataclass
class Case:
    type: str
    options: str = ""
    shapes: tuple = (MAP,)
    formula: object = None
    """Takes the inputs and then the blobs. Without one, OpenCV is the reference."""

    def __post_init__(self):
        self.feeds = {f"x{i}": noise(*shape, seed=i) for i, shape in enumerate(self.shapes)}
        inputs = {name: x.shape for name, x in self.feeds.items()}
        self.text = definition(inputs, layer(self.type, self.options, " ".join(inputs)))

    def run(self, device):
        weights = caffemodel(random_blobs(self.text))
        return weldnn.load(self.text, weights, device=device).run(self.feeds)["y"]

    def __str__(self):
        return "-".join([self.type, *(word.strip(":") for word in self.options.split()[1:] if word not in "{}")])


def planes(blob):
    return blob.reshape(-1, 1, 1)


def with_torch(function):
    def formula(*arrays):
        torch = pytest.importorskip("torch")
        return function(torch.nn.functional, *map(torch.tensor, arrays)).numpy()

    return formula


def standardized(x, eps):
    return (x - x.mean((0, 2, 3), keepdims=True)) / np.sqrt(x.var((0, 2, 3), keepdims=True) + eps)


def across_channels_with_k(x):
    squares = sliding_window_view(np.pad(x * x, [(0, 0), (1, 1), (0, 0), (0, 0)]), 3, axis=1)
    return x / (2 + 0.5 * squares.mean(-1)) ** 0.6


def pyramid(x):
    quarters = x.reshape(2, 3, 2, 4, 2, 3).max((3, 5))
    return np.concatenate([x.max((2, 3)), quarters.reshape(2, -1)], 1)


def best_two(x):
    rows = x.reshape(len(x), -1)
    return np.stack([np.argsort(-rows)[:, :2], -np.sort(-rows)[:, :2]], 1)[..., None]


def conv(options):
    return f"convolution_param {{ num_output: 6 {options} }}"


def pool(options):
    return f"pooling_param {{ {options} }}"


AGAINST_OPENCV = [
    Case("Convolution", conv("kernel_size: 3 stride: 2 pad: 1")),
    Case("Convolution", conv("kernel_h: 3 kernel_w: 1 pad_h: 2 pad_w: 0 stride_h: 1 stride_w: 2 dilation: 2 group: 2")),
    Case("Convolution", conv("kernel_size: [2, 3, 3] pad: [0, 1, 1] bias_term: false"), (VOLUME,)),
    Case("Deconvolution", conv("kernel_size: 4 stride: 2 pad: 1")),
    Case("InnerProduct", "inner_product_param { num_output: 5 }"),
    Case("InnerProduct", "inner_product_param { num_output: 5 axis: 2 bias_term: false }"),
    Case("Pooling", pool("kernel_size: 3 stride: 2")),
    Case("Pooling", pool("kernel_size: 2 stride: 2 pad: 1")),
    Case("Pooling", pool("kernel_size: 3 stride: 2 ceil_mode: false")),
    Case("Pooling", pool("kernel_size: 1 stride: 2")),
    Case("Pooling", pool("pool: AVE kernel_size: 3 stride: 2 pad: 1")),
    Case("Pooling", pool("pool: AVE kernel_h: 2 kernel_w: 4 stride: 3")),
    Case("Pooling", pool("pool: AVE global_pooling: true")),
    Case("LRN", "lrn_param { local_size: 3 alpha: 0.5 beta: 0.6 }"),
    Case("LRN", "lrn_param { local_size: 3 alpha: 2 norm_region: WITHIN_CHANNEL }"),
    Case("Normalize", "norm_param { across_spatial: false channel_shared: false }"),
    Case("Normalize", "norm_param { eps: 3 }"),
    Case("BatchNorm", "batch_norm_param { eps: 0.1 }"),
    Case("Scale", "scale_param { bias_term: true }"),
    Case("Scale", "scale_param { axis: 0 }", (MAP, (2, 4))),
    Case("PReLU"),
    Case("PReLU", "prelu_param { channel_shared: true }"),
    Case("ReLU", "relu_param { negative_slope: 0.2 }"),
    Case("ELU", "elu_param { alpha: 0.5 }"),
    *map(Case, ["AbsVal", "BNLL", "Sigmoid", "TanH", "Mish", "Dropout", "Softmax"]),
    Case("Dropout", "dropout_param { dropout_ratio: 0.25 scale_train: false }"),
    Case("Power", "power_param { power: 2 scale: 3 shift: -1 }"),
    Case("Exp", "exp_param { base: 2 scale: 0.5 shift: 1 }"),
    Case("Eltwise", "eltwise_param { coeff: 2 coeff: -1 coeff: 0.5 }", (MAP,) * 3),
    Case("Eltwise", "eltwise_param { operation: PROD }", (MAP,) * 2),
    Case("Eltwise", "eltwise_param { operation: 2 }", (MAP,) * 2),
    Case("Concat", "concat_param { axis: 2 }", (MAP, (2, 4, 2, 6))),
    Case("Flatten", "flatten_param { axis: 1 end_axis: 2 }"),
    Case("Reshape", "reshape_param { shape { dim: 0 dim: -1 dim: 3 } }"),
    Case("Reshape", "reshape_param { shape { dim: 2 dim: 2 } axis: 1 num_axes: 1 }"),
    Case("Permute", "permute_param { order: [0, 2, 3, 1] }"),
    Case("Crop", "crop_param { axis: 2 offset: 1 offset: 2 }", (MAP, (2, 1, 4, 3))),
    Case("ShuffleChannel", "shuffle_channel_param { group: 2 }", ((2, 6, 3, 3),)),
    Case("Interp", "interp_param { height: 9 width: 4 }"),
    Case(
        "PriorBox",
        "prior_box_param { min_size: 4 max_size: 9 aspect_ratio: [2, 3] clip: true variance: [0.1, 0.1, 0.2, 0.2] }",
        (MAP, (2, 3, 28, 30)),
    ),
    Case(
        "PriorBox",
        "prior_box_param { min_size: [4, 6] aspect_ratio: 2 flip: false clip: false variance: 0.3 step: 5 offset: 0 }",
        (MAP, (2, 3, 28, 30)),
    ),
]

AGAINST_FORMULAS = [
    Case(
        "Deconvolution",
        conv("kernel_size: 3 stride: 2 group: 2"),
        formula=with_torch(lambda f, x, w, b: f.conv_transpose2d(x, w, b.ravel(), 2, groups=2)),
    ),
    Case(
        "DepthwiseConvolution",
        "convolution_param { num_output: 4 kernel_size: 3 bias_term: false }",
        formula=with_torch(lambda f, x, w: f.conv2d(x, w, groups=4)),
    ),
    Case(
        "NdConvolution",
        conv("kernel_shape { dim: [2, 3, 1] } stride_shape { dim: [1, 2, 1] } pad_shape { dim: [1, 0, 0] }"),
        (VOLUME,),
        with_torch(lambda f, x, w, b: f.conv3d(x, w, b.ravel(), (1, 2, 1), (1, 0, 0))),
    ),
    Case(
        "Convolution3D",
        "convolution3d_param { num_output: 3 kernel_size: 3 kernel_depth: 2 pad: 1 temporal_stride: 2 }",
        (VOLUME,),
        with_torch(lambda f, x, w, b: f.conv3d(x, w, b.ravel(), (2, 1, 1), (0, 1, 1))),
    ),
    Case(
        "NdPooling",
        pool("kernel_shape { dim: [1, 2, 2] } stride_shape { dim: [1, 2, 2] }"),
        (VOLUME,),
        with_torch(lambda f, x: f.max_pool3d(x, (1, 2, 2))),
    ),
    Case(
        "Pooling3D",
        "pooling3d_param { kernel_size: 2 stride: 2 kernel_depth: 3 temporal_stride: 2 }",
        (VOLUME,),
        with_torch(lambda f, x: f.max_pool3d(x, (3, 2, 2), 2, ceil_mode=True)),
    ),
    Case(
        "Pooling",
        pool("kernel_size: 2 stride: 2 round_mode: FLOOR"),
        formula=with_torch(lambda f, x: f.max_pool2d(x, 2)),
    ),
    Case("SPP", "spp_param { pyramid_height: 2 }", ((2, 3, 8, 6),), pyramid),
    Case(
        "Im2col",
        "convolution_param { kernel_size: 2 stride: 2 pad: 1 }",
        formula=with_torch(lambda f, x: f.unfold(x, 2, padding=1, stride=2).reshape(2, 16, 4, 4)),
    ),
    Case(
        "InnerProduct",
        "inner_product_param { num_output: 3 transpose: true }",
        formula=lambda x, w, b: x.reshape(2, -1) @ w + b,
    ),
    Case("LRN", "lrn_param { local_size: 3 alpha: 0.5 beta: 0.6 k: 2 }", formula=across_channels_with_k),
    Case("Upsample", "upsample_param { scale: 3 }", formula=lambda x: x.repeat(3, 2).repeat(3, 3)),
    Case(
        "Interp",
        "interp_param { shrink_factor: 2 zoom_factor: 3 pad_beg: -1 }",
        formula=with_torch(lambda f, x: f.interpolate(x[..., 1:, 1:], (7, 7), mode="bilinear", align_corners=True)),
    ),
    Case(
        "Interp",
        "",
        (MAP, (2, 1, 3, 11)),
        with_torch(lambda f, x, like: f.interpolate(x, (3, 11), mode="bilinear", align_corners=True)),
    ),
    Case("BatchNorm", "batch_norm_param { use_global_stats: false }", formula=lambda x, *_: standardized(x, 1e-5)),
    Case("BN", "bn_param { bn_mode: INFERENCE }", formula=lambda x, a, b: x * a + b),
    Case("BN", "bn_param { bn_mode: LEARN }", formula=lambda x, a, b: standardized(x, 1e-9) * a + b),
    Case("BN", "bn_param { frozen: true eps: 0.1 }", formula=lambda x, a, b, m, v: (x - m) / np.sqrt(v + 0.1) * a + b),
    Case(
        "MVN",
        "mvn_param { eps: 0.5 }",
        formula=lambda x: (x - x.mean((2, 3), keepdims=True)) / (x.std((2, 3), keepdims=True) + 0.5),
    ),
    Case(
        "MVN",
        "mvn_param { across_channels: true normalize_variance: false }",
        formula=lambda x: x - x.mean((1, 2, 3), keepdims=True),
    ),
    Case("Scale", "scale_param { axis: 2 num_axes: -1 bias_term: true }", formula=lambda x, a, b: x * a + b),
    Case("Scale", "scale_param { num_axes: 0 }", formula=lambda x, a: x * a),
    Case("Axpy", "", ((2, 4, 1, 1), MAP, MAP), lambda a, x, y: a * x + y),
    Case("Permute", "permute_param { order: 0 order: 3 }", formula=lambda x: x.transpose(0, 3, 1, 2)),
    Case("Bias", formula=lambda x, b: x + planes(b)),
    Case("Bias", "bias_param { axis: -1 }", (MAP, (6,)), lambda x, b: x + b),
    Case("Log", "log_param { base: 10 scale: 2 shift: 20 }", formula=lambda x: np.log10(2 * x + 20)),
    Case("Swish", "swish_param { beta: 2 }", formula=lambda x: x / (1 + np.exp(-2 * x))),
    Case("Clip", "clip_param { min: -0.5 max: 1 }", formula=lambda x: x.clip(-0.5, 1)),
    Case("Clip", "clip_param { min: 1 max: -0.5 }", formula=np.ones_like),
    Case("ReLU", "relu_param { negative_slope: 2 }", formula=lambda x: np.minimum(x, 2 * x)),
    Case("ELU", "elu_param { alpha: 0 }", formula=lambda x: x.clip(0)),
    Case("Swish", "swish_param { beta: 0 }", formula=lambda x: x / 2),
    Case("Power", "power_param { power: 0 }", formula=np.ones_like),
    Case("Power", "power_param { scale: 0 shift: -2 power: 3 }", formula=lambda x: np.full_like(x, -8)),
    Case("Eltwise", "eltwise_param { coeff: 0 coeff: -1 }", (MAP, MAP), lambda x, y: -y),
    Case("LRN", "lrn_param { alpha: 0 k: 4 beta: -0.5 }", formula=lambda x: 2 * x),
    Case("ReLU6", formula=lambda x: x.clip(0, 6)),
    Case("Threshold", "threshold_param { threshold: 0.5 }", formula=lambda x: (x > 0.5) * 1.0),
    Case("Tile", "tile_param { axis: 2 tiles: 3 }", formula=lambda x: np.tile(x, (1, 1, 3, 1))),
    Case("Reduction", "reduction_param { operation: ASUM axis: 2 coeff: 2 }", formula=lambda x: 2 * abs(x).sum((2, 3))),
    Case("Reduction", "reduction_param { operation: SUMSQ }", formula=lambda x: (x * x).sum()),
    Case("Reduction", "reduction_param { operation: MEAN axis: -1 }", formula=lambda x: x.mean(-1)),
    Case("ArgMax", "argmax_param { axis: 1 }", formula=lambda x: x.argmax(1, keepdims=True)),
    Case("ArgMax", "argmax_param { top_k: 2 out_max_val: true }", formula=best_two),
]


@pytest.mark.parametrize("case", AGAINST_OPENCV, ids=str)
def test_layer_agrees_with_opencv(case):
    net = opencv_net(case.text, caffemodel(random_blobs(case.text)))
    assert_close(case.run("cpu"), run_opencv(net, case.feeds, ["y"])[0])


@pytest.mark.parametrize("case", AGAINST_FORMULAS, ids=str)
def test_layer_follows_its_formula(case):
    assert_close(case.run("cpu"), case.formula(*case.feeds.values(), *random_blobs(case.text).get("y", [])))


@pytest.mark.parametrize("case", AGAINST_OPENCV + AGAINST_FORMULAS, ids=str)
def test_kernels_agree_with_cpu(case, kernel_device):
    assert_close(case.run(kernel_device), case.run("cpu"))


def test_slice_and_split_give_several_tops():
    text = definition(
        MAP,
        layer("Split", tops="a b"),
        layer("Slice", "slice_param { axis: 2 slice_point: [1, 5] }", "a", "a0 a1 a2"),
        layer("Slice", "", "b", "b0 b1"),
        layer("Silence", "", "a0", "", name="quiet"),
    )
    x = noise(*MAP)
    results = weldnn.load(text, device="cpu").run(x)
    expected = {"a1": x[:, :, 1:5], "a2": x[:, :, 5:], "b0": x[:, :2], "b1": x[:, 2:]}
    np.testing.assert_equal(results, expected)


@pytest.mark.parametrize(("count", "expected"), [(4.0, (10 - 2) / 3), (0.0, 10 / 5**0.5)])
def test_batch_norm_divides_its_statistics_by_the_third_blob(count, expected):
    text = definition((1, 1, 1, 1), layer("BatchNorm", "batch_norm_param { eps: 5 }"))
    net = weldnn.load(text, caffemodel({"y": [[8.0], [16.0], [count]]}), device="cpu")
    assert net.run(np.full((1, 1, 1, 1), 10.0))["y"].item() == pytest.approx(expected)


def test_argmax_takes_the_last_of_equal_values(device):
    text = definition((1, 4), layer("ArgMax", "argmax_param { axis: 1 top_k: 3 }"))
    assert weldnn.load(text, device=device).run([[2.0, 5.0, 5.0, 1.0]])["y"].tolist() == [[2, 1, 0]]


def test_rows_are_picked_by_a_second_input(device):
    text = definition(
        {"x": (3, 2), "at": (4,)},
        layer("BatchReindex", "", "x at", "picked"),
        layer("Embed", "embed_param { input_dim: 3 num_output: 2 }", "at", "embedded"),
    )
    x, table = noise(3, 2), noise(3, 2, seed=1)
    net = weldnn.load(text, caffemodel({"embedded": [table, [1.0, 2.0]]}), device=device)
    results = net.run({"x": x, "at": [2, 0, 0, 1]})
    assert_close(results["picked"], x[[2, 0, 0, 1]])
    assert_close(results["embedded"], table[[2, 0, 0, 1]] + [1, 2])


def test_a_parameter_layer_gives_its_blob():
    text = definition(
        (1, 3), layer("Parameter", "parameter_param { shape { dim: [1, 3] } }", "", "p"), layer("Eltwise", "", "x p")
    )
    net = weldnn.load(text, caffemodel({"p": [[[1.0, 2.0, 3.0]]]}), device="cpu")
    assert net.run([[10.0, 20.0, 30.0]])["y"].tolist() == [[11, 22, 33]]


@pytest.mark.parametrize(
    ("type", "options"),
    [
        ("Normalize", "norm_param { across_spatial: false }"),
        ("LRN", "lrn_param { local_size: 3 alpha: 0.0001 }"),
        ("LRN", "lrn_param { local_size: 3 alpha: 0.0001 norm_region: WITHIN_CHANNEL }"),
    ],
)
def test_squares_do_not_overflow_half_precision(type, options, kernel_device):
    text = definition(MAP, layer(type, options, tops="n"), layer("Convolution", conv("kernel_size: 1"), "n"))
    x = noise(*MAP) * 1000
    x[0, :, 0, 0] = 0
    result = weldnn.load(text, "random", device=kernel_device, precision="fp16").run(x)["y"]
    assert_close(result, weldnn.load(text, "random", device="cpu").run(x)["y"], 5e-3)


def segnet(height, width):
    def block(bottom, top):
        return [
            layer("Convolution", "convolution_param { num_output: 4 kernel_size: 3 pad: 1 }", bottom, top),
            layer("BN", "bn_param { bn_mode: INFERENCE }", top, top, name=f"{top}_bn"),
            layer("ReLU", "", top, top, name=f"{top}_relu"),
        ]

    halve = pool("pool: MAX kernel_size: 2 stride: 2")
    return definition(
        (2, 3, height, width),
        *block("x", "c1"),
        layer("Pooling", halve, "c1", "p1 mask1"),
        *block("p1", "c2"),
        layer("Pooling", halve, "c2", "p2 mask2"),
        layer("Upsample", "upsample_param { scale: 2 upsample_h: 5 upsample_w: 6 }", "p2 mask2", "u2"),
        *block("u2", "d2"),
        layer("Upsample", "upsample_param { scale: 2 pad_out_w: true }", "d2 mask1", "u1"),
        layer("Convolution", "convolution_param { num_output: 3 kernel_size: 3 pad: 1 }", "u1", "scores"),
    )


def test_segnet_agrees_with_pytorch(device):
    torch = pytest.importorskip("torch")
    f, text, x = torch.nn.functional, segnet(10, 11), noise(2, 3, 10, 11)
    blobs = {name: [torch.tensor(blob) for blob in found] for name, found in random_blobs(text).items()}

    def convolve(x, name):
        return f.conv2d(x, blobs[name][0], blobs[name][1].ravel(), padding=1)

    def block(x, name):
        return f.relu(convolve(x, name) * blobs[f"{name}_bn"][0] + blobs[f"{name}_bn"][1])

    p1, mask1 = f.max_pool2d(block(torch.tensor(x), "c1"), 2, ceil_mode=True, return_indices=True)
    p2, mask2 = f.max_pool2d(block(p1, "c2"), 2, ceil_mode=True, return_indices=True)
    d2 = block(f.max_unpool2d(p2, mask2, 2, output_size=(5, 6)), "d2")
    expected = convolve(f.max_unpool2d(d2, mask1, 2, output_size=(10, 11)), "scores")
    results = weldnn.load(text, caffemodel(random_blobs(text)), device=device).run(x)
    assert list(results) == ["scores"]
    assert_close(results["scores"], expected.numpy())
