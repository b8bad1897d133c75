"""Names, metadata, layers of the user's, and files that are unsupported or damaged."""

import ast
import json

import numpy as np
import pytest
from flatbuffers import flexbuffers

import weldnn
from tests.formats.tensorflow.recorded import RECORDED
from tests.formats.tflite.files import Draft, Table, described, ints
from weldnn import ModelError, formats, vision


def one_step(type="RELU", options=None, custom=None, **tensor):
    draft = Draft()
    y = draft.step(type, [draft.input((1, 3), **tensor)], [draft.tensor((1, 3), name="y")], options, custom)
    return draft, y


def test_free_sizes_and_names_that_repeat():
    draft = Draft()
    x = draft.input((1, 1, 3), shape_signature=ints([-1, -1, 3]))
    outputs = [draft.step(type, [x], [draft.tensor((1, 1, 3), name="y")]) for type in ("NEG", "ABS")]
    net = weldnn.load(draft.file(*outputs), device="cpu")
    assert list(map(str, net.inputs)) == ["x: float32[?,?,3]"]
    assert {name: y.sum() for name, y in net.run(np.ones((2, 4, 3))).items()} == {"y": -24, "y_2": 24}


def test_outputs_leave_out_what_they_do_not_need():
    draft, y = one_step("NEG")
    model = draft.file(draft.step("Mine", [y], [draft.tensor((1, 3))]))
    assert weldnn.load(model, device="cpu", outputs=["y"]).run(np.ones((1, 3)))["y"].sum() == -3
    with pytest.raises(ModelError, match="no tensor named 'z'"):
        weldnn.load(model, device="cpu", outputs=["z"])


def test_weights_that_follow_the_flatbuffer():
    draft, w = Draft(), np.float32([1, 2, 3])
    draft.buffers.append(Table("Buffer", offset=1024, size=w.nbytes))
    y = draft.step("MUL", [draft.input((3,)), draft.tensor((3,), buffer=1)], [draft.tensor((3,), name="y")])
    model = draft.file(y).ljust(1024, b"\0") + w.tobytes()
    np.testing.assert_array_equal(weldnn.load(model, device="cpu").run(w)["y"], w * w)
    with pytest.raises(ModelError, match="cut short"):
        formats.read(model[:-1])


def classifier(type, **quantization):
    """Its scores are the picture's mean red, green and blue, as the model gets them."""
    draft = Draft()
    x = draft.input((1, 2, 2, 3), type, **quantization)
    x = draft.step("DEQUANTIZE", [x], [draft.tensor((1, 2, 2, 3))]) if quantization else x
    y = draft.step("MEAN", [x, draft.constant(ints([1, 2]))], [draft.tensor((1, 3))], Table("ReducerOptions"))
    packed = {"labels.txt": "\ufeffrouge\r\nvert é\r\nbleu\r\n"}
    return draft.file(y, metadata=described([100, 0, 50], [100]), packed=packed)


@pytest.mark.parametrize(("type", "quantization"), [("float32", {}), ("int8", {"scale": 0.02, "zero": -20})])
def test_labels_and_normalisation_come_from_the_metadata(type, quantization):
    with vision.Classifier(classifier(type, **quantization), device="cpu") as model:
        found = model(np.full((4, 4, 3), (200, 60, 10), np.uint8))
    powers = np.exp([1, 0.6, -0.4])
    assert found.labels == ["rouge", "vert é", "bleu"]
    np.testing.assert_allclose(found.scores, powers / powers.sum(), atol=1e-5)


def test_an_input_of_uint8_takes_pixels_as_they_are():
    assert list(formats.read(classifier("uint8", scale=1 / 128, zero=128)).metadata) == ["names"]


@pytest.mark.parametrize(("name", "spell"), [("metadata.json", json.dumps), ("temp_meta.txt", repr)])
def test_ultralytics_metadata(name, spell):
    draft, y = one_step()
    metadata = formats.read(draft.file(y, packed={name: spell({"task": "pose", "names": {"0": "cat"}})})).metadata
    assert (metadata["task"], ast.literal_eval(metadata["names"])) == ("pose", {"0": "cat"})


def test_an_archive_may_be_missing_but_not_cut_short():
    model = classifier("float32")
    assert "names" not in formats.read(model[: model.index(b"PK\x03\x04")]).metadata
    with pytest.raises(ModelError, match="archive of labels at its end is cut short"):
        formats.read(model[:-30])


@pytest.mark.parametrize("custom", [bytes(flexbuffers.Dumps({"by": 3, "axes": [1, 2]})), b"\x03"])
def test_a_users_layer_gets_its_options(custom):
    def times(b, x, by=None, axes=None, options=None):
        return x * (by * sum(axes) if by else options[0] ** 2)

    draft, y = one_step("Times", custom=custom)
    weldnn.register_layer("Times", times)
    try:
        assert weldnn.load(draft.file(y), device="cpu").run(np.ones((1, 3)))["y"].tolist() == [[9] * 3]
    finally:
        weldnn.register_layer("Times", None)


@pytest.mark.parametrize(
    ("step", "message"),
    [
        ({"type": "Mine"}, r"node 'y' \(Mine\): this operator is not supported"),
        ({"type": "FlexErf"}, "TensorFlow's own operators"),
        ({"type": "WHILE"}, "control flow is not supported; convert"),
        ({"type": "CONV_2D"}, "its input 1 is missing"),
        ({"type": "ADD", "options": Table("AddOptions")}, "its input 'y' is missing"),
        ({"type": "MaxUnpooling2D", "custom": b"\1"}, "options are too short"),
        ({"type": "TFLite_Detection_PostProcess", "custom": b"\xff" * 9}, "options are damaged"),
        ({"buffer": 9}, "it names buffer 9"),
        ({"shape_signature": ints([1])}, "has shape"),
    ],
)
def test_a_fault_is_named(tmp_path, step, message):
    draft, y = one_step(**step)
    (tmp_path / "m.tflite").write_bytes(draft.file(y))
    with pytest.raises(ModelError, match=f"m.tflite: .*{message}"):
        weldnn.load(tmp_path / "m.tflite", device="cpu")


def test_sizes_are_checked_before_memory_is_taken():
    sparsity = Table("SparsityParameters")
    for more, message in ({}, "holds 4 bytes"), ({"sparsity": sparsity}, "over the limit"):
        draft = Draft()
        huge = draft.tensor((1 << 17, 1 << 17), data=np.float32([1]), **more)
        with pytest.raises(ModelError, match=message):
            weldnn.load(draft.file(draft.step("ADD", [draft.input((1,)), huge], [draft.tensor((1,))])), device="cpu")


def test_a_file_that_is_cut_short_gets_one_line(tmp_path):
    model, path = RECORDED["network.int8"].model, tmp_path / "m.tflite"
    for length in [*range(1, 40, 3), *range(40, len(model) - 16, 211)]:
        path.write_bytes(model[:length])
        with pytest.raises(ModelError, match=r"^[^\n]*m.tflite: [^\n]*(cut short|damaged)[^\n]*$"):
            formats.read(path)
