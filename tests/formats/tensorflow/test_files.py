"""Frozen graphs: their outputs, branches, text forms and faults, and the two trained ones."""

import numpy as np
import pytest

import weldnn
from tests.formats.tensorflow.files import WINDOW, Draft, normal, ssd
from tests.formats.tensorflow.recorded import RECORDED, launches
from tests.formats.tensorflow.test_recorded import damaged, survives
from weldnn import ModelError, formats, vision

X = np.float32([[1, -2]])


def run(model, *more, **options):
    return {name: y.tolist() for name, y in weldnn.load(model, *more, device="cpu", **options).run(X).items()}


def test_the_outputs_are_what_nothing_reads():
    draft = Draft()
    draft.node("y", "Identity", "relu:0", "^check")  # Nodes may come in any order.
    draft.node("relu", "Relu", draft.input((-1, 2)))
    draft.node("check", "Assert", draft.node("unknown", "Mine", "x"))
    draft.node("spare", "Neg", X)
    draft.input((1,), "unused")
    draft.node("halves", "Split", np.array(1, np.int32), "x", num_split=2)
    for model in draft.file(), draft.text(), b"\xef\xbb\xbf# a comment\r\n" + draft.text().replace(b"\n", b"\r\n"):
        assert run(model) == {"y": [[1, 0]], "halves": [[1]], "halves:1": [[-2]]}
    draft.node("later", "StatelessWhile", "relu")
    assert run(draft.file(), outputs=["relu:0"]) == {"relu:0": [[1, 0]]}


def branching(choice):
    draft = Draft()
    draft.node("switch", "Switch", draft.input((1, 2)), choice(draft))
    draft.node("y", "Merge", draft.node("infer", "Abs", "switch"), draft.node("train", "RandomThing", "switch:1"))
    return draft.file()


def test_a_branch_that_a_constant_chooses():
    assert run(branching(lambda d: d.node("phase", "PlaceholderWithDefault", np.array(False)))) == {"y": [[1, 2]]}
    with pytest.raises(ModelError, match=r"'switch' \(Switch\): control flow is not supported; convert .* tf2onnx"):
        run(branching(lambda d: d.input((), "phase", bool)))


@pytest.mark.parametrize(
    ("op", "inputs", "attributes", "message"),
    [
        ("Mine", ["x"], {}, r"node 'y' \(Mine\): this operator is not supported"),
        ("StatelessWhile", ["x"], {}, "control flow is not supported"),
        ("ReadVariableOp", ["x"], {}, "not frozen; freeze it with"),
        ("Relu", ["gone"], {}, "there is no node 'gone'"),
        ("Relu", ["x:3"], {}, "output 3 of 'x' is not computed"),
        ("Add", ["x", "y"], {}, "nothing in it is computed"),
        ("Relu", ["x"], {"alpha": 1.0}, "attribute 'alpha' is not supported"),
        ("MaxPool", ["x"], {"ksize": [1, 1, 1, 2], **WINDOW}, "must leave the batch and the channels alone"),
        ("Conv2D", ["x", normal(1, 1, 2, 2)], WINDOW, "not of rank 2"),
    ],
)
def test_a_fault_is_named(tmp_path, op, inputs, attributes, message):
    draft = Draft()
    draft.input((1, 2))
    draft.node("y", op, *inputs, **attributes)
    (tmp_path / "m.pb").write_bytes(draft.file())
    with pytest.raises(ModelError, match=f"m.pb: .*{message}"):
        run(tmp_path / "m.pb")


def test_a_cycle():
    draft = Draft()
    draft.node("y", "Relu", draft.node("a", "Add", draft.input((1, 2)), draft.node("b", "Neg", "a")))
    with pytest.raises(ModelError, match="depends on itself"):
        run(draft.file())


def test_a_saved_model_is_refused_with_the_way_to_convert_it(tmp_path):
    (tmp_path / "saved_model.pb").write_bytes(b"\x08\x01\x12\x00")
    for path in tmp_path, tmp_path / "saved_model.pb":
        with pytest.raises(ModelError, match=r"a SavedModel, not a frozen graph; freeze it with .* tf2onnx"):
            run(path)


def test_a_users_layer():
    draft = Draft()
    draft.node("y", "Sub", draft.node("both", "Scales", draft.input((1, 2)), X, by=3), "both:1")
    weldnn.register_layer("Scales", lambda b, x, w, by: [x * by, x * w])
    try:
        assert run(draft.file()) == {"y": [[2, -10]]}
    finally:
        weldnn.register_layer("Scales", None)


def test_a_file_that_is_cut_short_gets_one_line(tmp_path):
    model, path = RECORDED["network.pb"].model, tmp_path / "m.pb"
    for length in range(1, len(model) - 16, 397):
        path.write_bytes(model[:length])
        with pytest.raises(ModelError, match=r"^[^\n]*m.pb: [^\n]*cut short[^\n]*$"):
            formats.read(path)


def test_a_text_graph_goes_with_its_weights_in_either_order():
    (frozen, text), picture = ssd(), np.arange(90, dtype=np.uint8).reshape(5, 6, 3)
    x = picture[None].astype(np.float32)
    first, second = (
        weldnn.load(*files, device="cpu").run(x)["detection_out"] for files in ((frozen, text), (text, frozen))
    )
    np.testing.assert_array_equal(first, second)
    settings = vision.Preprocessing(size=(5, 6), mean=0, std=1)
    found = vision.Detector(frozen, text, device="cpu", preprocessing=settings)(picture)
    np.testing.assert_allclose(found.scores, first[0, 0, :, 2], atol=1e-6)
    with pytest.raises(ModelError, match=r"control flow .* \.pbtxt"):
        formats.read(frozen)
    with pytest.raises(ModelError, match=r"there is no node .* another \.pb"):
        formats.read(text)
    with pytest.raises(ModelError, match=r">:\d+:\d+ : "):
        formats.read(frozen, text[: text.index(b"FusedBatchNorm")])


def test_seeded_damage_to_a_text_graph(tmp_path):
    draft = Draft()
    draft.graph.ParseFromString(RECORDED["pools.pb"].model)
    text = draft.text()
    assert survives(text, ".pbtxt", tmp_path, {})
    texts = (damaged(text, np.random.default_rng(seed)) for seed in range(25))
    assert False in {survives(one, ".pbtxt", tmp_path, {}) for one in texts}


def test_channels_last_costs_no_launch():
    """The recorded network, whose padding and batch norm must fold, against its twin with channels first."""
    b, z = weldnn.Builder(), normal
    x = b.pad(b.input("x", (1, 3, 8, 8)) * 0.5 + 0.1, [(0, 0), (0, 0), (0, 1), (0, 1)])
    y = b.activation(b.batch_norm(b.conv(x, z(16, 3, 3, 3), stride=2), z(16), z(16) + 9), "clip")
    gated = b.activation(b.conv(y, z(16, 1, 3, 3), padding=1, groups=16), "relu")
    gated *= b.activation(b.conv(b.global_pool(gated), z(16, 16, 1, 1)), "sigmoid")
    y += b.conv(gated, z(16, 16, 3, 3), z(16), padding=1)
    y = b.conv(b.concat([y, b.resize(b.max_pool(y, 2), scales=(2, 2))]), z(8, 32, 1, 1))
    twin = launches(b.build({"y": y, "z": b.linear(b.flatten(y), z(8, 128), z(8))}))
    for name in "network.pb", "network.tflite":
        own = launches(formats.read(RECORDED[name].model))
        assert len(own) <= len(twin)
        assert [w.label for w in own].count("copy") <= [w.label for w in twin].count("copy")


def test_a_dilated_convolution_of_tensorflow_1_is_one_launch():
    draft, rates = Draft(), np.int32([2, 2])
    x = draft.node("spread", "SpaceToBatchND", draft.input((1, 7, 7, 8)), rates, np.int32([[2, 3], [2, 3]]))
    x = draft.node("conv", "DepthwiseConv2dNative", x, normal(3, 3, 8, 1), **WINDOW | {"padding": "VALID"})
    draft.node("y", "Relu", draft.node("gather", "BatchToSpaceND", x, rates, np.int32([[0, 1], [0, 1]])))
    assert [work.names for work in launches(formats.read(draft.file()))] == [("conv", "gather", "y")]


@pytest.mark.parametrize(
    ("name", "factor", "mean", "psnr"), [("ESPCN_x2", 2, 0.4702, 34.31), ("FSRCNN_x3", 3, 0.4696, 31.41)]
)
def test_a_trained_enlarger(data, fast_device, name, factor, mean, psnr):
    cv2 = pytest.importorskip("cv2")
    crop = cv2.imread(str(data / "images" / "chelsea.png"))[:300, :450]
    small = cv2.resize(crop, (450 // factor, 300 // factor), interpolation=cv2.INTER_AREA)
    true, x = (cv2.cvtColor(picture, cv2.COLOR_BGR2YCrCb)[..., 0] / 255 for picture in (crop, small))
    with weldnn.load(data / "trained" / "tensorflow" / f"{name}.pb", device=fast_device) as net:
        y = net.run(x[None, ..., None])["NCHW_output"]
    assert (y.shape, y.mean()) == ((1, 1, 300, 450), pytest.approx(mean, abs=1e-4))
    assert -10 * np.log10(np.square(y - true).mean()) == pytest.approx(psnr, abs=0.01)
