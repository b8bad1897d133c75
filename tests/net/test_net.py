"""`load` and `Net`, as callers use them."""

from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import weldnn
from tests import networks
from tests.formats.darknet.files import cfg, seeded_weights
from tests.formats.onnx.models import one_node
from tests.harness import Case
from weldnn import Builder, InputError, ModelError, formats
from weldnn.net import programs

WEIGHTS = np.random.default_rng(0).integers(-2, 3, (6, 5)).astype(np.float32)


def model(shape=("n", 5, "h", "w"), head=lambda b, y: y):
    """A 1x1 convolution, a batch norm and a ReLU, which are exact on small whole numbers."""
    b = Builder()
    with b.layer("mix"):
        y = b.name(b.conv(b.input("image", shape), WEIGHTS[..., None, None]), "mixed")
    y = b.name(b.batch_norm(y, np.ones(6), np.full(6, 4.0), eps=0), "normed")
    return b.build({"out": head(b, b.activation(y, "relu"))}, {"classes": "cat,dog"})


def frame(batch=1, height=3, width=4, seed=0):
    return np.random.default_rng(seed).integers(-9, 10, (batch, 5, height, width)).astype(np.float32)


def normed(x):
    return (np.einsum("kc,nchw->nkhw", WEIGHTS, x) - 1) / 2


def assert_right(net, x):
    assert_array_equal(net.run(x)["out"], np.maximum(normed(x), 0), strict=True)


@pytest.fixture
def net(device):
    with weldnn.load(model(), device=device) as net:
        yield net


def test_it_describes_itself(net, device):
    assert (net.device, net.metadata) == (device, {"classes": "cat,dog"})
    assert [(spec.name, spec.dtype, spec.shape) for spec in net.inputs] == [("image", np.float32, ("n", 5, "h", "w"))]
    assert [(spec.name, spec.dtype, spec.shape) for spec in net.outputs] == [("out", np.float32, (None, 6, None, None))]


def test_inner_tensors_come_in_the_order_asked_for(device):
    with weldnn.load(model(), device=device, outputs=["out", "normed", "image"]) as net:
        results = net.run({"image": frame()})
    assert list(results) == [spec.name for spec in net.outputs] == ["out", "normed", "image"]
    assert_array_equal(results["normed"], normed(frame()))
    assert_array_equal(results["out"], np.maximum(normed(frame()), 0))
    assert_array_equal(results["image"], frame())


def test_frames_and_sizes_in_turn(net, device):
    frames = [frame(), frame(seed=1), frame(3, 5, 2), frame(2, 1, 1)]
    for _ in range(3 if device == "interpret" else 100):
        for x in frames:
            assert_right(net, x)


def test_a_frame_of_nan_leaves_no_trace(kernel_device):
    case = Case(lambda t: networks.branches(t, 6))
    with weldnn.load(case.free, device=kernel_device, precision="fp16") as net:
        clean = net.run(case.feeds)
        assert np.isnan(net.run(case.feeds["x0"] * np.nan)["y0"]).all()
        assert all(np.array_equal(array, clean[name]) for name, array in net.run(case.feeds).items())


def test_inputs_as_people_have_them(net):
    x = frame(2)
    read_only = x.copy()
    read_only.flags.writeable = False
    every_other = np.repeat(x, 2, 3)[..., ::2]
    for given in read_only, every_other, np.asfortranarray(x), x.astype(">f8"), x.astype(np.int8), x.tolist():
        assert_array_equal(net.run(given)["out"], np.maximum(normed(x), 0), strict=True)
    assert_right(net, frame(0))


@pytest.mark.parametrize("size", [4, 96], ids=["small", "large"])
def test_results_belong_to_the_caller(device, size):
    b = Builder()
    x = b.input("x", (4, size, size))
    with weldnn.load(b.build({"same": x, "again": x, "double": x * 2}), device=device) as net:
        given, held = np.empty((4, size, size), np.float32), []
        for i in range(7):
            given[...] = i
            held.append(net.run(given))
            held[-1]["again"] += 100
            net.run(-given)
    del net
    for i, results in enumerate(held):
        for name, value in ("same", i), ("again", i + 100), ("double", 2 * i):
            assert_array_equal(results[name], value)


def read_only(array):
    array.flags.writeable = False
    return array


def mapped(array, path):
    array.tofile(path)
    return np.memmap(path, array.dtype, "r", shape=array.shape), np.memmap(path, array.dtype, "r+")


LENDERS = {
    "array": lambda a, path: (a, a),
    "read-only view": lambda a, path: (read_only(a[:]), a),
    "read-only owner": lambda a, path: (a[:], read_only(a))[::-1],
    "broadcast": lambda a, path: (np.broadcast_to(a[:1], a.shape), a),
    "subclass": lambda a, path: (a.view(np.ma.MaskedArray), a),
    "memoryview": lambda a, path: (a.data.toreadonly(), a),
    "array interface": lambda a, path: (SimpleNamespace(__array_interface__=a.__array_interface__), a),
    "mapped file": mapped,
    "torch": lambda a, path: (pytest.importorskip("torch").from_numpy(a), a),
}
"""Each gives what a caller passes as weights, and an array through which it changes them afterwards."""


@pytest.mark.parametrize("lender", LENDERS)
def test_a_graph_keeps_the_weights_that_it_was_given(lender, tmp_path):
    weights, memory = LENDERS[lender](np.full((3, 3), 2, np.float32), tmp_path / "weights")
    b = Builder()
    x = b.input("x", (3, 3))
    uses = b.constant(weights), b.constant(weights, np.float32), x * weights, b.linear(x, weights) / 3
    graph = b.build({str(index): value for index, value in enumerate(uses)})
    memory[...] = 7
    assert_array_equal(list(weldnn.load(graph, device="cpu").run(np.ones((3, 3))).values()), 2)


def test_a_graph_keeps_the_padding_value_that_it_was_given():
    b, value = Builder(), np.array(2.0)
    graph = b.build(b.pad(b.input("x", (1,)), [(1, 1)], value=value))
    value[...] = 7
    assert_array_equal(weldnn.load(graph, device="cpu").run([1])["output"], [2, 1, 2])


def test_a_broadcast_constant_takes_no_more_memory_than_it_did():
    array = Builder().constant(np.broadcast_to(np.arange(3.0), (1 << 40, 3))).constant.array
    assert (array.dtype, array.strides, array[-1].tolist()) == (np.float32, (0, 4), [0, 1, 2])


@pytest.mark.parametrize("format", ["onnx", "darknet"])
def test_readers_copy_a_callers_buffer_once_and_no_weights_again(format):
    if format == "onnx":
        files = [bytearray(one_node("MatMul", WEIGHTS.T, WEIGHTS)[0].SerializeToString())]
    else:
        files = [text := cfg("[convolutional] filters=6 activation=linear"), bytearray(seeded_weights(text))]
    graph = formats.read(*files)
    arrays = [x.constant.array for node in graph.nodes for x in node.inputs if x and x.constant]
    assert arrays
    for array in arrays:
        while isinstance(array, np.ndarray):
            array = array.base
        assert isinstance(array, bytes)


def test_a_closed_network_says_so(net):
    net.close()
    with pytest.raises(InputError, match="closed"):
        net.run(frame())


def test_a_batch_for_a_model_of_one_picture_is_never_merged(device):
    """Its mean is over the batch too."""
    graph, x = model((1, 5, 3, 4), lambda b, y: y - b.reduce(y, "mean")), frame(3)
    y = np.maximum(normed(x), 0)
    with weldnn.load(graph, device=device) as net:
        assert_allclose(net.run(x)["out"], y - y.mean((1, 2, 3), keepdims=True), atol=1e-5)
        assert net.run(x[:0])["out"].shape == (0, 6, 3, 4)


@pytest.mark.parametrize(
    "head",
    [lambda b, y: y - b.reduce(y, "mean"), lambda b, y: b.mvn(y, 0), lambda b, y: b.reshape(y, (1, -1))],
    ids=["mean", "mvn", "reshape"],
)
def test_preparing_a_batch_does_not_merge_pictures_either(head):
    x, graph = frame(3), model((1, 5, 3, 4), head)
    apart = weldnn.load(graph, device="cpu").run(x)["out"]
    assert_allclose(weldnn.load(graph, device="cpu", shapes=x.shape).run(x)["out"], apart, atol=1e-5)


def test_a_batch_that_the_graph_keeps_apart_runs_as_one():
    graph = model((1, 5, 3, 4), lambda b, y: b.softmax(b.linear(b.flatten(b.global_pool(y)), WEIGHTS.T)))
    assert weldnn.load(graph, device="cpu", shapes=(3, 5, 3, 4)).inputs[0].shape == (None, 5, 3, 4)


def test_results_that_cannot_be_stacked():
    net = weldnn.load(model((1, 5, 3, 4), lambda b, y: b.reshape(y, [-1])), device="cpu")
    with pytest.raises(InputError, match=r"'out' of shape \(72,\) cannot be stacked"):
        net.run(frame(2))


def test_shapes_override_the_declared_ones(device):
    with weldnn.load(model((1, 5, 3, 4)), device=device, shapes=[(1, 5, 5, 2), (2, 5, 3, 4)]) as net:
        assert_right(net, frame(1, 5, 2))
        assert_right(net, frame(2))


@pytest.mark.parametrize("kept", ["large", "boost"], ids=["tensor", "layer"])
def test_keep_fp32_exempts_what_overflows(kernel_device, kept):
    b = Builder()
    with b.layer("boost"):
        y = b.name(b.conv(b.input("x", (1, 8, 2, 2)), np.full((8, 8, 1, 1), 2.0**14)), "large")
    graph, x = b.build(b.conv(b.max_pool(y, 2), np.full((8, 8, 1, 1), 2.0**-10))), np.ones((1, 8, 2, 2))
    with weldnn.load(graph, device=kernel_device, precision="fp16") as net:
        assert np.isinf(net.run(x)["output"]).all()
    with weldnn.load(graph, device=kernel_device, precision="fp16", keep_fp32=[kept]) as net:
        assert_array_equal(net.run(x)["output"], 1024)


@pytest.mark.parametrize("shared", [True, False], ids=["one network", "one each"])
def test_threads_that_plan_new_sizes(net, device, shared):
    def work(thread):
        own = net if shared else weldnn.load(model(), device=device)
        for i in range(6):
            assert_right(own, frame(1, 3 + 2 * i * thread, 4, seed=10 * thread + i))

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(work, range(3)))


def test_plans_are_kept_within_a_bound(net, monkeypatch):
    monkeypatch.setattr(programs, "MOST_BYTES", 1)
    for height in 3, 5, 7, 9, 11, 3:
        assert_right(net, frame(1, height))
    assert len(net._programs._recent) == 1


def test_new_sizes_share_weights_and_most_kernels():
    from weldnn.graph.trace import specialize

    case, plans = Case(lambda t: networks.resnet50(t, 1)), []
    for size in 224, 256:
        case.graph = specialize(case.free, {"x0": (1, 3, size, size)})
        plans.append(case.plan("fp16"))
    first, second = ({buffer.key for buffer in plan.buffers if buffer.key} for plan in plans)
    assert first == second
    assert sum(launch.kernel in plans[0].kernels for launch in plans[1].launches) > len(plans[1].launches) / 2


def test_the_profile_names_the_layers(net):
    timings = net.profile(frame())
    assert any("mix" in names for names, _ in timings) and all(seconds > 0 for _, seconds in timings)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (frame()[0], "add a batch axis"),
        (frame().transpose(0, 2, 3, 1), "channels before height"),
        (frame(1, 9, 9), "shapes="),
        ({"imag": frame()}, "did you mean 'image'"),
        ({}, "image.* is missing"),
        ("cat.png", "not float32"),
        (None, "not float32"),
    ],
)
def test_a_bad_input_is_explained(given, message):
    with pytest.raises(InputError, match=message):
        weldnn.load(model((1, 5, 3, 4)), device="cpu").run(given)


def test_a_size_that_the_layers_cannot_take(device):
    with weldnn.load(model(head=lambda b, y: b.max_pool(y, 2)), device=device) as net:
        with pytest.raises(InputError, match=r"\(1, 5, 1, 1\).*larger than the padded input"):
            net.run(frame(1, 1, 1))
        assert net.run(frame())["out"].shape == (1, 6, 1, 2)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"outputs": ["normd"]}, ModelError, "did you mean 'normed'"),
        ({"outputs": []}, InputError, "names no tensor"),
        ({"keep_fp32": ["mixd"]}, InputError, "did you mean"),
        ({"shapes": (1, 5, 3)}, InputError, "another rank"),
        ({"shapes": (1, 5, -1, 3)}, InputError, "whole numbers"),
        ({"shapes": (1, 7, 3, 3)}, ModelError, "'mix'.*7 channels"),
        ({"tune": True}, InputError, "needs shapes="),
        ({"weights": "random"}, ModelError, "holds its own weights"),
    ],
)
def test_a_bad_argument_to_load_is_explained(arguments, error, message):
    with pytest.raises(error, match=message):
        weldnn.load(model(), device="cpu", **arguments)


def test_auto_says_once_why_it_takes_the_cpu(monkeypatch):
    from weldnn.runtime.gpu import Gpu

    def missing(index):
        raise weldnn.DeviceError("the driver sees no GPU")

    monkeypatch.setattr(Gpu, "get", missing)
    with pytest.warns(RuntimeWarning, match="CPU: the driver sees no GPU") as warned:
        net = weldnn.load(model())
        assert_right(net, frame())
    assert (net.device, len(warned)) == ("cpu", 1)
    with pytest.raises(weldnn.DeviceError):
        weldnn.load(model(), device="cuda")
