"""What is too large or is no model, and inputs that do not suit, are refused in one line."""

import tracemalloc
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

import weldnn
from tests.net.support import ROOT, doubler
from weldnn import InputError, ModelError
from weldnn.formats.onnx import nodes
from weldnn.graph import builder, trace, types

HUGE = 1 << 20, 1 << 20


def model(layers, shape=(1,), **constants):
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, s) for name, s in (("x", shape), ("y", None)))
    weights = [numpy_helper.from_array(np.array(value), name) for name, value in constants.items()]
    graph = helper.make_graph(layers, "g", [x], [y], weights)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)])


def on_shape(kind, inputs, shape):
    return model([helper.make_node(kind, inputs, ["t"]), helper.make_node("Add", ["x", "t"], ["y"])], s=shape)


def nested(depth):
    proto = model([], c=True)
    graph, name = proto.graph, "y"
    for level in range(depth):
        node, name = graph.node.add(op_type="If", input=["c"], output=[name]), f"y{level}"
        other, graph = (node.attribute.add(name=n, type="GRAPH").g for n in ("else_branch", "then_branch"))
        other.node.add(op_type="Abs", input=["x"], output=[name])
        other.output.add(name=name)
        graph.output.add(name=name)
    graph.node.add(op_type="Neg", input=["x"], output=[name])
    return proto


TOO_LARGE = {
    "an input": (model([helper.make_node("Neg", ["x"], ["y"])], HUGE), None),
    "a result": (on_shape("Expand", ["x", "s"], HUGE), None),
    "a constant": (on_shape("ConstantOfShape", ["s"], HUGE), None),
    "an input's axes": (model([helper.make_node("Neg", ["x"], ["y"])], (1,) * 33), None),
    "a broadcast's axes": (on_shape("Expand", ["x", "s"], (1,) * 33), None),
    "a result's axes": (on_shape("Reshape", ["x", "s"], (1,) * 70), None),
    "darknet": (b"[net]\nwidth=800000\nheight=800000\nchannels=3\n[maxpool]\nsize=1\nstride=1\n", "random"),
    "caffe": (b'input: "x" input_shape { dim: 1 dim: 3 dim: 800000 dim: 800000 }\n'
              b'layer { name: "y" type: "ReLU" bottom: "x" top: "y" }', "random"),
}  # fmt: skip


@pytest.mark.parametrize("name", TOO_LARGE)
def test_a_tensor_over_the_limit_is_refused_before_allocating(fast_device, name):
    def refuse():
        with pytest.raises((ModelError, InputError), match=r"^.* over the limit of (68719476736 elements|32)$"):
            weldnn.load(*TOO_LARGE[name], device=fast_device)

    refuse()  # Imports are not counted.
    tracemalloc.start()
    try:
        refuse()
        assert tracemalloc.get_traced_memory()[1] < 2e6
    finally:
        tracemalloc.stop()


def test_an_array_over_the_limit_is_refused(fast_device):
    with weldnn.load(doubler(), device=fast_device) as net, pytest.raises(InputError, match="over the limit"):
        net.run(np.broadcast_to(np.float32(0), HUGE))


@pytest.mark.parametrize(
    "given",
    [
        model([helper.make_node("Unknown", ["x"], [f"y{i}"]) for i in range(11)]).SerializeToString(),
        b"[net]\nwidth=8\nheight=8\nchannels=3\n" + b"[unknown]\n" * 11,
        b"".join(b'layer { name: "y%d" type: "Unknown" }\n' % i for i in range(11)),
    ],
    ids=["onnx", "darknet", "caffe"],
)
def test_too_many_layers_are_refused_before_any_is_read(monkeypatch, given):
    monkeypatch.setattr(builder, "MAX_NODES", 10)
    with pytest.raises(ModelError, match=r"^<model buffer>: it is over the limit of 10 nodes$"):
        weldnn.load(given, device="cpu")


def test_a_builder_stops_at_the_limit(monkeypatch):
    monkeypatch.setattr(builder, "MAX_NODES", 10)
    x = weldnn.Builder().input("x", (1,))
    for _ in range(10):
        x = -x
    with pytest.raises(ModelError, match="over the limit of 10 nodes"):
        x = -x


@pytest.mark.parametrize("form", [lambda proto: proto, onnx.ModelProto.SerializeToString], ids=["proto", "bytes"])
def test_nesting_is_limited(form):
    assert weldnn.load(form(nested(nodes.MAX_NESTING)), device="cpu").run([2.0])["y"].tolist() == [-2]
    for depth in nodes.MAX_NESTING + 1, 500:
        with pytest.raises(ModelError, match=r"^.*subgraphs are nested .*deep.*$"):
            weldnn.load(form(nested(depth)), device="cpu")


def test_the_manual_states_the_limits():
    page = (ROOT / "docs" / "production.md").read_text(encoding="utf-8")
    assert f"| 2^{trace.MAX_ELEMENTS.bit_length() - 1} |" in page
    for limit in types.MAX_RANK, builder.MAX_NODES, nodes.MAX_NESTING, nodes.MAX_DEPTH, nodes.MAX_CALLS:
        assert f"| {limit:,} |" in page


NO_MODELS = {
    "is empty": b"",
    "HTML page": b'\n<!DOCTYPE html>\n<html lang="en"><head><title>Sign in</title>',
    "Git LFS pointer": b"version https://git-lfs.github.com/spec/v1\noid sha256:4d7a21\nsize 12345\n",
}


@pytest.mark.parametrize("name", ["m.onnx", "m.cfg", "m.prototxt", "m.weldnn"])
@pytest.mark.parametrize("cause", NO_MODELS)
def test_what_is_downloaded_in_a_models_place(command, name, cause):
    Path(name).write_bytes(NO_MODELS[cause])
    for line in f"run {name} x.npy -d cpu", f"build {name} -d cpu -o e", f"inspect {name}":
        done = command(line)
        assert done.refused(cause) and name in done.err, done


@pytest.mark.parametrize(("name", "cause"), [("conv.onnx", "cut short"), ("conv.weldnn", "cut off")])
def test_a_model_that_is_cut_off(command, name, cause):
    weldnn.load("conv.onnx", device="cpu").save("conv.weldnn")
    whole = Path(name).read_bytes()
    Path(name).write_bytes(whole[: len(whole) // 2])
    assert command(f"run {name} x.npy -d cpu").refused(cause)


@pytest.mark.parametrize("name", ["conv.onnx", "conv.weldnn"])
def test_an_input_of_wrong_name_rank_or_layout(command, x, name):
    weldnn.load("conv.onnx", device="cpu").save("conv.weldnn")
    for arrays, cause in [
        ({"image": x}, "no input 'image'"),
        ({"x": x[0]}, "add a batch axis"),
        ({"x": x.transpose(0, 2, 3, 1)}, "channels before height"),
    ]:
        np.savez("given.npz", **arrays)
        assert command(f"run {name} given.npz -d cpu").refused(cause)
