"""Opsets 1 to 6, the early experimental operators, and old exporters' habits."""

import numpy as np
import onnx
import pytest

import weldnn
from tests.formats.onnx.models import agrees, assert_close, normal, one_node, run, run_onnxruntime
from tests.formats.onnx.samples import CHANNELS, X, Y, f32, written

ROW, WIDE = CHANNELS[0], normal(2, 4, 3, 5)

OLD = {
    "add along the channels": (one_node("Add", X, ROW, opset=6, broadcast=1, axis=1), X + ROW[:, None, None]),
    "mul along two axes": (one_node("Mul", X, CHANNELS, opset=1, broadcast=1, axis=1), X * CHANNELS[..., None]),
    "sub along the last": (one_node("Sub", X, ROW, opset=6, broadcast=1), X - ROW),
    "greater": (one_node("Greater", X, ROW[:2], opset=1, broadcast=1, axis=0), ROW[:2, None, None, None] < X),
    "in place": (one_node("Relu", X, opset=1, consumed_inputs=[0]), X.clip(0)),
    "gemm": (one_node("Gemm", CHANNELS, CHANNELS, ROW, opset=6, broadcast=1), CHANNELS @ CHANNELS + ROW),
    "cast": (one_node("Cast", X * 9, opset=1, to="INT32"), (X * 9).astype(np.int32)),
    "concat": (one_node("Concat", X, Y, opset=1), np.concatenate([X, Y], 1)),
    "pad": (one_node("Pad", CHANNELS, opset=1, paddings=[0, 1, 2, 0]), np.pad(CHANNELS, [(0, 2), (1, 0)])),
    "reshape": (one_node("Reshape", X, opset=1, shape=[0, -1]), X.reshape(2, -1)),
    "split": (one_node("Split", X, opset=1, axis=1, split=[1, 3], outputs=2), X[:, :1]),
    "tile": (one_node("Tile", CHANNELS, np.float32(2), np.float32(1), opset=1), np.tile(CHANNELS, (1, 2))),
    "upsample": (one_node("Upsample", X, opset=1, height_scale=2.0, width_scale=3.0), X.repeat(2, 2).repeat(3, 3)),
    "pool": (one_node("GlobalLpPool", X, opset=1, p=1.0), np.abs(X).sum((2, 3), keepdims=True)),
    "fill": (one_node("ConstantFill", [2, 3], opset=7, fed=0, input_as_shape=1, value=5.0), np.full((2, 3), 5, "f")),
    "slice": (one_node("DynamicSlice", X, [1], [3], [2], opset=9), X[:, :, 1:3]),
    "slopes by channel": (one_node("PRelu", WIDE, ROW, opset=8), np.where(WIDE < 0, WIDE * ROW[:, None, None], WIDE)),
    "slopes that fit the last axis": (one_node("PRelu", X, ROW, opset=8), np.where(X < 0, X * ROW, X)),
}
EXPERIMENTAL = {
    "ImageScaler": {"scale": 0.5, "bias": [1.0, 2.0, 3.0, 4.0]},
    "Affine": {"alpha": 2.0, "beta": -1.0},
    "Scale": {"scale": 3.0},
    "ScaledTanh": {"alpha": 2.0, "beta": 0.5},
    "ParametricSoftplus": {"alpha": 2.0, "beta": 0.5},
    "ThresholdedRelu": {"alpha": 0.3},
    "Crop": {"border": [1, 0, 2, 1]},
    "Crop to a size": {"border": [2, 1, 0, 0], "scale": [2, 3]},
    "MeanVarianceNormalization": {},
    "MeanVarianceNormalization across channels": {"across_channels": 1, "normalize_variance": 0},
}


@pytest.mark.parametrize("name", OLD)
def test_an_old_form(name):
    case, wanted = OLD[name]
    assert_close(run(*case)[:1], [wanted])


@pytest.mark.parametrize("name", EXPERIMENTAL)
def test_an_experimental_operator_agrees_with_onnxruntime(name):
    agrees(*one_node(name.split()[0], WIDE, opset=8, **EXPERIMENTAL[name]))


def test_an_old_recurrent_layer_says_that_it_gives_its_sequence():
    assert_close(run(*written("LSTM", 1, output_sequence=1)), run_onnxruntime(*written("LSTM", 7)))


def test_the_first_files_state_no_opset_and_no_kinds_of_attribute():
    model, feeds = one_node("LeakyRelu", f32(-1, 2), opset=1, alpha=0.5, consumed_inputs=[0])
    model.ir_version = 2
    del model.opset_import[:]
    for attribute in model.graph.node[0].attribute:
        attribute.type = onnx.AttributeProto.UNDEFINED
    assert run(model, feeds)[0].tolist() == [-0.5, 2]


@pytest.mark.parametrize(
    ("case", "cause"),
    [
        (one_node("Add", X, CHANNELS, opset=6, broadcast=1, axis=3), r"\(4, 4\) does not fit in .* from axis 3 on"),
        (one_node("Crop", X, opset=7, border=[3, 0, 2, 0]), "positions 3 to 2 are outside axis 3"),
        (one_node("Upsample", X, opset=1, height_scale=2.0), "its attribute 'width_scale' is missing"),
        (one_node("Cast", X, opset=1, to="REAL"), "attribute 'to': it must be of type int"),
    ],
)
def test_what_does_not_fit_is_refused(case, cause):
    with pytest.raises(weldnn.ModelError, match=f"node 'y0'.*{cause}"):
        weldnn.load(case[0], device="cpu")
