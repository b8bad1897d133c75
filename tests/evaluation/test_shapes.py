"""`weldnn eval` on masks, keypoints and oriented boxes, and on results that are arrays."""

import math

import numpy as np
import onnx
import pytest

from tests.evaluation.test_command import accuracy, photos, write
from tests.formats.onnx.models import parse
from weldnn.evaluation.outcome import Outcome
from weldnn.evaluation.scores import agreement

# In a picture of 200 x 100, the one object's box is (40, 20) to (120, 60).
BOX, YOLO_BOX = [40, 20, 80, 40], "0 .4 .4 .4 .4"
WHOLE, MOST = [40, 20, 120, 20, 120, 60, 40, 60], [40, 20, 120, 20, 120, 49, 40, 49]
"""The second overlaps the first by 0.725, which passes five of the ten bars."""


def one_object(layout, *extra, prototypes=False):
    """Writes a model that finds it in any picture, and gives the command line for it."""
    values = [40, 40, 40, 40, 0.9, *extra]
    maps = ", float[n,1,100,100] maps", "channels = ReduceMax<axes = [1]>(x)  maps = Exp(channels)"
    outputs, steps = maps if prototypes else ("", "")
    text = f"""g (float[n,3,100,100] x) => (float[n,{len(values)},1] y{outputs})
        <float[1,{len(values)},1] row = {{{", ".join(map(str, values))}}}, float zero = {{0}},
         int64[3] sizes = {{-1, 1, 1}}> {{
        mean = ReduceMean<axes = [1,2,3]>(x)  each = Reshape(mean, sizes)  none = Mul(each, zero)  y = Add(none, row)
        {steps} }}"""
    onnx.save(parse(text, opset=13), "one.onnx")
    write("set/a.png", (9, 9, 9))
    return f"one.onnx set --layout {layout} --fit stretch -p fp32 --json"


def coco(*annotations):
    listed = [{"image_id": 1, "category_id": 1, "bbox": BOX} | one for one in annotations]
    images, categories = [{"id": 1, "file_name": "a.png"}], [{"id": 1, "name": "thing"}]
    write("set/_annotations.coco.json", {"images": images, "annotations": listed, "categories": categories})


def figures(prefix, mean, at_half=1):
    return pytest.approx({"map": 1, "map50": 1, f"{prefix}_map": mean, f"{prefix}_map50": at_half})


def run_lengths(rows):
    mask = np.zeros((100, 200), int)
    mask[20 : 20 + rows, 40:120] = 1
    changes = np.flatnonzero(np.diff(mask.T.ravel())) + 1
    return {"size": [100, 200], "counts": np.diff(changes, prepend=0, append=mask.size).tolist()}


@pytest.mark.parametrize(("outline", "share"), [([WHOLE], 1), ([MOST], 0.5), (MOST, 0.5), (run_lengths(29), 0.5)])
def test_masks_against_cocos_polygons_and_run_lengths(evaluate, outline, share):
    line = one_object("yolov8", 1, prototypes=True)
    coco({"segmentation": outline})
    assert accuracy(evaluate(line)) == figures("mask", share)


def test_masks_against_yolos_polygons_where_one_object_has_only_a_box(evaluate):
    line = one_object("yolov8", 1, prototypes=True)
    write("set/b.png", (9, 9, 9))
    write("set/a.txt", YOLO_BOX)
    done = evaluate(line)
    assert accuracy(done).keys() == {"map", "map50"} and "nothing to compare a detection's mask with" in done.err
    write("set/b.txt", "0 .2 .2 .6 .2 .6 .6 .36 .6 .2 .4")  # A tenth is cut off.
    assert 0.75 < accuracy(evaluate(line))["mask_map"] < 0.95


def test_a_mask_of_another_size_than_its_picture_is_refused(evaluate):
    line = one_object("yolov8", 1, prototypes=True)
    coco({"segmentation": {"size": [2, 2], "counts": [1, 2]}})
    assert "do not add up" in evaluate(line).err
    coco({"segmentation": {"size": [2, 2], "counts": [1, 3]}})
    assert (done := evaluate(line)).status == 1 and "a.png was labelled at another size" in done.err


def test_keypoints(evaluate):
    """With two points each has a sigma of 1/2, so one that is d away has a similarity of exp(-d² / 2 area)."""
    line = one_object("yolov8-pose", 30, 30, 0.9, 50, 50, 0.1)
    away = math.sqrt(-2 * 900 * math.log(0.72))
    coco({"keypoints": [60 + away, 30, 2, 0, 0, 0], "area": 900})
    assert accuracy(evaluate(line)) == figures("keypoint", 0.5)
    coco({"keypoints": [60, 30, 2]})
    assert "has 1 keypoints, and the model gives 2" in evaluate(line).err
    for points, share in (".3 .3 2 .5 .5 1", 1), (".3 .3 0 0", 1), (".9 .9 2 .5 .5 0", 0):
        write("set/a.txt", f"{YOLO_BOX} {points}")
        assert accuracy(evaluate(line)) == figures("keypoint", share, share)


def test_oriented_boxes_overlap_as_polygons(evaluate):
    line = one_object("yolov8-obb", math.pi / 4)
    reach = 0.2 * math.sqrt(2)
    near, far = 0.4 - reach, 0.4 + reach
    write("set/a.txt", f"0 .4 {near} {far} .4 .4 {far} {near} .4")
    assert accuracy(evaluate(line)) == figures("oriented", 1)
    write("set/a.txt", f"0 {near} {near} {far} {near} {far} {far} {near} {far}")  # Its enclosing box is twice it.
    assert accuracy(evaluate(line))["oriented_map"] <= 0.1


@pytest.mark.parametrize(
    ("model", "prefix"),
    [(("yolov8", 1), "mask"), (("yolov8-pose", 30, 30, 0.9), "keypoint"), (("yolov8-obb", 1), "oriented")],
)
def test_agreement_has_them_too(evaluate, model, prefix):
    done = evaluate(one_object(*model, prototypes=prefix == "mask"), "-p", "fp16")
    assert done.records[1]["agreement"] == figures(prefix, 1)


@pytest.mark.parametrize(
    "line", ["colours.onnx --task embed", "brightest.onnx --task enhance", "boxes.onnx --task raw"]
)
def test_arrays_are_compared_by_their_values(evaluate, line):
    photos("set")
    assert evaluate(f"{line} set --json").records[1]["agreement"] == {"similarity": 1}


def test_a_crowd_of_poses_agrees_with_itself():
    def poses(count, best):
        boxes = ([20 * n, 0, 9, 9] for n in range(count))
        return [
            {"category_id": n % 2, "score": best - n / 1000, "bbox": box, "keypoints": [*box[:2], 1]}
            for n, box in enumerate(boxes)
        ]

    results = {"a": poses(50, 0.9), "b": poses(5, 0.5)}
    outcome = Outcome("detections", results, dict.fromkeys(results, (1000, 9)), fields=("keypoints",))
    assert agreement(outcome, outcome) == figures("keypoint", 1)
