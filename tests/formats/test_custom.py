"""Layers that the user defines: with a builder, and as OpenCV's Python classes."""

import numpy as np
import pytest

import weldnn
from tests.formats.darknet.files import cfg, opencv4
from tests.formats.onnx.models import normal, one_node, parse
from tests.formats.tensorflow.files import Draft
from weldnn import InputError, ModelError, dnn
from weldnn.dnn import _custom
from weldnn.graph.custom import DEFINITIONS

HED = b"""input: "data" input_shape { dim: 1 dim: 2 dim: 6 dim: 6 }
layer { name: "wide" type: "Pooling" bottom: "data" top: "wide" pooling_param { pool: MAX kernel_size: 3 pad: 2 } }
layer { name: "crop" type: "Crop" bottom: "wide" bottom: "data" top: "crop" }
layer { name: "sum" type: "Eltwise" bottom: "crop" bottom: "data" top: "sum" }"""
ODD = b"""input: "data" input_shape { dim: 1 dim: 2 dim: 3 dim: 3 }
layer { name: "odd" type: "Odd" bottom: "data" top: "odd" param { lr_mult: 1 } crop_param { offset: 1 offset: 2 }
  power_param { power: 2.5 } pooling_param { pool: AVE global_pooling: true } python_param { param_str: "3" } }"""
GAIN = """g (float[n,2,h,w] x) => (float[n,2,h,w] y) <float[2,2,1,1] w = {1, 0, 0, 1}, float[2,1,1] k = {2, 3}> {
    c = Conv(x, w)  y = vendor.Gain<shift = 0.5>(c, k) }"""


@pytest.fixture(autouse=True)
def forget_definitions():
    yield
    DEFINITIONS.clear()
    _custom._overridden.clear()


def centre_crop(b, x, like):
    for axis in 2, 3:
        start = (x.shape[axis] - like.shape[axis]) // 2
        x = b.slice(x, axis, start, start + like.shape[axis])
    return x


class CentreCrop:
    def __init__(self, params, blobs):
        pass

    def getMemoryShapes(self, inputs):
        (n, c, *larger), (_, _, *size) = inputs
        self.window = [slice((a - b) // 2, (a - b) // 2 + b) for a, b in zip(larger, size, strict=True)]
        return [[n, c, *size]]

    def forward(self, inputs):
        return [inputs[0][:, :, *self.window]]


class Twice:
    def __init__(self, params, blobs):
        pass

    def getMemoryShapes(self, inputs):
        return inputs

    def forward(self, inputs):
        for x in inputs:
            x *= 2
        return inputs


def hed(x):
    padded = np.pad(x, [(0, 0), (0, 0), (1, 1), (1, 1)], constant_values=-np.inf)
    return x + np.lib.stride_tricks.sliding_window_view(padded, (3, 3), (2, 3)).max((4, 5))


def gain(b, x, factors, *, shift):
    assert factors.shape == (2, 1, 1) and not factors.flags.writeable
    return x * factors + shift


def test_a_definition_is_fused_and_saved(cpu_or_gpu, tmp_path):
    weldnn.register_layer("Gain", gain)
    net, given = weldnn.load(parse(GAIN, domains=["vendor"]), device=cpu_or_gpu), normal(1, 2, 3, 4)
    np.testing.assert_allclose(net.run(given)["y"], given * [[[2]], [[3]]] + 0.5, atol=1e-5)
    assert cpu_or_gpu == "cpu" or any({"c", "y"} <= set(names) for names, _ in net.profile(given))
    net.save(tmp_path / "e")
    weldnn.register_layer("Gain", None)
    with pytest.raises(ModelError, match=r"vendor\.Gain"):
        weldnn.load(parse(GAIN, domains=["vendor"]), device="cpu")
    given = normal(2, 2, 5, 1)
    results = weldnn.load(tmp_path / "e", device="cpu").run(given)
    np.testing.assert_allclose(results["y"], given * [[[2]], [[3]]] + 0.5, atol=1e-5)


def test_a_definition_that_reads_shapes_is_saved_for_those_used(cpu_or_gpu, tmp_path):
    weldnn.register_layer("Crop", centre_crop)
    net = weldnn.load(HED, "random", device=cpu_or_gpu)
    for given in normal(1, 2, 6, 6), normal(1, 2, 3, 5):
        np.testing.assert_allclose(net.run(given)["sum"], hed(given))
    net.save(tmp_path / "e")
    weldnn.register_layer("Crop", None)
    engine = weldnn.load(tmp_path / "e", device="cpu")
    np.testing.assert_allclose(engine.run(given)["sum"], hed(given))
    with pytest.raises(InputError, match=r"call weldnn.register_layer\('Crop'"):
        engine.run(given := normal(1, 2, 4, 7))
    weldnn.register_layer("Crop", centre_crop)
    np.testing.assert_allclose(engine.run(given)["sum"], hed(given))


def test_caffe_and_darknet_give_their_options_and_weights():
    seen = []
    weldnn.register_layer("Odd", lambda b, x, *rest, **options: seen.append((len(rest), options)) or x * rest[0])
    model = ODD.replace(b"param { lr_mult: 1 }", b"blobs { shape { dim: 1 } data: 4 } my_param { in { k: -3 } }")
    assert (weldnn.load(model, device="cpu").run(np.ones((1, 2, 3, 3)))["odd"] == 4).all()
    options = {"k": -3, "offset": (1, 2), "power": 2.5, "pool": "AVE", "global_pooling": True, "param_str": "3"}
    assert seen == [(1, options)]
    model = cfg("[maxpool] size=1 stride=1 [maxpool] size=1 stride=1 [Odd] from=-2 mask=1,2 gain=.5 kind=soft")
    results = weldnn.load(model, "random", device="cpu").run(np.full((1, 3, 2, 2), 3))
    assert (results["Odd_2"] == 9).all() and seen[-1] == (1, {"mask": (1, 2), "gain": 0.5, "kind": "soft"})


@pytest.mark.parametrize(
    ("define", "message"),
    [
        (lambda b, x: x, "unexpected keyword argument 'offset'"),
        (lambda b, x, **_: 1 / 0, r"ZeroDivisionError at .*test_custom.py:\d+"),
        (lambda b, x, **_: x.shape[7], r"IndexError at .*test_custom.py:\d+"),
        (lambda b, x, **_: None, "must give 1 tensors"),
        (lambda b, x, **_: [x, x], "must give 1 tensors"),
        (lambda b, x, **_: x + b.input("more", None), "may not add an input"),
        (lambda b, x, **_: b.reshape(x, (5,)), "Reshape"),
    ],
)
def test_a_faulty_definition_is_named(define, message):
    weldnn.register_layer("Odd", define)
    with pytest.raises(ModelError, match=rf":2: layer 'odd' \(Odd\).*{message}"):
        weldnn.load(ODD, "random", device="cpu")


def test_python_runs_between_two_parts_at_changing_shapes(cpu_or_gpu, tmp_path):
    dnn.registerLayer("Crop", CentreCrop)
    net = weldnn.load(HED, "random", device=cpu_or_gpu)
    for given in normal(1, 2, 6, 6), normal(1, 2, 3, 5), normal(1, 2, 6, 6):
        np.testing.assert_allclose(net.run(given)["sum"], hed(given))
    steps = [names for names, _ in net.profile(given)]
    middle = steps.index(("crop", "(on the host)"))
    assert ("wide",) in steps[:middle] and ("sum",) in steps[middle:]
    with pytest.raises(ModelError, match="'Crop' layers are Python that runs on the host"):
        net.save(tmp_path / "e")
    assert not list(tmp_path.iterdir())


def test_python_may_come_first_last_twice_and_after_a_count(cpu_or_gpu):
    dnn.registerLayer("v.Twice", Twice)
    text = """g (float[4] x) => (float[4] y, float[k] z) <float zero = {0}> { a = v.Twice(x)  b = v.Twice(a)
        keep = Greater(b, zero)  some = Compress(x, keep)  y, z = v.Twice(a, some) }"""
    net = weldnn.load(parse(text, domains=["v"]), device=cpu_or_gpu)
    for given in np.float32([1, -2, 3, 4]), np.float32([-1, 2, -3, -4]), -np.ones(4, np.float32):
        kept, results = given.copy(), net.run(given)
        assert results["y"].tolist() == (4 * kept).tolist() and results["z"].tolist() == (2 * kept[kept > 0]).tolist()
        assert (given == kept).all()


def test_python_gets_what_opencv_gives_it():
    cv2, seen = opencv4(), []

    class Spy(Twice):
        def __init__(self, params, blobs):
            seen.append((params, blobs))

        def getMemoryShapes(self, inputs):
            seen.append(inputs)
            return inputs

    found = []
    for module, register, unregister in (
        (cv2.dnn, cv2.dnn_registerLayer, cv2.dnn_unregisterLayer),
        (dnn, dnn.registerLayer, dnn.unregisterLayer),
    ):
        register("Odd", Spy)
        net = module.readNetFromCaffe(np.frombuffer(ODD, np.uint8))
        net.setPreferableTarget(dnn.DNN_TARGET_CPU)
        net.setInput(normal(1, 2, 3, 3))
        found.append((net.forward().tolist(), seen[-2:], net.getLayer("odd").type))
        unregister("Odd")
    assert found[0] == found[1] and not DEFINITIONS


def test_python_gets_its_blobs_in_opencvs_shapes():
    cv2, seen, draft = opencv4(), [], Draft()
    spy = type("Spy", (Twice,), {"__init__": lambda _, params, blobs: seen.append([x.tolist() for x in blobs])})
    weights = normal(2), normal(1, 2, 3, 4)
    draft.node("y", "Spy", draft.input((1, 3, 3, 2)), *weights)
    model = one_node("Spy", normal(1, 2, 3, 3), *weights)[0]
    model.graph.output[0].type.CopyFrom(model.graph.input[0].type)
    onnx_file = model.SerializeToString()
    for module, register, unregister in (
        (cv2.dnn, cv2.dnn_registerLayer, cv2.dnn_unregisterLayer),
        (dnn, dnn.registerLayer, dnn.unregisterLayer),
    ):
        register("Spy", spy)
        for read, file in (module.readNetFromTensorflow, draft.file()), (module.readNetFromONNX, onnx_file):
            net = read(np.frombuffer(file, np.uint8))
            net.setPreferableTarget(dnn.DNN_TARGET_CPU)
            net.setInput(normal(1, 2, 3, 3))
            net.forward()
        unregister("Spy")
    assert len(seen) == 4 and seen[:2] == seen[2:]


def test_a_script_may_register_after_it_has_read_the_model():
    net, given = dnn.readNetFromCaffe(HED), normal(1, 2, 4, 4)
    net.setPreferableTarget(dnn.DNN_TARGET_CPU)
    net.setInput(given)
    dnn.registerLayer("Crop", CentreCrop)
    np.testing.assert_allclose(net.forward(), hed(given))
    dnn.unregisterLayer("Crop")
    np.testing.assert_allclose(net.forward(), hed(given))
    assert net.getPerfProfile()[1][net.getLayerId("crop") - 1] > 0


@pytest.mark.parametrize(
    ("forward", "message"),
    [(lambda _, xs: [xs[0][0]], r"gave shapes \[\(2, 3, 3\)\]"), (lambda _, xs: xs[1], "IndexError at .*test_custom")],
)
def test_a_faulty_forward_is_named(forward, message):
    dnn.registerLayer("Odd", type("Odd", (Twice,), {"forward": forward}))
    with pytest.raises(InputError, match=f"node 'odd'.*{message}"):
        weldnn.load(ODD, "random", device="cpu").run(np.ones((1, 2, 3, 3)))


def test_python_sees_tensorflows_pictures_with_channels_first():
    class Narrow(Twice):
        def getMemoryShapes(self, inputs):
            return [[*inputs[0][:3], 1]]

        def forward(self, inputs):
            return [inputs[0][..., :1]]

    dnn.registerLayer("Narrow", Narrow)
    text = b"""node { name: "x" op: "Placeholder" attr { key: "dtype" value { type: DT_FLOAT } } }
        node { name: "y" op: "Narrow" input: "x" }"""
    net, given = dnn.readNetFromTensorflow(text), normal(1, 2, 3, 4)
    net.setPreferableTarget(dnn.DNN_TARGET_CPU)
    net.setInput(given)
    np.testing.assert_array_equal(net.forward(), given[..., :1], strict=True)
    np.testing.assert_array_equal(weldnn.load(text, device="cpu").run(given)["y"], given[:, :, :1], strict=True)
