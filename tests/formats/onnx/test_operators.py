"""Operators against onnxruntime, in forms that ONNX's cases leave out: constant inputs, old opsets, all modes."""

import itertools

import numpy as np
import pytest

import weldnn
from tests.formats.onnx.models import agrees, assert_close, normal, one_node, parse, run

PICTURE = normal(2, 4, 7, 10)
I64 = np.iinfo(np.int64)


def f32(*values):
    return np.array(values, np.float32)


CASES = {
    "clip 6": one_node("Clip", PICTURE, opset=7, min=-0.5),
    "pad 2": one_node("Pad", PICTURE, opset=7, pads=[0, 0, 1, -2, 0, 1, 0, 3], value=1.5),
    "slice 1": one_node("Slice", PICTURE, opset=9, starts=[1, -3], ends=[I64.max, -1], axes=[1, 3]),
    "slice backwards": one_node("Slice", PICTURE, [-1, 99, -99], [I64.min, 2, I64.min], [1, 2, 3], [-1, -2, -1]),
    "slice by a huge step": one_node("Slice", PICTURE, [1], [I64.max], [2], [1 << 40]),
    "split 2": one_node("Split", PICTURE, opset=11, outputs=2, axis=-1, split=[3, 7]),
    "squeeze 1": one_node("Squeeze", normal(1, 3, 1), opset=11, axes=[-1]),
    "unsqueeze 1": one_node("Unsqueeze", PICTURE, opset=11, axes=[-1, 0]),
    "softmax 1": one_node("Softmax", PICTURE, opset=11, axis=2),
    "log softmax 1": one_node("LogSoftmax", PICTURE, opset=11),
    "hardmax 1": one_node("Hardmax", PICTURE, opset=11, axis=2),
    "top k 1": one_node("TopK", PICTURE, opset=9, outputs=2, k=3, axis=2),
    "reduce 1": one_node("ReduceL2", PICTURE, opset=11, axes=[-1, 1], keepdims=0),
    "integer mean": one_node("ReduceMean", (PICTURE * 9).astype(np.int32), axes=[2]),
    "batch norm 7": one_node("BatchNormalization", PICTURE, *np.abs(normal(4, 4, 7, 10)), opset=7, spatial=0),
    "upsample 7": one_node("Upsample", PICTURE, opset=7, scales=[1.0, 1.0, 2.0, 1.5]),
    "upsample 9": one_node("Upsample", PICTURE, f32(1, 1, 2, 2.5), opset=9, mode="linear"),
    "resize 10": one_node("Resize", PICTURE, f32(1, 1, 0.6, 0.7), opset=10),
    "resize 11": one_node("Resize", PICTURE, f32(), f32(), [2, 4, 9, 4], opset=11, mode="linear"),
    "roi align 10": one_node("RoiAlign", PICTURE, f32([1, 1, 6, 5]), [1], opset=10, fed=2, output_height=2),
    "gather a scalar": one_node("Gather", PICTURE, -2, axis=2),
    "gather a range": one_node("Gather", PICTURE, [[6, 4], [2, 0]], axis=3),
    "gather anything": one_node("Gather", PICTURE, [[3, 3], [-1, 0]], axis=1),
    "gather fewer elements": one_node("GatherElements", normal(4, 5), [[3, -1], [0, 2]], fed=2),
    "gather tuples in batches": one_node("GatherND", PICTURE, [[[1, -2]], [[3, 6]]], fed=2, batch_dims=1),
    "scatter fewer elements": one_node("ScatterElements", normal(4, 5), [[3, -1], [3, 2]], normal(2, 2), fed=3),
    "scatter tuples": one_node("ScatterND", PICTURE, [[1, -2], [1, 2]], normal(2, 7, 10), fed=3, reduction="add"),
    "non zero": one_node("NonZero", PICTURE > 1),
    "non zero of zeros": one_node("NonZero", np.zeros((2, 3), np.float32)),
    "tile": one_node("Tile", normal(2, 1, 3), [2, 3, 1]),
    "integer power": one_node("Pow", np.int64([3, -2, 0, 1, -1, 7]), np.int64([30, 5, 64, 99, -3, -1]), fed=2),
    "pool indices by column": one_node(
        "MaxPool", normal(2, 2, 4, 5, 3), outputs=2, kernel_shape=[2] * 3, storage_order=1
    ),
    "lrn": one_node("LRN", PICTURE, size=3, alpha=0.3),
    "deformable": one_node(
        "DeformConv",
        *(PICTURE, normal(6, 2, 2, 3), normal(2, 24, 4, 8) * 2, normal(6), normal(2, 12, 4, 8)),
        opset=22,
        fed=5,
        group=2,
        offset_group=2,
        strides=[2, 1],
        pads=[1, 0, 1, 0],
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_case(name):
    agrees(*CASES[name])


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
@pytest.mark.parametrize(
    "coordinates", ["half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric"]
)
def test_resize(mode, coordinates):
    roundings = ["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"][: 4 if mode == "nearest" else 1]
    targets = [[f32(1, 1, 2, 0.7)], [f32(1, 1, 0.5, 1.5)], [None, [2, 4, 1, 16]], [None, [2, 4, 7, 5]]]
    for rounding, target in itertools.product(roundings, targets):
        options = {"mode": mode, "coordinate_transformation_mode": coordinates, "nearest_mode": rounding}
        agrees(*one_node("Resize", PICTURE, None, *target, opset=19, **options))


@pytest.mark.parametrize("op_type", ["MaxPool", "AveragePool", "LpPool"])
@pytest.mark.parametrize(
    "padding", [{"pads": [1, 0, 2, 1]}, *({"auto_pad": p} for p in ("VALID", "SAME_UPPER", "SAME_LOWER"))]
)
def test_pools(op_type, padding):
    extras = [{"count_include_pad": 1}] if op_type == "AveragePool" else []
    for ceil, extra in itertools.product([0, 1], [{}, *extras]):
        window = {"kernel_shape": [4, 3], "strides": [2, 2], "ceil_mode": ceil}
        agrees(*one_node(op_type, PICTURE, opset=19, **window, **padding, **extra))


@pytest.mark.parametrize(
    "options",
    [
        {"pads": [1, 0, 0, 2], "output_padding": [1, 0]},
        {"auto_pad": "SAME_UPPER"},
        {"auto_pad": "SAME_LOWER", "dilations": [2, 1]},
        {"output_shape": [14, 19]},
        {"output_shape": [16, 23]},
    ],
)
def test_conv_transpose(options):
    agrees(*one_node("ConvTranspose", PICTURE, normal(4, 3, 3, 4), normal(6), group=2, strides=[2, 2], **options))


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
def test_grid_sample(mode, padding):
    for align, x in itertools.product(
        [0, 1], [PICTURE, normal(2, 1, 1, 5)] + [normal(2, 2, 3, 4, 5)] * (mode != "cubic")
    ):
        grid = normal(2, *[5] * (x.ndim - 2), x.ndim - 2) * 1.5
        agrees(*one_node("GridSample", x, grid, opset=20, fed=2, mode=mode, padding_mode=padding, align_corners=align))


@pytest.mark.parametrize("mode", ["avg", "max"])
@pytest.mark.parametrize("ratio", [0, 2])
def test_roi_align(mode, ratio):
    rois = f32([0, 0, 19, 13], [3.3, 2.1, 4.2, 9.7], [-6, -5, 30, 20], [5, 5, 5, 5], [40, 40, 50, 50])
    for coordinates in "half_pixel", "output_half_pixel":
        options = {"mode": mode, "sampling_ratio": ratio, "coordinate_transformation_mode": coordinates}
        sizes = {"output_height": 2, "output_width": 3, "spatial_scale": 0.5}
        agrees(*one_node("RoiAlign", PICTURE, rois, [0, 1, 1, 0, 1], fed=3, **options, **sizes))


@pytest.mark.parametrize("centres", [0, 1])
@pytest.mark.parametrize("floor", [None, f32(0.5), f32(99)])
def test_non_max_suppression(centres, floor):
    boxes, scores = np.abs(normal(2, 60, 4)), normal(2, 3, 60)
    agrees(*one_node("NonMaxSuppression", boxes, scores, [12], f32(0.2), floor, fed=2, center_point_box=centres))


@pytest.mark.parametrize("direction", ["forward", "reverse", "bidirectional"])
@pytest.mark.parametrize(
    ("op_type", "options"),
    [
        ("RNN", {"clip": 0.8}),
        ("GRU", {}),
        ("GRU", {"linear_before_reset": 1, "clip": 1.5}),
        ("LSTM", {}),
        ("LSTM", {"input_forget": 1, "clip": 1.5}),
        ("LSTM", {"activations": ["HardSigmoid", "Tanh", "Relu"], "activation_alpha": [0.3], "activation_beta": [0.4]}),
    ],
)
def test_recurrent(direction, op_type, options):
    d, rows = 1 + (direction == "bidirectional"), 4 * {"RNN": 1, "GRU": 3, "LSTM": 4}[op_type]
    options = {name: value * d if isinstance(value, list) else value for name, value in options.items()}
    weights = normal(d, rows, 6) / 2, normal(d, rows, 4) / 2, normal(d, 2 * rows)
    cell = [normal(d, 3, 4, seed=1), normal(d, 12)] if op_type == "LSTM" else []
    for lengths in None, np.int32([5, 2, 3]):
        inputs = normal(5, 3, 6), *weights, lengths, normal(d, 3, 4), *cell
        agrees(*one_node(op_type, *inputs, outputs=2 + bool(cell), hidden_size=4, direction=direction, **options))


@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("bqc,bchw->bqhw", [(2, 3, 4), (2, 4, 5, 6)]),
        ("bqnc,bnchw->bqnhw", [(2, 3, 2, 4), (2, 2, 4, 5, 6)]),
        ("...ij,...jk", [(3, 1, 2, 4), (5, 4, 3)]),
        ("ij,jk,kl->li", [(2, 3), (3, 4), (4, 5)]),
        ("iji,k->kj", [(3, 2, 3), (4,)]),
        ("iii->i", [(3, 3, 3)]),
        ("ij,ij->", [(1, 3), (2, 3)]),
        ("bA", [(2, 3)]),
        (",i", [(), (3,)]),
    ],
)
def test_einsum(equation, shapes):
    inputs = [normal(*shape, seed=i) for i, shape in enumerate(shapes)]
    results = run(*one_node("Einsum", *inputs, fed=len(inputs), equation=equation))
    assert_close(results, [np.asarray(np.einsum(equation, *inputs))])


@pytest.mark.parametrize("name", ["Tan", "Asin", "Acos", "Atan", "Sinh", "Cosh", "Asinh", "Acosh", "Atanh"])
def test_composed_functions_are_accurate_everywhere(name):
    sizes = f32(0, 1e-30, 1e-7, 1e-3, 0.2, 0.26, 0.7, 0.9999, 1, 1.0001, 3, 89, 1e4, 1e30, np.inf, np.nan)
    x = np.concatenate([sizes, -sizes])
    with np.errstate(all="ignore"):
        exact = getattr(np, name.lower())(x.astype(np.float64)).astype(np.float32)
    np.testing.assert_allclose(run(*one_node(name, x))[0], exact, rtol=1e-6)


@pytest.mark.parametrize(
    ("op_type", "inputs"),
    [
        ("Gather", [[4]]),
        ("Gather", [[2**32 + 1]]),
        ("GatherElements", [[[-5]]]),
        ("GatherND", [[[0, 5]]]),
        ("ScatterElements", [[[4]], f32([1])]),
        ("ScatterND", [[[1, -6]], f32(1)]),
    ],
)
def test_an_index_out_of_range_is_an_error(op_type, inputs):
    with pytest.raises(weldnn.InputError, match="an index is outside its axis"):
        run(*one_node(op_type, normal(4, 5), *inputs, fed=3))
    with pytest.raises(weldnn.ModelError, match="an index is outside its axis"):
        run(*one_node(op_type, normal(4, 5), *inputs))
    with pytest.raises(weldnn.ModelError, match="an index is outside its axis"):
        run(*one_node(op_type, normal(4, 5), *inputs, fed=0))


def test_a_count_that_depends_on_the_data_follows_it():
    net = weldnn.load(parse("g (float[n] x) => (int64[1,m] y) { y = NonZero(x) }"), device="cpu")
    for x in f32(0, 1, 0, 2), f32(3, 0, 0, 4), f32(0, 0, 0, 0), f32(1, 1, 1, 1), f32(np.nan), f32():
        np.testing.assert_array_equal(net.run(x)["y"], np.nonzero(x))
