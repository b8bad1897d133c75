"""Inputs and outputs in bfloat16, and as sequences."""

import ml_dtypes
import numpy as np
import onnx
import pytest

import weldnn
from tests.formats.onnx.models import assert_close, normal, one_node, parse, run, run_onnxruntime
from weldnn import InputError, ModelError
from weldnn import onnxruntime as ort

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)


def convolution(dtype):
    """Its numbers are bfloat16's in either type."""
    arrays = normal(1, 8, 5, 5), normal(8, 8, 3, 3), normal(8)
    model, feeds = one_node("Conv", *(x.astype(BFLOAT16).astype(dtype) for x in arrays), opset=22)
    model.graph.output[0].type.tensor_type.elem_type = model.graph.input[0].type.tensor_type.elem_type
    return model, feeds


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_model_in_bfloat16_rounds_only_its_results(device, precision):
    (model, feeds), (wanted,) = convolution(BFLOAT16), run_onnxruntime(*convolution(np.float32))
    with weldnn.load(model, device=device, precision=precision) as net:
        assert list(map(str, net.inputs + net.outputs)) == ["x0: bfloat16[1,8,5,5]", "y0: bfloat16[1,8,3,3]"]
        y = net.run(feeds)["y0"]
        assert y.dtype == BFLOAT16
        np.testing.assert_allclose(np.float32(y), wanted, rtol=2**-8, atol=1e-5)
        np.testing.assert_array_equal(net.run(np.float32(feeds["x0"]))["y0"], y)


def test_a_cast_to_bfloat16_rounds_to_even(device):
    model = parse("""g (float[6] x) => (float[6] y) <bfloat16[1] two = {16384}> {
        h = Cast<to=16>(x)  d = Mul(h, two)  y = Cast<to=1>(d) }""")
    x = np.float32([1 + 2**-8, 1 + 3 * 2**-8, 1.004, -1e38, np.inf, np.nan])
    np.testing.assert_array_equal(run(model, x, device)[0], np.float32(x.astype(BFLOAT16)) * 2)


def test_an_engine_keeps_bfloat16(cpu_or_gpu, tmp_path):
    model, feeds = convolution(BFLOAT16)
    with weldnn.load(model, device=cpu_or_gpu) as net:
        wanted = net.run(feeds)["y0"]
        net.save(tmp_path / "half.weldnn")
    with weldnn.load(tmp_path / "half.weldnn", device=cpu_or_gpu) as net:
        assert_close([next(net.map([feeds]))["y0"]], [wanted])


def test_a_float32_model_takes_bfloat16():
    model, feeds = convolution(np.float32)
    assert_close(run(model, feeds["x0"].astype(BFLOAT16)), run(model, feeds))


LISTS = parse("""g (seq(float[c,h]) a, seq(float[c,h]) b, float[1] by)
    => (seq(float[c,h]) y, int64 n, seq(float[c,h]) z) {
    y = SequenceMap(a, by) <body = f (float[c,h] p, float[1] k) => (float[c,h] q) { q = Mul(p, k) }>
    n = SequenceLength(a)
    z = Identity(b) }""")
ROWS = parse("""g (float[n,2] x) => (seq(float[2]) rows, seq(float[2]) sums) <int64[1] zero = {0}> {
    rows = SplitToSequence<keepdims=0>(x)
    empty = SequenceEmpty()
    n = SequenceLength(rows)
    sums = Loop(n, "", empty) <body = turn (int64 i, bool c, seq(float[2]) s) => (bool again, seq(float[2]) t) {
        again = Identity(c)  row = Gather(x, i)  twice = Add(row, row)  t = SequenceInsert(s, twice) }> }""")


def assert_same_lists(results, expected):
    for result, wanted in zip(results, expected, strict=True):
        assert type(result) is type(wanted)
        assert_close(*(x if isinstance(x, list) else [x] for x in (result, wanted)))


def lists(first, second):
    items = [normal(2, 3, seed=i) if i % 2 else normal(1, 4, seed=i) for i in range(first + second)]
    return {"a": items[:first], "b": items[first:], "by": np.float32([3])}


def test_sequences_are_lists_of_any_length_and_shapes(cpu_or_gpu, tmp_path):
    with weldnn.load(LISTS, device=cpu_or_gpu) as net:
        assert [spec.is_sequence for spec in net.inputs + net.outputs] == [True, True, False, True, False, True]
        for feeds in lists(2, 1), lists(1, 2), lists(2, 1):
            assert_same_lists(net.run(feeds).values(), run_onnxruntime(LISTS, feeds))
        assert_same_lists(next(net.map([feeds])).values(), run_onnxruntime(LISTS, feeds))
        assert net.run(lists(0, 0)) == {"y": [], "n": 0, "z": []}
        net.save(tmp_path / "lists.weldnn")
    with weldnn.load(tmp_path / "lists.weldnn", device="cpu") as net:
        assert_same_lists(net.run(feeds).values(), run_onnxruntime(LISTS, feeds))


def test_a_sequence_is_made_again_at_each_shape():
    net = weldnn.load(
        parse("g (float[n] x) => (seq(float) y) { m = Neg(x)  y = SequenceConstruct(x, m) }"), device="cpu"
    )
    for x in map(normal, (2, 3, 4)):
        assert_close(net.run(x)["y"], [x, -x])


def test_an_empty_sequence_may_be_all_that_a_model_gives(cpu_or_gpu):
    assert run(parse("g (seq(float) x) => (seq(float) y) { y = Identity(x) }"), [], cpu_or_gpu) == [[]]


def test_what_a_loop_collects_is_a_list(cpu_or_gpu):
    with weldnn.load(ROWS, device=cpu_or_gpu) as net:
        for count in (0, 3, 70) if cpu_or_gpu == "cpu" else (3,):
            x = normal(count, 2)
            assert_same_lists(net.run(x).values(), [list(x), list(2 * x)])


def test_items_may_be_on_the_gpu(gpu):
    model = parse(
        "g (seq(float[2,2]) x) => (seq(float[2]) y) { c = ConcatFromSequence<axis=0>(x)  y = SplitToSequence(c) }"
    )
    x = normal(2, 2)
    with weldnn.load(model, device=gpu) as net:
        items = net.run([ort.OrtValue.ortvalue_from_numpy(x, "cuda"), -x])["y"]
        assert_close([ort.OrtValue.from_dlpack(y).numpy() for y in items], np.split(np.concatenate([x, -x]), 4))


def test_a_session_has_sequences_as_onnxruntime_does():
    theirs = pytest.importorskip("onnxruntime")
    sessions = [
        x.InferenceSession(LISTS.SerializeToString(), providers=["CPUExecutionProvider"]) for x in (ort, theirs)
    ]
    described = [[(x.name, x.type, x.shape) for x in one.get_inputs() + one.get_outputs()] for one in sessions]
    assert described[0] == described[1]
    assert_same_lists(*(one.run(["z", "n", "y"], lists(2, 1)) for one in sessions))
    with pytest.raises(InputError, match=r"input 'a' is tensor\(double\)"):
        sessions[0].run(None, lists(1, 1) | {"a": [np.zeros((2, 2))]})


def test_what_a_sequence_cannot_be():
    net = weldnn.load(LISTS, device="cpu")
    with pytest.raises(InputError, match="input 'a' is a sequence: give a list of arrays, not ndarray"):
        net.run(lists(1, 1) | {"a": normal(2, 2)})
    with pytest.raises(InputError, match="input 'b, item 1' holds <U1 values"):
        net.run(lists(1, 1) | {"b": [normal(2), "x"]})
    with pytest.raises(InputError, match="output 'y' is a sequence, which takes no buffer"):
        net.run(lists(1, 1), out={"y": normal(2)})
    with pytest.raises(InputError, match="input 'a' is a sequence, which is planned for at its first run"):
        weldnn.load(LISTS, device="cpu", shapes={"a": (2, 2)})
    model = parse("g (float[2] x) => (float[2] y) { y = SplitToSequence(x) }")
    with pytest.raises(ModelError, match="output 'y' is a sequence, and the model does not state it as one"):
        weldnn.load(model, device="cpu")
    model.graph.input[0].type.CopyFrom(onnx.helper.make_sequence_type_proto(LISTS.graph.input[0].type))
    with pytest.raises(ModelError, match="its type is sequence of sequence, not a tensor or a sequence of them"):
        weldnn.load(model, device="cpu")
