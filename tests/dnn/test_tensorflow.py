"""`readNetFromTensorflow` and `readNetFromTFLite` beside OpenCV's."""

import numpy as np
import pytest

from tests.formats.tensorflow.files import WINDOW, Draft, normal, ssd
from tests.formats.tensorflow.recorded import RECORDED
from tests.formats.tensorflow.test_files import branching
from tests.formats.tflite import test_operators as lite
from weldnn import WeldnnError, dnn

cv2 = pytest.importorskip("cv2")


def buffer(data):
    return np.frombuffer(data, np.uint8)


def forward(net, x, names=None):
    net.setPreferableTarget(dnn.DNN_TARGET_CPU)
    net.setInput(x)
    return net.forward(names or net.getUnconnectedOutLayersNames())


def compare(read, x, atol=1e-5):
    theirs, ours = read(cv2.dnn), read(dnn)
    assert ours.getUnconnectedOutLayersNames() == theirs.getUnconnectedOutLayersNames()
    assert ours.getLayerNames() == tuple(name for name in theirs.getLayerNames() if name in ours.getLayerNames())
    expected = forward(theirs, x)
    for y, right in zip(forward(ours, x), expected, strict=True):
        np.testing.assert_allclose(y, right, atol=atol, strict=True)
    np.testing.assert_allclose(ours.forward(), expected[-1], atol=atol, strict=True)


@pytest.mark.parametrize("name", ["pools.pb", "transposed_convolutions.pb"])
def test_a_graph_with_several_outputs(name):
    case = RECORDED[name]
    compare(
        lambda module: module.readNetFromTensorflow(buffer(case.model)), case.feeds["x0"].transpose(0, 3, 1, 2).copy()
    )


@pytest.mark.parametrize("layout", ["NHWC", "NCHW"])
@pytest.mark.parametrize("ending", ["bias", "flat", "transposed"])
def test_blobs_have_their_channels_first(layout, ending, tmp_path):
    draft = Draft()
    x = draft.input((1, 4, 5, 3) if layout == "NHWC" else (1, 3, 4, 5))
    y = draft.node("conv", "Conv2D", x, normal(3, 3, 3, 2), data_format=layout, **WINDOW)
    y = draft.node("bias", "BiasAdd", y, normal(2), data_format=layout)
    if ending == "flat":
        y = draft.node("flat", "Reshape", y, np.int32([1, -1]))
    elif ending == "transposed":
        y = draft.node("moved", "Transpose", y, np.int32([0, 3, 1, 2] if layout == "NHWC" else [0, 2, 3, 1]))
    draft.node("y", "Identity", y)
    (tmp_path / "m.pb").write_bytes(draft.file())
    compare(lambda module: module.readNet(str(tmp_path / "m.pb")), normal(1, 3, 4, 5))


def by_score(rows):
    rows = rows.reshape(-1, 7)
    return rows[np.argsort(-rows[:, 2], kind="stable")]


def test_a_detector_with_its_text_graph(tmp_path):
    for name, data in zip(("m.pb", "m.pbtxt"), ssd(), strict=True):
        (tmp_path / name).write_bytes(data)
    paths, picture = (str(tmp_path / "m.pb"), str(tmp_path / "m.pbtxt")), np.arange(90, dtype=np.uint8).reshape(5, 6, 3)
    theirs, ours = (forward(m.readNetFromTensorflow(*paths), dnn.blobFromImage(picture))[0] for m in (cv2.dnn, dnn))
    assert ours.shape == theirs.shape
    np.testing.assert_allclose(by_score(ours), by_score(theirs), atol=1e-5)
    model = dnn.DetectionModel(*paths)
    model.setInputSize(6, 5)
    model.setPreferableTarget(dnn.DNN_TARGET_CPU)
    np.testing.assert_allclose(sorted(model.detect(picture, 0.1)[1]), sorted(theirs[0, 0, :, 2]), atol=1e-5)


def test_a_layer_in_python_gets_blobs():
    class TopRows:
        def __init__(self, params, blobs):
            self.rows = params["rows"]

        def getMemoryShapes(self, inputs):
            return [[*inputs[0][:2], self.rows, inputs[0][3]]]

        def forward(self, inputs):
            return [inputs[0][:, :, : self.rows]]

    draft, x, bias = Draft(), normal(1, 3, 4, 5), normal(3)
    draft.node("y", "BiasAdd", draft.node("top", "TopRows", draft.input((1, 4, 5, 3)), rows=2), bias)
    dnn.registerLayer("TopRows", TopRows)
    try:
        (y,) = forward(dnn.readNetFromTensorflow(buffer(draft.file())), x)
    finally:
        dnn.unregisterLayer("TopRows")
    np.testing.assert_array_equal(y, x[:, :, :2] + bias[:, None, None])


def test_a_flag_for_training_is_off():
    net = dnn.readNetFromTensorflow(buffer(branching(lambda draft: draft.input((), "phase", bool))))
    assert forward(net, np.float32([[1, -2]]))[0].tolist() == [[1, 2]]
    with pytest.raises(WeldnnError, match="assigning the blobs"):
        net.getLayer(1).blobs = []


@pytest.mark.parametrize(("name", "size"), [("face_detection_short_range", 128), ("face_landmark", 192)])
def test_a_trained_tflite_model(data, name, size):
    x = dnn.blobFromImage(cv2.imread(str(data / "images" / "astronaut.png")), 1 / 255, (size, size))
    compare(lambda module: module.readNetFromTFLite(str(data / "trained" / "tflite" / f"{name}.tflite")), x, 1e-3)


def test_an_activation_within_an_operator_is_a_layer():
    model, (x,), (expected,) = lite.weights_of_four_bits()
    net = dnn.readNet("tflite", buffer(model))
    assert net.getUnconnectedOutLayersNames() == (f"{net.getLayerNames()[0]}/activ",)
    np.testing.assert_allclose(forward(net, x)[0], expected, atol=1e-6)


def test_tflites_post_processing_gives_rows_with_a_class_for_every_score():
    net = dnn.readNetFromTFLite(buffer(lite.detector()))
    net.setPreferableTarget(dnn.DNN_TARGET_CPU)
    net.setInput(lite.OFFSETS, "offsets")
    net.setInput(lite.SCORES, "scores")
    rows = net.forward()
    assert (rows.shape, net.getLayer("boxes").type) == ((1, 1, 4, 7), "DetectionOutput")
    np.testing.assert_allclose(rows[0, 0, :, 1:3], [[0, 0.99], [0, 0.9], [1, 0.9], [2, 0.8]], atol=1e-6)
    np.testing.assert_allclose(rows[0, 0, 3, 3:], lite.BOXES[1, [1, 0, 3, 2]], atol=1e-6)
