"""Operators that few vision models use, at the sizes and values that ONNX's own cases leave out."""

import numpy as np
import onnx
import pytest

import weldnn
from tests.formats.onnx.models import agrees, assert_close, normal, one_node, parse, run
from tests.formats.onnx.samples import CHANNELS, SMALL, X

SIGNAL = normal(2, 7, 3, 2)
NODES = {
    "columns that overlap": one_node(
        "Col2Im", normal(2, 18, 12), [7, 6], [3, 2], opset=18, dilations=[1, 2], pads=[1, 2, 0, 1], strides=[2, 2]
    ),
    "columns with gaps": one_node("Col2Im", normal(1, 4, 4), [5, 5], [2, 2], opset=18, strides=[3, 3]),
    "determinants": one_node("Det", np.stack([CHANNELS, CHANNELS * [[1], [0], [1], [1]], np.eye(4)[::-1]]).astype("f")),
    "transform, padded": one_node("DFT", SIGNAL, np.int64(9), opset=17),
    "inverse transform": one_node("DFT", SIGNAL, None, np.int64(2), opset=20, inverse=1),
    "one-sided transform": one_node("DFT", SIGNAL[..., :1], np.int64(6), opset=17, onesided=1),
    "unique rows": one_node("Unique", SMALL.reshape(16, 8)[:, :2].astype(np.int64), axis=0, outputs=4),
    "unique in order": one_node("Unique", SMALL[0, 0].astype(np.int64), sorted=0, outputs=4),
}


@pytest.mark.parametrize("name", NODES)
def test_a_node_agrees_with_onnxruntime(device, name):
    agrees(*NODES[name], device, 2e-5)


@pytest.mark.parametrize("size", [12, 13])
def test_a_one_sided_transform_goes_back_to_real_numbers(size):
    wanted = np.fft.irfft(SIGNAL[..., 0] + 1j * SIGNAL[..., 1], size, 1)[..., None].astype(np.float32)
    assert_close(run(*one_node("DFT", SIGNAL, np.int64(size), onesided=1, inverse=1)), [wanted])


def test_a_singular_matrix_has_no_inverse():
    assert np.isnan(run(*one_node("com.microsoft.Inverse", np.float32([[0, 1], [0, 2]])))[0]).all()


@pytest.mark.parametrize(("opset", "options"), [(15, {"training_mode": 1, "outputs": 3}), (9, {"outputs": 5})])
def test_batch_norm_in_training_mode_takes_the_batchs_statistics(opset, options):
    scale, shift = CHANNELS[:2, :, None, None]
    wanted = (X - X.mean((0, 2, 3), keepdims=True)) / np.sqrt(X.var((0, 2, 3), keepdims=True) + 1e-5) * scale + shift
    assert_close(run(*one_node("BatchNormalization", X, *CHANNELS, opset=opset, **options))[:1], [wanted])


def test_a_sequence_is_mapped(device):
    model = parse("""g (float[2,7] x, float[1] k) => (float[2,7] y) <int64 three = {3}> {
        parts = SplitToSequence<axis=1>(x, three)
        shares = SequenceMap(parts, k) <body = each (float[2,n] p, float[1] by) => (float[2,n] q) {
            s = Softmax(p)  m = Mul(s, by)  q = Add(m, k) }>
        y = ConcatFromSequence<axis=1>(shares) }""")
    agrees(model, {"x": normal(2, 7), "k": np.float32([3])}, device)


def test_unique_after_a_count():
    model = parse("""g (int64[8] x) => (int64[n] y) <int64 one = {1}> {
        large = Greater(x, one)  kept = Compress(x, large)  y = Unique(kept) }""")
    with weldnn.load(model, device="cpu") as net:
        for x in [5, 0, 3, 5, 1, 3, 9, 0], [0] * 8, [2] * 8:
            assert net.run(np.int64(x))["y"].tolist() == sorted({n for n in x if n > 1})


@pytest.mark.parametrize("indices", [[1, 5], [[0, 1], [1, 2]]])
def test_a_sparse_initializer(indices):
    model = parse("g (float[2,3] x) => (float[2,3] y) { y = Add(x, w) }")
    values, places = (
        onnx.numpy_helper.from_array(np.float32([7, 8]), "w"),
        onnx.numpy_helper.from_array(np.int64(indices)),
    )
    model.graph.sparse_initializer.append(onnx.helper.make_sparse_tensor(values, places, [2, 3]))
    assert run(model, np.ones((2, 3)))[0].tolist() == [[1, 8, 1], [1, 1, 9]]
    model.graph.sparse_initializer[0].dims[:] = [1, 2]
    with pytest.raises(weldnn.ModelError, match=r"initializer 'w': its indices do not suit"):
        weldnn.load(model, device="cpu")


PLUG_INS = """g (float[2] x, string[1] text) => (float[2] y, float[2] z) {
    r = Relu(x)  p = vendor.First(r, text)  y = vendor.Second(p)  n = Neg(r)  z = Abs(n) }"""


def test_outputs_leave_out_the_unsupported_nodes_that_they_do_not_need():
    model = parse(PLUG_INS, domains=["vendor"])
    for source in model, model.SerializeToString():
        results = weldnn.load(source, device="cpu", outputs=["z", "r"]).run(np.float32([-1, 2]))
        assert {name: y.tolist() for name, y in results.items()} == {"z": [0, 2], "r": [0, 2]}


@pytest.mark.parametrize(
    ("outputs", "error"),
    [
        (["p"], r"^[^\n]*'text'[^\n]*\n[^\n]*First[^\n]*$"),
        (["rr"], "no tensor named 'rr'; did you mean 'r'"),
        (None, "Second"),
    ],
)
def test_outputs_that_need_an_unsupported_node_name_only_that(outputs, error):
    with pytest.raises(weldnn.ModelError, match=error):
        weldnn.load(parse(PLUG_INS, domains=["vendor"]), device="cpu", outputs=outputs)
