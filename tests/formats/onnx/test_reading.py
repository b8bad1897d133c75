"""Whole models: their structure, their files, and what is refused."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

import weldnn
from tests.formats.onnx.models import agrees, assert_close, normal, one_node, parse, run, run_onnxruntime
from weldnn.formats.onnx import layers, read
from weldnn.formats.source import Source
from weldnn.graph.trace import specialize

X = np.float32([1, -2])


def refusal(model):
    with pytest.raises(weldnn.ModelError) as caught:
        weldnn.load(model, device="cpu")
    return str(caught.value)


def test_one_error_lists_everything_unsupported_though_sizes_are_free():
    model = parse(
        """g (float[n,3,h,w] x, string[1] words) => (float[] y) {
            a = STFT(x)
            b = Relu<slope = 2.0>(a)
            c = GridSample<mode = "lanczos">(b, b)
            d = Cast<to = 19>(c)
            e = com.example.Fancy(d)
            f = MaxPool(e)
            g = Softmax<axis = 1.5>(f)
            h = Conv(g)
            i = Sigmoid(h)
            y = Add(i, ghost)
        }""",
        domains=["com.example"],
    )
    assert [line.removeprefix("<ModelProto>: ") for line in refusal(model).splitlines()] == [
        "input 'words': element type string is not supported",
        "node 'a' (STFT): this operator is not supported",
        "node 'b' (Relu): attribute 'slope' is not supported",
        "node 'c' (GridSample): attribute 'mode': 'lanczos' is not supported, only nearest, linear, cubic, bilinear, "
        "bicubic",
        "node 'd' (Cast): attribute 'to': element type float8e5m2 is not supported",
        "node 'e' (com.example.Fancy): this operator is not supported",
        "node 'f' (MaxPool): its attribute 'kernel_shape' is missing",
        "node 'g' (Softmax): attribute 'axis': it must be of type int, not float",
        "node 'h' (Conv): its input 'w' is missing",
        "node 'y' (Add): nothing before it computes 'ghost'",
    ]


def test_an_opset_from_the_future_is_refused():
    assert "opset 99 is not supported" in refusal(parse("g (float[2] x) => (float[2] y) { y = Relu(x) }", 99))


def test_names_specs_metadata_and_layers():
    model = parse(
        """g (float[batch,?,2] x, float[2] w) => (float[batch,?,2] y) <float[2] w = {3, 4}> {
            product = Mul(x, w)
            y = Relu(product)
        }"""
    )
    helper.set_model_props(model, {"names": "cat, dog"})
    net = weldnn.load(model, device="cpu")
    assert [(spec.name, spec.shape) for spec in (*net.inputs, *net.outputs)] == [(n, ("batch", None, 2)) for n in "xy"]
    assert net.metadata == {"names": "cat, dog"}
    inner = weldnn.load(model, device="cpu", outputs=["product", "w"]).run(X[None, None])
    assert {name: array.ravel().tolist() for name, array in inner.items()} == {"product": [3, -8], "w": [3, 4]}
    listed = [(layer.name, layer.type, layer.outputs, len(layer.blobs)) for layer in layers(model)]
    assert listed == [("product", "NaryEltwise", ("product",), 1), ("y", "ReLU", ("y",), 0)]


def test_nodes_out_of_order_are_read_and_a_cycle_is_refused():
    assert run(parse("g (float[2] x) => (float[2] y) { y = Neg(a) a = Relu(x) }"), X)[0].tolist() == [-1, 0]
    assert "nothing before it computes 'a'" in refusal(
        parse("g (float[2] x) => (float[2] y) { y = Neg(a) a = Abs(y) }")
    )


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64", "bool", "int8", "uint16", "int64", "uint64"])
def test_tensors_that_list_their_values(dtype):
    values = np.array([0, 1, -2, 100]).astype(dtype)
    tensor = helper.make_tensor("w", helper.np_dtype_to_tensor_dtype(values.dtype), [4], values)
    assert not tensor.raw_data
    assert_close(run(*one_node("Constant", value=tensor)), [values], 0)


def test_shape_arithmetic_folds_away_at_every_size():
    model = parse(
        """g (float[n,c,h,w] x) => (float[n,m] y) <int64 zero = {0}, int64[1] axes = {0}, int64[1] rest = {-1}> {
            shape = Shape(x)
            n = Gather(shape, zero)
            first = Unsqueeze(n, axes)
            target = Concat<axis = 0>(first, rest)
            y = Reshape(x, target)
        }"""
    )
    for shape in (2, 3, 4, 5), (1, 2, 3, 3), (0, 2, 3, 3):
        assert len(specialize(read(model), {"x": shape}).nodes) == (shape[0] > 0)
        assert run(model, normal(*shape))[0].shape == (shape[0], np.prod(shape[1:]))


def test_if_follows_a_shape_or_the_data():
    model = parse(
        """g (float[n] x, bool flag) => (float[n] y) <int64 two = {2}> {
            size = Size(x)
            long = Greater(size, two)
            y = If(long) <
                then_branch = t () => (float[n] a) <float scale = {10}> { a = Mul(x, scale) },
                else_branch = e () => (float[n] b) {
                    b = If(flag) <
                        then_branch = tt () => (float[n] c) { c = Neg(x) },
                        else_branch = ee () => (float[n] d) { d = Identity(x) }
                    >
                }
            >
        }"""
    )
    for size, flag in (3, False), (2, True), (2, False):
        agrees(model, {"x": normal(size), "flag": np.array(flag)})
    model.graph.node[2].attribute[0].g.node[0].op_type = "Unknown"
    assert "node 'a' (Unknown)" in refusal(model)


FUNCTIONS = """
g (float[2] x) => (float[2] y, float[2] z) {
    y = local.Twice<slope = 0.5>(x)
    z = local.Leak(x)
}
<domain: "local", opset_import: ["" : 17, "local" : 1]>
Twice <slope> (x) => (y) {
    t = local.Leak<amount: float = @slope>(x)
    y = local.Leak<amount: float = @slope>(t)
}
<domain: "local", opset_import: ["" : 17, "local" : 1]>
Leak <amount: float = 0.25> (x, floor) => (y) {
    t = LeakyRelu<alpha: float = @amount>(x)
    y = Clip(t, floor)
}"""


def test_local_functions_pass_attributes_defaults_and_absent_inputs():
    model = parse(FUNCTIONS.replace("0.5", "0.125"), domains=["local"])
    assert [y.tolist() for y in run(model, X)] == [[1, -2 / 64], [1, -0.5]]


def test_a_function_that_calls_itself_is_refused():
    model = parse(FUNCTIONS.replace("Clip(t, floor)", "local.Twice(t)"), domains=["local"])
    assert "node 'y/t/y' (local.Twice): the function calls itself" in refusal(model)


def test_calls_of_functions_are_limited(monkeypatch):
    monkeypatch.setattr("weldnn.formats.onnx.nodes.MAX_CALLS", 3)
    assert "more than 3 calls" in refusal(parse(FUNCTIONS, domains=["local"]))


def test_names_that_are_not_utf8():
    data = parse("g (float[2] in_) => (float[2] out_) { out_ = Neg(in_) }").SerializeToString().replace(b"_", b"\xe9")
    results = weldnn.load(data, device="cpu").run({r"in\xe9": X})
    assert results[r"out\xe9"].tolist() == [-1, 2]


def test_a_half_precision_model(fast_device):
    model = parse(
        """g (float16[1,8,6,6] x, float16[8,8,3,3] w, float16[8] s) => (float16[1,8,4,4] y) {
            a = Conv(x, w, s)
            b = InstanceNormalization(a, s, s)
            y = HardSwish(b)
        }"""
    )
    feeds = {
        name: normal(*shape, dtype=np.float16) for name, shape in [("x", (1, 8, 6, 6)), ("w", (8, 8, 3, 3)), ("s", [8])]
    }
    assert_close(run(model, feeds, fast_device), run_onnxruntime(model, feeds), 4e-3)


def test_a_common_model_is_read_without_importing_onnx_and_it_still_imports_afterwards(tmp_path):
    onnx.save(one_node("Conv", normal(1, 2, 3, 3), normal(2, 2, 1, 1))[0], tmp_path / "m.onnx")
    script = """if True:
        import sys, weldnn
        weldnn.load("m.onnx", device="cpu")
        assert "onnx" not in sys.modules
        import onnx
        model = onnx.load("m.onnx")
        assert isinstance(model.graph, onnx.GraphProto)
        weldnn.load(model, device="cpu")
    """
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(os.path.abspath(path) for path in sys.path)}
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env=environment, check=True)


def test_every_truncation_of_a_file_is_a_model_error():
    data = one_node("Conv", normal(1, 2, 3, 3), normal(2, 2, 1, 1))[0].SerializeToString()
    for length in range(1, len(data)):
        with pytest.raises(weldnn.ModelError, match=r"^cut\.onnx: "):
            read(Source("cut.onnx", data[:length]))


def test_a_tensor_of_the_wrong_length_is_named():
    model, _ = one_node("Add", X, X)
    model.graph.initializer[0].dims[0] = 3
    assert "tensor 'x1': it holds 8 bytes, and float32[3] takes 12" in refusal(model)


def external_model(path, location, **entries):
    """Saves `x + w`, where w is in another file."""
    model, _ = one_node("Add", X, X)
    weights = model.graph.initializer[0]
    weights.ClearField("raw_data")
    weights.data_location = TensorProto.EXTERNAL
    for key, value in {"location": location, **entries}.items():
        weights.external_data.add(key=key, value=str(value))
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(model.SerializeToString())
    return path


def test_external_data_as_onnx_saves_it(tmp_path, monkeypatch):
    model, feeds = one_node("Conv", normal(1, 2, 3, 3), normal(2, 2, 1, 1), normal(2))
    wanted = run(model, feeds)
    onnx.save(model, tmp_path / "m.onnx", save_as_external_data=True, location="m.data", size_threshold=0)
    monkeypatch.chdir(tmp_path)
    assert_close(run("m.onnx", feeds), wanted, 0)
    assert "load the model by its path" in refusal(Path("m.onnx").read_bytes())


def test_external_data_in_a_hugging_face_cache(tmp_path):
    external_model(tmp_path / "blobs" / "1f", "model.onnx_data")
    (tmp_path / "blobs" / "2e").write_bytes(X.tobytes())
    snapshot = tmp_path / "snapshots" / "main"
    snapshot.mkdir(parents=True)
    (snapshot / "model.onnx").symlink_to("../../blobs/1f")
    (snapshot / "model.onnx_data").symlink_to("../../blobs/2e")
    assert run(snapshot / "model.onnx", X)[0].tolist() == [2, -4]


@pytest.mark.parametrize("location", ["../other.bin", "..\\other.bin", "{}/other.bin", "link.bin", "up/other.bin"])
def test_external_data_outside_the_folder_is_refused(tmp_path, location):
    (tmp_path / "other.bin").write_bytes(X.tobytes())
    path = external_model(tmp_path / "model" / "m.onnx", location.format(tmp_path))
    (path.parent / "link.bin").symlink_to(tmp_path / "other.bin")
    (path.parent / "up").symlink_to(tmp_path)
    assert "is outside the model's folder" in refusal(path)


@pytest.mark.parametrize(
    ("location", "entries", "cause"),
    [
        ("absent.bin", {}, "'absent.bin' is missing"),
        (".", {}, "must be a file"),
        ("w.bin", {"offset": 4}, "past the end of 'w.bin'"),
        ("w.bin", {"offset": -4}, "not a position"),
        ("w.bin", {"length": 4}, "it takes 8"),
    ],
)
def test_damaged_external_data_is_named(tmp_path, location, entries, cause):
    (tmp_path / "w.bin").write_bytes(X.tobytes())
    message = refusal(external_model(tmp_path / "m.onnx", location, **entries))
    assert "m.onnx: tensor 'x1'" in message
    assert cause in message
