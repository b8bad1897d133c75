"""`weldnn eval` on small sets whose figures can be worked out by hand."""

import contextlib
import io
import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from tests.pictures.models import plain
from weldnn.evaluation.outcome import Outcome
from weldnn.evaluation.scores import agreement

DETECT = "boxes.onnx --layout yolov8 --fit stretch --labels boxes.txt -p fp32 --json"
# The model's two boxes in a picture of 200 x 100, as COCO and as YOLO write them.
CAT, DOG = [20, 20, 80, 20], [120, 40, 40, 40]
CAT_LINE, DOG_LINE = "0 0.3 0.3 0.4 0.2", "1 0.7 0.6 0.2 0.4"
# The surest cat is false and the next is true, so cats get 1/2. The one dog is found.
PHOTOS = {"a": (250, 0, 0), "b": (200, 100, 0), "c": (0, 0, 0)}
RIGHT = {"map": pytest.approx(0.75), "map50": pytest.approx(0.75)}


def write(path, content):
    (path := Path(path)).parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, tuple):
        Image.fromarray(plain(content, 100, 200)).save(path, "PNG")
    else:
        path.write_text(content if isinstance(content, str) else json.dumps(content), encoding="utf-8", newline="")


def photos(folder):
    for name, colour in PHOTOS.items():
        write(f"{folder}/{name}.png", colour)


def coco():
    return {
        "images": [{"id": n, "file_name": f"{name}.png", "width": 200, "height": 100} for n, name in enumerate(PHOTOS)],
        "annotations": [
            {"id": 0, "image_id": 1, "category_id": 17, "bbox": CAT},
            {"id": 0, "image_id": 1, "category_id": 3, "bbox": DOG},
        ],
        "categories": [{"id": 0, "name": "animals"}, {"id": 17, "name": "cat"}, {"id": 3, "name": "Dog"}],
    }


def accuracy(done):
    assert done.status == 0, done.err
    return done.records[0]["accuracy"]


def sorted_colours():
    for name, colour in {
        "Red/1": (250, 0, 0),
        "Red/x/2": (0, 250, 9),
        "blue/1": (0, 0, 9),
        "blue/2": (0, 0, 99),
    }.items():
        write(f"set/{name}.png", colour)


def test_precisions_side_by_side(evaluate, cpu_or_gpu):
    sorted_colours()
    done = evaluate("colours.onnx set --labels colours.txt -p fp16,fp32 --json", device=cpu_or_gpu)
    assert [row["precision"] for row in done.records] == ["fp32", "fp16"] and "matched by name" in done.err
    for row in done.records:
        assert row["accuracy"] == {"top1": 0.75, "top5": 1} and row["agreement"] == {"top1": 1, "top5": 1}
        assert row["pictures"] == 4 and row["pictures_per_second"] > 0
    assert ("says nothing about fp16" in done.err) == (cpu_or_gpu == "cpu")


def test_the_table_gives_the_change_and_a_bad_photo_is_reported_once(evaluate):
    sorted_colours()
    write("set/blue/bad.jpg", "text")
    done = evaluate("colours.onnx set --labels colours.txt")
    assert done.status == 1 and done.err.count("bad.jpg") == 1 and done.out.startswith("4 pictures on cpu")
    assert done.out.splitlines()[-1].split()[:6] == ["fp16", "75.00", "(+0.00)", "100.00", "(+0.00)", "100.00"]


def test_imagenets_file_names_and_a_wrong_assumption(evaluate):
    for name, colour in {"n00000003_c": (9, 0, 0), "n00000001_12": (0, 9, 0), "val_7_n00000002": (0, 0, 9)}.items():
        write(f"set/{name}.JPEG", colour)
    done = evaluate("colours.onnx set -p fp32 --json")
    assert accuracy(done)["top1"] == 0 and "assuming --match order" in done.err and "almost nothing" in done.err
    write("synsets.txt", "n00000003 red\nn00000001 green, verdant\nn00000002 blue\n")
    assert accuracy(evaluate("colours.onnx set -p fp32 --json --labels synsets.txt"))["top1"] == 1


@pytest.mark.parametrize(
    ("line", "figures"),
    [
        ("colours.onnx", {"top1": 1, "top5": 1}),
        ("brightest.onnx --task segment", {"pixels": 1}),
        ("boxes.onnx --layout yolov8", {"map": pytest.approx(1), "map50": pytest.approx(1)}),
    ],
)
def test_without_labels_fp32_is_the_reference(evaluate, line, figures):
    photos("set")
    done = evaluate(f"{line} set -p fp16 --json")
    assert [(row["precision"], row["agreement"]) for row in done.records] == [("fp32", figures), ("fp16", figures)]
    assert "no labels" in done.err and "accuracy" not in done.records[0]


def test_agreement_falls_with_what_differs():
    def between(kind, ours, theirs):
        sizes = dict.fromkeys("ab", (200, 100))
        return agreement(*(Outcome(kind, dict(zip("ab", one, strict=True)), sizes) for one in (ours, theirs)))

    def cat(score, left=20):
        return {"category_id": 0, "score": score, "bbox": [left, *CAT[1:]]}

    assert between("classes", [[1, 2], [2, 1]], [[1, 2], [1, 2]]) == {"top1": 0.5, "top5": 1}
    assert between("segments", np.array([[0, 1], [1, 1]]), np.ones((2, 2))) == {"pixels": 0.75}
    assert between("values", np.array([[3, 3], [np.nan, 4]]), np.array([[3, 4], [3, 4]])) == {"similarity": 0.4}
    # An overlap of 71/89 passes six of the ten bars. A score that slips under 0.25 costs nothing.
    moved = between("detections", [[cat(0.2, 29)], []], [[cat(0.3)], [cat(0.1)]])
    assert moved == {"map": pytest.approx(0.6), "map50": pytest.approx(1)}


def test_coco_json_as_tools_write_it(evaluate):
    photos("set/2024")
    write("set/2023/b.png", (0, 0, 0))
    labels = coco()
    for image, name in zip(labels["images"], ["C:\\data\\a.png", "../2024/b.png", "c.png"], strict=True):
        image |= {"id": f"{image['id']}", "file_name": name}
    labels["images"].append({"id": 9, "file_name": "gone.png"})
    labels["annotations"][0] |= {"bbox": list(map(str, CAT)), "segmentation": [], "iscrowd": None}
    write("set/_annotations.coco.json", "\ufeff" + json.dumps(labels))
    done = evaluate(f"{DETECT} set")
    assert accuracy(done) == RIGHT and done.records[0]["pictures"] == 3
    assert "1 of its images are not there" in done.err and "1 of the pictures are not in it" in done.err


def test_a_crowd_excuses_what_is_found_in_it(evaluate):
    photos("set")
    labels = coco()
    labels["annotations"].append({"image_id": 0, "category_id": 17, "bbox": [0, 0, 200, 100], "iscrowd": 1})
    write("labels.json", labels)
    assert accuracy(evaluate(f"{DETECT} set -a labels.json"))["map"] == pytest.approx(1)


def test_a_photo_that_was_labelled_at_another_size_is_a_fault(evaluate):
    photos("set")
    labels = coco()
    labels["images"][0] |= {"width": 100, "height": 200}
    write("labels.json", labels)
    done = evaluate(f"{DETECT} set -a labels.json")
    assert done.status == 1 and "a.png was labelled before its EXIF rotation" in done.err
    assert done.records[0]["pictures"] == 2


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda c: c.pop("categories"), 'no list of "categories"'),
        (lambda c: c["annotations"][1].pop("bbox"), "annotations[1] has no 'bbox'"),
        (lambda c: c["annotations"][1].update(bbox=[1, 2, -3, 4]), "annotations[1]: bbox"),
        (lambda c: c["annotations"][0].update(category_id=5), "no category has the id 5"),
        (lambda c: c["annotations"][0].update(image_id=5), "no image has the id 5"),
        (lambda c: c["images"][2].update(id=0), "images[2]: an earlier image"),
        (lambda c: c["annotations"].clear(), "no object is labelled"),
        (lambda c: [one.update(file_name="z.png") for one in c["images"]], "none of its 3 images"),
    ],
)
def test_faults_in_coco_json(evaluate, change, message):
    photos("set")
    change(labels := coco())
    write("labels.json", labels)
    done = evaluate(f"{DETECT} set -a labels.json")
    assert done.status == 1 and "labels.json" in done.err and message in done.err.splitlines()[-1]


@pytest.mark.parametrize(
    ("pictures", "arguments", "files"),
    [
        ("set", "set", {"set/b.txt": f"\ufeff{CAT_LINE}\r\n\r\n1.0\t7e-1  .6 0.2 0.4 \r\n"}),
        ("set", "set -a texts", {"texts/b.txt": f"{CAT_LINE}\n1 .6 .4 .8 .4 .8 .8 .6 .8"}),
        ("set/images/val", "set/images/val", {"set/labels/val/b.txt": f"{CAT_LINE}\n{DOG_LINE}"}),
        ("set/val/images", "set/val", {"set/val/labels/b.txt": f"{CAT_LINE}\n{DOG_LINE}"}),
        ("set", "set", {"set/b.txt": f"1{CAT_LINE[1:]}\n0{DOG_LINE[1:]}", "set/classes.txt": "dog\r\ncat\r\n\r\n"}),
        (
            "set/val/images",
            "set/val/images",
            {"set/val/labels/b.txt": f"2{CAT_LINE[1:]}\n{DOG_LINE}", "set/data.yaml": "names: {0: no, 1: dog, 2: cat}"},
        ),
    ],
)
def test_yolo_labels_as_tools_write_them(evaluate, pictures, arguments, files):
    photos(pictures)
    for name, text in files.items():
        write(name, text)
    done = evaluate(f"{DETECT} {arguments}")
    assert accuracy(done) == RIGHT and "2 of the pictures have no .txt file" in done.err


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("0 60 30 80 20", "60 is not a share"),
        ("0 0.3 0.3 0.4 0.2 0.9", "6 numbers are not"),
        ("0 0,3 0,3 0,4 0,2", "'0,3'"),
        ("cat 0.3 0.3 0.4 0.2", "'cat'"),
        ("-1 0.3 0.3 0.4 0.2", "the class -1"),
        ("0 0.3 nan 0.4 0.2", "nan is not a share"),
    ],
)
def test_faults_in_yolo_labels(evaluate, line, message):
    photos("set")
    write("set/b.txt", f"{DOG_LINE}\n{line}")
    last = (done := evaluate(f"{DETECT} set")).err.splitlines()[-1]
    assert done.status == 1 and "set/b.txt, line 2: " in last and message in last


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("colours.onnx set/a.png", "is not a folder"),
        ("colours.onnx set -p fp64", "'fp64' is none of"),
        ("colours.onnx set --match luck", "'luck' is none of"),
        ("colours.onnx set --match order", "no labels were found"),
        ("colours.onnx set -a set", "--annotations is for detectors"),
        ("colours.onnx .", "loose.png is in no class's folder"),
        (f"{DETECT} set -a gone", "gone: No such file"),
        (f"{DETECT} set -a set", "has no labels for the pictures"),
        (f"{DETECT} set -a boxes.txt", "neither COCO's"),
    ],
)
def test_wrong_usage(evaluate, line, message):
    photos("set")
    write("loose.png", (0, 0, 0))
    assert (done := evaluate(line)).status == 1 and message in done.err.splitlines()[-1]


def test_the_figure_is_that_of_pycocotools_on_the_records_of_run(evaluate, command, data):
    """The labels are the model's own boxes, shaken and thinned."""
    from pycocotools.coco import COCO
    from pycocotools.cocoeval import COCOeval

    model = data / "trained/darknet/yolo-fastest-1.1"
    given = f"{model}.cfg", data / "images", "-w", f"{model}.weights", "--json"
    records = command("run --device cpu --threshold 0.001", *given).records
    found, random = [], np.random.default_rng(0)
    for image, record in enumerate(records):
        for one in record["detections"][:100]:
            box = [*one["box"][:2], *np.subtract(one["box"][2:], one["box"][:2]).tolist()]
            found.append({"image_id": image, "category_id": one["class"], "score": one["score"], "bbox": box})
    shaken = [one | {"bbox": (one["bbox"] * random.uniform(0.9, 1.1, 4)).tolist()} for one in found[::3]]
    labels = {
        "images": [{"id": n, "file_name": record["input"]} for n, record in enumerate(records)],
        "annotations": [one | {"id": n, "iscrowd": 0, "area": 1} for n, one in enumerate(shaken, 1)],
        "categories": [{"id": n, "name": f"kind {n}"} for n in range(80)],
    }
    write("labels.json", labels)
    with contextlib.redirect_stdout(io.StringIO()):
        reference = COCOeval(truth := COCO("labels.json"), truth.loadRes(found), "bbox")
        reference.evaluate(), reference.accumulate(), reference.summarize()
    figures = accuracy(evaluate("-p fp32 -a labels.json", *given))
    assert list(figures.values()) == pytest.approx(reference.stats[:2]) and 0.1 < figures["map"] < 0.9
