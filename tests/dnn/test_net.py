"""`Net`: reading, running, its layers, its targets and its errors."""

import pickle
import subprocess
import sys
import tracemalloc
import warnings
from pathlib import Path

import numpy as np
import pytest

import weldnn
from tests.dnn import scripts
from tests.formats.darknet.files import cfg, noise, opencv4, seeded_weights
from tests.formats.onnx.models import one_node, parse
from weldnn import DeviceError, InputError, ModelError, dnn
from weldnn.dnn import _runner, _targets

CFG = cfg(
    "[convolutional] filters=6 batch_normalize=1 activation=leaky [maxpool] stride=2 [yolo] classes=1 anchors=2,3"
)
WEIGHTS = seeded_weights(CFG)
X = noise(1, 3, 6, 8)


def ready(net, device="cpu"):
    net.setPreferableTarget(dnn.DNN_TARGET_CUDA if device == "cuda" else dnn.DNN_TARGET_CPU)
    net.setInput(X)
    return net


@pytest.fixture
def net():
    return ready(dnn.readNetFromDarknet(CFG, WEIGHTS))


@pytest.fixture
def loads(monkeypatch):
    """Every network that is loaded."""
    loaded = []
    monkeypatch.setattr(_runner, "load", lambda *a, **k: loaded.append(weldnn.load(*a, **k)) or loaded[-1])
    return loaded


def test_every_way_to_read(net, tmp_path):
    definition, stored = tmp_path / "net.CFG", tmp_path / "net.weights"
    definition.write_bytes(CFG)
    stored.write_bytes(WEIGHTS)
    buffers = np.frombuffer(WEIGHTS, np.uint8), bytearray(CFG)
    for other in (
        dnn.readNet(definition, stored),
        dnn.readNet(str(stored), str(definition), "Darknet"),
        dnn.readNet(model=stored, config=definition),
        dnn.readNet("darknet", *buffers),
        dnn.readNet(framework="darknet", bufferModel=buffers[0], bufferConfig=buffers[1]),
        dnn.readNet(definition, "random"),
        dnn.readNetFromDarknet(cfgFile=definition, darknetModel=stored),
        dnn.readNetFromDarknet(bufferCfg=CFG, bufferModel=WEIGHTS),
    ):
        assert not other.empty()
        np.testing.assert_array_equal(ready(other).forward(), net.forward())
    with pytest.raises(ModelError, match="only weights"):
        dnn.readNet(stored)
    with pytest.raises(ModelError, match="format is darknet, not caffe"):
        dnn.readNetFromCaffe(definition, stored)
    with pytest.raises(ModelError, match="ends after"):
        dnn.readNetFromDarknet(CFG, WEIGHTS[:-4])


def test_the_forms_of_forward(fast_device):
    net = ready(dnn.readNetFromDarknet(CFG, WEIGHTS), fast_device)
    before, after, again, rows = net.forward(["bn_0", "leaky_1", "leaky_1", "yolo_2"])
    assert before.min() < 0 and rows.shape == (12, 6) and not np.shares_memory(after, again)
    np.testing.assert_allclose(after, np.maximum(before, before / 10), atol=1e-6)
    for same in net.forward(), net.forward(outputName="yolo_2"), *net.forward([]), *net.forward(None, "yolo_2"):
        np.testing.assert_allclose(same, rows, atol=1e-5, strict=True)
    net.setInput(np.concatenate([X, X]))
    assert net.forward().shape == (2, 12, 6)


def test_inputs_are_copied_and_results_are_the_callers(fast_device):
    net = ready(dnn.readNetFromDarknet(CFG, WEIGHTS), fast_device)
    first = net.forward()
    kept, blob = first.copy(), X.astype(np.float64)
    net.setInput(blob * 2)
    assert not np.array_equal(net.forward(), kept)
    net.setInput(blob)
    blob[...] = 0
    np.testing.assert_array_equal(net.forward(), kept)
    np.testing.assert_array_equal(first, kept)


def test_set_input_reuses_its_buffer(net):
    blob = noise(1, 3, 256, 256)
    net.setInput(blob)
    tracemalloc.start()
    net.setInput(blob)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < blob.nbytes / 10


def test_loaded_networks_are_reused_and_bounded(net, loads):
    for size in 8, 16, 8:
        net.setInput(noise(1, 3, size, size))
        net.forward(), net.forward("conv_0")
    assert len(loads) == 2
    for name in net.getLayerNames():
        net.forward(name)
    assert sum(not loaded._turns.closed for loaded in loads) == _runner.MOST_NETWORKS < len(loads)


def test_layers(net):
    assert net.getLayerNames() == ("conv_0", "bn_0", "leaky_1", "pool_1", "permute_2", "yolo_2")
    assert (net.getLayerId("bn_0"), net.getLayerId("none"), net.getUnconnectedOutLayers().tolist()) == (2, -1, [6])
    assert (net.getLayer(np.int32(6)).type, net.getLayer(1).name) == ("Region", "conv_0")
    assert [net.getLayer(0).outputNameToIndex(name) for name in ("data", "im_info")] == [0, -1]
    assert [blob.shape for blob in net.getLayer("bn_0").blobs] == [(1, 6)] * 4


def test_assigned_blobs_take_effect_after_a_forward(net):
    before, layer = net.forward("conv_0"), net.getLayer("conv_0")
    layer.blobs = [layer.blobs[0] * 2]
    np.testing.assert_allclose(net.forward("conv_0"), before * 2)
    net.setParam("conv_0", 0, -net.getParam("conv_0"))
    np.testing.assert_allclose(net.forward("conv_0"), before * -2)
    layer.blobs = [np.zeros((3, 6))]
    with pytest.raises(ModelError, match=r"'conv_0' takes blobs of shapes \[\(6, 3, 1, 1\)\]"):
        net.forward()


def test_a_definition_alone_can_be_inspected_but_not_run():
    net = ready(dnn.readNet(CFG))
    assert net.getUnconnectedOutLayersNames() == ("yolo_2",) and net.getLayer("conv_0").blobs == ()
    with pytest.raises(ModelError, match="no weights"):
        net.forward()


def test_the_profile_is_measured_once_and_only_when_asked_for(fast_device, monkeypatch):
    net, calls, profile = ready(dnn.readNetFromDarknet(CFG, WEIGHTS), fast_device), [], weldnn.Net.profile
    monkeypatch.setattr(weldnn.Net, "profile", lambda *arguments: calls.append(1) or profile(*arguments))
    net.forward()
    assert not calls
    for _ in range(2):
        net.forward()
        total, ticks = net.getPerfProfile()
    assert len(calls) == 1 and isinstance(total, int) and ticks.shape == (6,)
    assert total >= ticks.sum() > ticks[0] > 0


def test_an_onnx_model_fixed_at_one_picture_takes_several():
    net, x = dnn.readNetFromONNX(scripts.dense_onnx()), noise(2, 3, 24, 32)
    net.setPreferableTarget(dnn.DNN_TARGET_CPU)
    net.setInput(x[1:])
    alone = net.forward()
    net.setInput(x)
    np.testing.assert_allclose(net.forward("c")[1:].clip(0), alone, atol=1e-5)
    np.testing.assert_allclose(net.forward()[1:], alone, atol=1e-5)
    assert net.getPerfProfile()[0] > 0


def onnx_net(text, x, module=dnn):
    net = module.readNetFromONNX(np.frombuffer(parse(text).SerializeToString(), np.uint8))
    net.setPreferableTarget(dnn.DNN_TARGET_CPU)
    net.setInput(x)
    return net


BITS = np.float32([0, 1, 1, 0, 0, 1]).reshape(1, 1, 2, 3)
TYPES = "float16", "double", "int8", "uint8", "int32", "int64", "bool"
TURNED = "g ({0}[1,1,2,3] x) => ({0}[1,1,3,2] y) {{ y = Transpose<perm = [0, 1, 3, 2]>(x) }}"


@pytest.mark.parametrize("type", TYPES)
def test_blobs_are_float32_whatever_the_model_states(type):
    net = onnx_net(TURNED.format(type), BITS)
    results = [net.forward(), net.forward("y"), *net.forward(["y", "y"]), *net.forward(None, "y")]
    results += [*net.forwardAndRetrieve(["y"])[0], *dnn.Model(net).predict(BITS[0, 0])]
    for result in results:
        np.testing.assert_array_equal(result, BITS.swapaxes(2, 3), strict=True)


@pytest.mark.parametrize("type", TYPES)
def test_results_have_opencvs_type(type):
    ours, theirs = (onnx_net(TURNED.format(type), BITS, module).forward() for module in (dnn, opencv4().dnn))
    np.testing.assert_array_equal(ours, theirs, strict=True)


def test_half_precision_weights_are_shown_as_opencv_shows_them():
    model, _ = one_node("Conv", BITS.astype(np.float16), np.full((2, 1, 1, 1), 3, np.float16))
    model.graph.output[0].type.CopyFrom(model.graph.input[0].type)
    model.graph.node[0].name = "conv"
    buffer = np.frombuffer(model.SerializeToString(), np.uint8)
    ours, theirs = dnn.readNetFromONNX(buffer), opencv4().dnn.readNetFromONNX(buffer)
    for blob in ours.getParam(1), ours.getLayer(1).blobs[0]:
        np.testing.assert_array_equal(blob, theirs.getParam(1), strict=True)


def test_a_blob_is_scaled_before_it_is_narrowed():
    net = onnx_net(TURNED.format("float16"), BITS)
    net.setInput(BITS * 2**20 + 4097, scalefactor=2**-20, mean=4097)
    np.testing.assert_array_equal(net.forward(), BITS.swapaxes(2, 3))


def test_integers_are_never_rounded_in_silence():
    with pytest.warns(RuntimeWarning, match="'y' has integers that are rounded"):
        onnx_net(TURNED.format("int64"), BITS.astype(int) + 2**24).forward()
    with pytest.raises(InputError, match="not int64"):
        onnx_net(TURNED.format("int64"), BITS / 2).forward()


def test_the_default_is_the_gpu_or_else_one_warning(loads):
    net = dnn.readNetFromDarknet(CFG, WEIGHTS)
    net.setInput(X)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        net.forward(), net.forward("conv_0")
    has_gpu = len(dnn.getAvailableTargets(dnn.DNN_BACKEND_CUDA)) > 0
    assert {loaded.device.partition(":")[0] for loaded in loads} == {"cuda" if has_gpu else "cpu"}
    assert sum("CPU" in str(warning.message) for warning in caught) == (not has_gpu)


def test_a_cuda_target_without_a_gpu_is_an_error(net, monkeypatch):
    def no_gpu():
        raise DeviceError("there is no driver")

    monkeypatch.setattr(_targets, "_require_gpu", no_gpu)
    with pytest.raises(DeviceError, match="DNN_TARGET_CUDA_FP16 needs a GPU: there is no driver"):
        net.setPreferableTarget(dnn.DNN_TARGET_CUDA_FP16)
    assert dnn.getAvailableTargets(dnn.DNN_BACKEND_CUDA) == ()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda net: dnn.readNetFromTorch, "does not offer readNetFromTorch"),
        (lambda net: dnn.readNet("torch", b"graph"), "does not offer the framework 'torch'"),
        (lambda net: net.forwardAsync, "does not offer Net.forwardAsync"),
        (lambda net: net.setPreferableTarget(dnn.DNN_TARGET_OPENCL), "does not offer DNN_TARGET_OPENCL"),
        (lambda net: net.setPreferableBackend(dnn.DNN_BACKEND_HALIDE), "does not offer DNN_BACKEND_HALIDE"),
        (lambda net: net.forward("yolo_3"), "did you mean 'yolo_2'"),
        (lambda net: net.forward([6]), "name"),
        (lambda net: net.getLayer(7), "layers 0 to 6"),
        (lambda net: net.getParam("pool_1"), "0 blobs"),
        (lambda net: net.setInput(X, "image"), "no input 'image'"),
        (lambda net: net.setInput(None), "blob"),
        (lambda net: (net.setInput(X[0]), net.forward()), "shape"),
        (lambda net: (net.setInput(X[:, :2]), net.forward()), "shape"),
        (lambda net: (net.forward(), net.setInput(X[:, :2]), net.forward()), "shape"),
        (lambda net: dnn.readNet(CFG, WEIGHTS).forward(), "call setInput"),
        (lambda net: dnn.Net().forward(), "empty"),
    ],
)
def test_misuse_is_named(net, call, message):
    with pytest.raises(InputError, match=message) as caught:
        call(net)
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)
    net.setInput(X)
    assert net.forward().shape == (12, 6)


def test_constants_are_opencvs():
    theirs = {name: value for name, value in vars(opencv4().dnn).items() if name.startswith("DNN_")}
    assert {name: getattr(dnn, name) for name in theirs} == theirs


PATCHED = """
import sys
import cv2
from cv2 import dnn as early
import numpy as np
import weldnn.dnn

weldnn.dnn.patch()
weldnn.dnn.patch()
assert early.readNet is weldnn.dnn.readNet and cv2.dnn_Net is weldnn.dnn.Net
model = cv2.dnn_DetectionModel(cv2.dnn.readNetFromDarknet(*sys.argv[2:]))
model.setPreferableTarget(cv2.dnn.DNN_TARGET_CPU)
model.setInputParams(1 / 255, (320, 320), swapRB=True)
print(model.detect(cv2.UMat(cv2.imread(sys.argv[1])), 0.5, 0.45)[0].tolist())
for call in cv2.dnn.readNetFromCaffe, cv2.dnn.readNetFromTorch, cv2.dnn.Net_readFromModelOptimizer, model.detect:
    try:
        call("missing.file")
    except cv2.error as error:
        print(type(error).__name__, isinstance(error, weldnn.WeldnnError), error.msg == str(error))
"""


def test_patch_serves_an_unchanged_script(data):
    pytest.importorskip("cv2", reason="there is no OpenCV to patch")
    command = [sys.executable, "-c", PATCHED, data / "images" / "person.jpg", *scripts.files(data, "yolo-fastest-1.1")]
    lines = subprocess.check_output(command, cwd=Path(weldnn.__file__).parent.parent, text=True).splitlines()
    errors = "ModelError", "NotOffered", "NotOffered", "InputError"
    assert lines == ["[0, 16, 18]", *(f"{name} True True" for name in errors)]


def test_patch_without_opencv_says_so(monkeypatch):
    monkeypatch.setitem(sys.modules, "cv2", None)
    with pytest.raises(weldnn.WeldnnError, match="needs OpenCV"):
        dnn.patch()
