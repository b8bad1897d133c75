"""Each kind of result in records, tables and files."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest
from PIL import Image

import weldnn
from tests.formats.onnx.models import parse
from tests.pictures import models
from tests.pictures.models import SIZE, giving
from tests.pictures.test_enhancer import espcn, whole
from tests.pictures.test_heads import CENTRED, SCORES, by_cell, stated
from tests.pictures.test_pasting import decoded, instances
from weldnn.vision import Detector, RawModel

JOINTS = np.array([[10 + 6 * n, 5 + 3 * n, 0.9 * (n != 16)] for n in range(17)])
VECTOR = np.random.default_rng(0).normal(size=(1, 6)).astype(np.float32)


@pytest.fixture
def result(run):
    """The record of a black picture of the input's size, which Parquet must hold too, and its annotated copy."""
    parquet = pytest.importorskip("pyarrow.parquet")
    Image.fromarray(models.plain(0, *SIZE)).save("black.png")

    def of(graph, options=""):
        weldnn.load(graph, device="cpu").save("model.weldnn")
        done = run(f"model.weldnn missing.png black.png --json -o out --results all.parquet {options}")
        assert done.status == 1 and len(done.records) == 2, done.err
        assert run(f"model.weldnn black.png {options}").out.count("\n") > 1
        record, (_, row) = done.records[1], models.without_nulls(parquet.read_table("all.parquet").to_pylist())
        assert row == record | ({"embedding": VECTOR[0].tolist()} if "embedding" in record else {})
        return record, np.asarray(Image.open("out/black.png"))

    return of


def test_a_pose_is_drawn_as_a_skeleton(result):
    record, drawn = result(giving(SIZE, stated("pose", kpt_shape=[17, 3]), y=by_cell(CENTRED, SCORES, JOINTS.ravel())))
    (found,) = record["detections"]
    assert (found["label"], found["box"], found["keypoints"]) == ("c", [30, 20, 70, 44], JOINTS.tolist())
    assert drawn[47, 94].any() and not drawn[52:, 104:].any()


def test_an_oriented_box_is_drawn_as_it_lies(result):
    record, drawn = result(giving(SIZE, stated("obb"), y=by_cell(CENTRED, SCORES, np.arctan2(3, 4))))
    (found,) = record["detections"]
    np.testing.assert_allclose(found["corners"], [[58.8, 53.6], [73.2, 34.4], [41.2, 10.4], [26.8, 29.6]], atol=1e-3)
    assert found["box"] == [26.8, 10.4, 73.2, 53.6] and drawn[43:46, 65:68].any() and not drawn[50:, 68:].any()


def test_masks_are_run_lengths_and_tint_their_pixels(result):
    record, drawn = result(instances(), "--task segment --classes thing")
    with Detector(instances(), device="cpu") as detector:
        masks = np.asarray(detector("black.png").masks)
    np.testing.assert_array_equal([decoded(one["mask"]) for one in record["detections"]], masks)
    np.testing.assert_array_equal(drawn.any(2)[42:60, 63:125], masks[1, 42:60, 63:125])


def test_an_embedding_keeps_all_its_digits(result):
    np.testing.assert_array_equal(np.float32(result(giving(SIZE, embedding=VECTOR))[0]["embedding"]), VECTOR[0])


def test_a_map_is_saved_as_numbers_and_in_colours(result):
    depth = np.tile(np.arange(128.0), (1, 64, 1))
    record, drawn = result(giving(SIZE, depth=depth))
    assert record["map"] == {"shape": [64, 128], "min": 0, "mean": 63.5, "max": 127}
    np.testing.assert_allclose(np.load("out/black.png.npy"), depth[0])
    assert (np.diff(drawn[0, ::16].sum(1, int)) > 0).all()


def test_the_networks_picture_is_the_copy(result):
    record, drawn = result(espcn(), "--size 32 --margin 4")
    assert record["picture"] == {"width": 256, "height": 128}
    np.testing.assert_allclose(drawn, whole(espcn(), models.plain(0, *SIZE)), atol=0.51)


def test_raw_outputs_come_with_the_way_back(result):
    graph = giving(32, points=[[8.0, 8, 32, 24]], file=np.array([3]))
    record, _ = result(graph, "--task raw --fit letterbox")
    assert record["outputs"] == [
        {"name": "points", "shape": [1, 4], "values": [8, 8, 32, 24]},
        {"name": "file", "shape": [1], "values": [3]},
    ]
    assert (record["scale"], record["offset"], np.load("out/black.png.npz")["file"]) == ([4, 4], [0, -32], 3)
    with RawModel(graph, batch=2, preprocessing=weldnn.vision.Preprocessing(fit="letterbox"), device="cpu") as model:
        found = model(["black.png"] * 2)[1]
    assert found.to_picture(found.outputs["points"]).tolist() == [[32, 0, 128, 64]]


def test_a_doubtful_model_is_refused_unless_an_option_settles_it(run):
    assert run("brightest.onnx photos").refused("give --task segment or enhance")
    assert "segments" in run("brightest.onnx photos --labels colours.txt --json").records[0]


@pytest.fixture
def folder(run):
    """A classifier of any size, as Optimum exports them."""
    Path("model/onnx").mkdir(parents=True)
    text = "g (float[b,c,h,w] x) => (float[b,3] logits) { most = GlobalMaxPool(x)  logits = Flatten(most) }"
    onnx.save(parse(text), "model/onnx/model.onnx")
    config = {"architectures": ["ViTForImageClassification"], "id2label": {"0": "rot", "1": "grün", "2": "blau"}}
    Path("model/config.json").write_text(json.dumps(config, ensure_ascii=False), encoding="utf-8-sig")
    sizes = {"size": {"shortest_edge": 16}, "crop_size": 8, "do_center_crop": True, "resample": 3}
    Path("model/preprocessor_config.json").write_text(
        json.dumps({"image_mean": [0.5] * 3, "image_std": [0.25] * 3} | sizes)
    )


@pytest.mark.parametrize("model", ["model", "model/onnx/model.onnx", "model.weldnn"])
def test_a_hugging_face_folder_gives_its_preprocessing_and_labels(run, folder, model):
    weldnn.load("model", device="cpu").save("model.weldnn")
    picture = models.plain((0, 102, 0), 32, 64)
    picture[:, :16, 0] = 255  # The crop leaves it out.
    Image.fromarray(picture).save("framed.png")
    done = run(f"{model} framed.png --json")
    best = done.records[0]["classes"][0]
    assert (best["label"], "assuming" in done.err) == ("grün", False)
    assert best["score"] == pytest.approx(1 / (1 + 2 * np.exp(-0.4 / 0.25)), abs=1e-4)


@pytest.mark.parametrize("content", ["{", "[]", '{"do_normalize": true}', '{"size": {"height": 8}}', '{"size": -3}'])
def test_a_bad_description_is_named(run, folder, content):
    Path("model/preprocessor_config.json").write_text(content)
    assert run("model photos").refused("cannot understand preprocessor_config.json")


def test_a_folder_without_an_export_is_refused(run):
    assert run("photos photos").refused("the folder has no model.onnx; export it to ONNX")
