"""`weldnn run` on photos and folders."""

import json
import os
import re
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import weldnn
from tests.pictures import models


def best(records):
    return [(record["input"], record["classes"][0]["label"]) for record in records if "error" not in record]


def test_the_dog_and_the_car_are_reported_and_drawn(run, data, fast_device):
    model, photo = data / "trained/darknet/yolo-fastest-1.1", data / "images/dog.jpg"
    files = f"{model}.cfg", photo, "--weights", f"{model}.weights", "--labels", data / "labels/coco.names"
    done = run("--json --output out", *files, device=fast_device)
    (record,) = done.records
    assert (done.status, record["saved"], record["width"], record["height"]) == (0, "out/dog.jpg", 768, 576)
    assert "assuming" not in done.err
    changed = np.abs(np.asarray(Image.open("out/dog.jpg"), int) - Image.open(photo)).max(2) > 30
    expected = {"car": [454, 76, 685, 180], "dog": [123, 221, 365, 515]}
    for found, (label, box) in zip(record["detections"][:2], expected.items(), strict=True):
        assert found["label"] == label and found["box"] == pytest.approx(box, abs=2)
        left, top, right, bottom = map(int, found["box"])
        assert changed[bottom - 1 : bottom + 1, left:right].any(0).mean() > 0.9
        assert changed[top + 25 : bottom - 9, left + 9 : left + 30].mean() < 0.05


def test_a_folder_is_walked_in_order_and_copied_with_its_subfolders(run, fast_device):
    Path("photos/notes.txt").write_text("not a photo")
    Path("photos/._red.png").write_text("what macOS leaves")
    done = run("colours.onnx photos --labels colours.txt --json --output out", device=fast_device)
    expected = [("photos/blue.tif", "blue"), ("photos/red.png", "red"), ("photos/more/green.JPG", "green")]
    assert (done.status, best(done.records)) == (0, expected)
    assert [record["saved"] for record in done.records] == ["out/blue.tif", "out/red.png", "out/more/green.JPG"]
    assert [Image.open(record["saved"]).format for record in done.records] == ["TIFF", "PNG", "JPEG"]


def test_linked_folders_are_followed_once_each(run):
    Path("other").mkdir()
    os.rename("photos/red.png", "other/red.png")
    links = {"photos/a": "more", "photos/b.jpg": "../other", "photos/c": "../other", "other/back": "../photos"}
    for name, target in (links | {"photos/self": "self", "photos/unmounted": "../nowhere"}).items():
        Path(name).symlink_to(target)
    done = run("colours.onnx photos photos/more photos/blue.tif --json -o out", Path("photos/blue.tif").absolute())
    names = ["blue.tif", "more/green.JPG", "b.jpg/red.png"]
    assert [record["input"] for record in done.records] == [f"photos/{name}" for name in names]
    assert done.status == 0 and "photos/unmounted: the link leads nowhere" in done.err
    assert Path("out/b.jpg/red.png").is_file()


def test_the_table_and_what_was_assumed(run):
    done = run("colours.onnx photos/red.png --labels colours.txt --top 1")
    assert done.out == f"photos/red.png on cpu\n  red  {1 / (1 + 2 * np.exp(-250 / 255)):.3f}\n"
    assumed, summary = done.err.splitlines()
    assert assumed == "weldnn: assuming --task classify --fit stretch --mean 0 --std 255 --rgb"
    assert re.fullmatch(r"weldnn: 1 picture, 0 faults, [\d.]+ s, [\d,.]+ pictures/s", summary)
    done = run("colours.onnx photos/red.png --top 1 --task classify --fit crop --mean 0,0,50 --std 100 --bgr")
    assert done.out.split()[-2:] == ["2", f"{1 / (1 + 2 * np.exp(-2)):.3f}"] and "assuming" not in done.err


def test_the_table_of_boxes_and_an_engine_as_the_model(run):
    weldnn.load(models.detector("yolov8"), device="cpu").save("boxes.engine")
    Image.fromarray(models.plain(255, *models.SIZE)).save("white.png")
    done = run("boxes.engine white.png photos/blue.tif --threshold 0.7")
    corners, scores, classes, _ = models.expected_boxes("yolov8", 1, 0.7)
    first, *rows, last = done.out.splitlines()
    assert (first, last) == ("white.png on cpu", "photos/blue.tif on cpu: nothing found")
    expected = np.column_stack([classes, scores.round(3), corners.clip(0, [128, 64] * 2).round()])
    np.testing.assert_allclose(np.loadtxt(rows), expected)
    assert "assuming --layout yolov8 --fit letterbox" in done.err


def test_a_segmenter_writes_its_mask(run):
    picture = models.noise(24, 40, 3)
    Image.fromarray(picture).save("noise.png")
    (record,) = run("brightest.onnx noise.png --task segment --json -o out").records
    np.testing.assert_array_equal(Image.open("out/noise.png.mask.png"), picture.argmax(2))
    assert {s["class"]: s["pixels"] for s in record["segments"]} == dict(enumerate(np.bincount(picture.argmax(2).flat)))
    np.testing.assert_array_equal((np.asarray(Image.open("out/noise.png")) != picture).any(2), picture.argmax(2) > 0)


def test_bad_files_are_reported_and_the_rest_go_on(run):
    Image.fromarray(models.noise(99, 99, 3)).save("whole.jpg")
    bad = {
        "empty.jpg": (b"", "the file is empty"),
        "page.png": (b"<html>", "this is not a picture"),
        "cut.jpg": (Path("whole.jpg").read_bytes()[:3000], "cannot decode the picture"),
        "missing.jpg": (None, "No such file"),
    }
    for name, (content, _) in list(bad.items())[:-1]:
        Path(name).write_bytes(content)
    done = run("colours.onnx photos/red.png", *bad, "photos/blue.tif", "--json", "-o", "out")
    assert (done.status, best(done.records)) == (1, [("photos/red.png", "0"), ("photos/blue.tif", "2")])
    for record, (name, (_, reason)) in zip(done.records[1:-1], bad.items(), strict=True):
        assert record["input"] == name and record["error"].startswith(f"{name}: {reason}")
        assert f"weldnn: error: {record['error']}\n" in done.err
    assert sorted(os.listdir("out")) == ["blue.tif", "red.png"]


def test_a_result_that_cannot_be_written_is_reported(run):
    Path("out/red.png").mkdir(parents=True)
    done = run("colours.onnx photos --json -o out")
    assert done.status == 1 and len(best(done.records)) == 2 and "out/red.png: cannot write" in done.err
    assert sorted(os.listdir("out")) == ["blue.tif", "more", "red.png"]


@pytest.mark.parametrize("name", ["a b é.png", os.fsdecode(b"caf\xe9.png"), "no-suffix"])
def test_any_file_name(run, name):
    os.rename("photos/red.png", name)
    done = run("colours.onnx -o out --results results.jsonl --json", name)
    assert done.status == 0 and best(done.records)[0][1] == "0" and len(os.listdir("out")) == 1
    assert run("colours.onnx", name).status == 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("photos -o photos", "would overwrite the input photos/blue.tif"),
        ("photos/red.png -o photos/more/..", "would overwrite the input"),
        ("photos/red.png -o linked", "would overwrite the input"),
        ("photos/red.png -o new/../photos", "would overwrite the input"),
        ("link/red.png -o photos", "would overwrite the input"),
        ("photos/red.png link/red.png -o out", "would go to out/red.png"),
        ("photos --labels names.jsonl --results names.jsonl", "would overwrite the input names.jsonl"),
    ],
)
def test_an_input_is_never_overwritten(run, arguments, message):
    Path("linked").symlink_to("photos")
    Path("link").mkdir()
    Path("link/red.png").symlink_to("../photos/red.png")
    Path("names.jsonl").write_text("a\nb\nc\n")
    before = {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}
    assert run(f"colours.onnx {arguments}").refused(message)
    assert before == {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def test_results_go_to_json_lines_or_parquet(run):
    expected = run("colours.onnx photos missing.png --json").records
    assert run("colours.onnx photos missing.png --results all/found.jsonl").out == ""
    assert list(map(json.loads, Path("all/found.jsonl").read_text().splitlines())) == expected
    parquet = pytest.importorskip("pyarrow.parquet")
    run("colours.onnx photos missing.png --results found.parquet")
    assert models.without_nulls(parquet.read_table("found.parquet").to_pylist()) == expected


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("colours.onnx photos --threshold 0.5", "--threshold is for --task detect, and the task is classify"),
        ("colours.onnx photos --task count", "--task 'count' is none of"),
        ("colours.onnx photos --mean red", "--mean 'red' is neither a number nor like"),
        ("colours.onnx photos --std 0", "--std must be"),
        ("colours.onnx photos --labels none.txt", "none.txt: No such file"),
        ("colours.onnx photos --results found.csv", "neither a .jsonl nor a .parquet"),
        ("colours.onnx photos --results pipe.jsonl", "is not an ordinary file"),
        ("colours.onnx photos --results colours.txt/a.jsonl", "cannot write the results"),
        ("colours.onnx photos --resume", "--resume needs the --results"),
        ("colours.onnx photos -o colours.txt", "is not a folder"),
        ("colours.onnx photos --shape 1x3x8x8", "give --size and --batch"),
        ("colours.onnx photos x.npy", "run them apart"),
        ("colours.onnx x.npy --top 1", "--top is for pictures"),
        ("colours.onnx empty", "the folder holds no photos or videos"),
        ("conv.onnx photos", "must take one batch of grey or colour pictures"),
    ],
)
def test_wrong_arguments_get_one_line(run, arguments, message):
    Path("empty").mkdir()
    os.mkfifo("pipe.jsonl")
    assert run(arguments).refused(message)


@pytest.mark.parametrize("decoder", ["auto", "cpu"])
def test_many_groups_of_jpegs_keep_their_order_around_bad_files(run, gpu, decoder, monkeypatch):
    monkeypatch.setattr("weldnn.pictures.runner._DECODED_AT_ONCE", 4)
    classes = np.random.default_rng(0).integers(0, 3, 30).tolist()
    Path("many").mkdir()
    for index, kind in enumerate(classes):
        picture = Image.fromarray(models.plain(np.eye(3)[kind] * 200, 16 + index))
        picture.save(f"many/{index:02}.jpg", progressive=index % 7 == 3)
    Path("many/12.jpg").write_bytes(Path("many/12.jpg").read_bytes()[:-30])
    done = run(f"colours.onnx many --json --batch 4 --decoder {decoder}", device=gpu)
    records = done.records
    assert done.status == 1 and "many/12.jpg" in records.pop(12)["error"]
    found = [(record["height"] - 16, record["classes"][0]["class"]) for record in records]
    assert found == [pair for pair in enumerate(classes) if pair[0] != 12]
