"""Each head gives one known box in the picture's own pixels, and nothing is guessed silently."""

import numpy as np
import onnx
import pytest

from tests.formats.onnx.models import parse
from tests.pictures.models import CELLS, SIZE, giving, noise, plain
from weldnn import Builder, InputError, ModelError
from weldnn.graph.ops.quantize import Quantize
from weldnn.pictures.model import Model
from weldnn.pictures.tasks import task_of
from weldnn.vision import Classifier, Detector, Preprocessing

PICTURE = plain(0, 96, 384)
"""Letterboxed, it is a third as large and starts at row 16."""
LETTERBOX = Preprocessing(fit="letterbox")
CORNERS, CENTRED, IN_PICTURE = [30, 20, 70, 44], [50, 32, 40, 24], [90, 12, 210, 84]
FRACTIONS, SCORES = np.array(SIZE[::-1] * 2), [0.1, 0, 0.9]
NAMES = {0: "a", 1: "b", 2: "c"}
N, CELL = len(CELLS), 7


def rows(count, *row, fill=0.0):
    """Only row 7 holds anything."""
    array = np.full((1, count, len(np.hstack(row))), fill, float)
    array[0, CELL] = np.hstack(row)
    return array


def by_cell(*row):
    return rows(N, *row).transpose(0, 2, 1)


def stated(task="detect", **more):
    return {"task": task, "names": NAMES} | more


def logit(p):
    return np.log(np.divide(p, np.subtract(1, p)))


def joined(axis):
    return lambda b, **parts: {
        "y": b.concat([b.map("sigmoid", x) if n == "logits" else x for n, x in parts.items()], axis)
    }


def decoding(b, y):
    return {"y": b.concat([b.slice(y, 2, 0, 2), b.map("exp", b.slice(y, 2, 2, 4)), b.slice(y, 2, 4, None)], 2)}


LOGITS = [-9, -9, logit(0.9)]
LISTS = {"boxes": rows(9, CORNERS), "scores": rows(9, 0.9)[..., 0], "labels": rows(9, 2)[..., 0].astype(int)}
OFFSETS = np.divide(CENTRED[:2], 8) - CELLS[CELL, :2], np.log(np.divide(CENTRED[2:], 8))
HEADS = {
    "yolov8": lambda: giving(SIZE, stated(), y=by_cell(CENTRED, SCORES)),
    "yolov8 transposed": lambda: giving(SIZE, stated(), y=rows(N, CENTRED, SCORES)),
    "yolov8 by its steps": lambda: giving(SIZE, None, joined(2), box=rows(N, CENTRED), logits=rows(N, LOGITS, fill=-9)),
    "end2end": lambda: giving(SIZE, stated(end2end=True), y=rows(N, CORNERS, 0.9, 2)),
    "end2end after NMS": lambda: giving(SIZE, stated(args={"nms": True}), y=rows(300, CORNERS, 0.9, 2)),
    "end2end by its shape": lambda: giving(SIZE, y=rows(300, CORNERS, 0.9, 2)),
    "yolox": lambda: giving(SIZE, y=rows(N, *OFFSETS, 1, SCORES)),
    "yolox-decoded": lambda: giving(SIZE, None, decoding, y=rows(N, CENTRED[:2], np.log(CENTRED[2:]), 1, SCORES)),
    "yolov6": lambda: giving(
        SIZE,
        None,
        lambda b, box, p: {"y": b.concat([box, np.ones((1, N, 1)), p], 2)},
        box=rows(N, CENTRED),
        p=rows(N, SCORES),
    ),
    "yolo-nas": lambda: giving(
        SIZE,
        None,
        lambda b, box, p: {"0": box, "1": b.map("sigmoid", p)},
        box=rows(N, CORNERS),
        p=rows(N, LOGITS, fill=-9),
    ),
    "detr": lambda: giving(
        SIZE,
        logits=rows(100, np.log([0.02, 0.02, 0.9, 0.06]) - [0, 0, 0, 20]) + np.array([0, 0, 0, 20]),
        pred_boxes=rows(100, CENTRED / FRACTIONS),
        last_hidden_state=np.zeros((1, 101, 8)),
    ),
    "rt-detr": lambda: giving(SIZE, logits=rows(300, LOGITS, fill=-9), pred_boxes=rows(300, CENTRED / FRACTIONS)),
    "rt-detr ranked": lambda: giving(SIZE, stated(head="RTDETRDecoder"), y=rows(300, CENTRED / FRACTIONS, 0.9, 2)),
    "rt-detr unranked": lambda: giving(SIZE, stated(), y=rows(300, CENTRED / FRACTIONS, SCORES)),
    "nms": lambda: giving(SIZE, **LISTS),
    "nms without a batch": lambda: giving(SIZE, **{str(n): x[0] for n, x in enumerate(LISTS.values())}),
    "nms with a count": lambda: giving(
        SIZE, num_dets=np.array([[8]]), **LISTS | {"scores": LISTS["scores"] + np.eye(9)[8]}
    ),
    "nms with scores beside": lambda: giving(SIZE, dets=rows(9, CORNERS, 0.9), labels=LISTS["labels"]),
    "tf-ssd": lambda: giving(
        SIZE,
        detection_boxes=rows(9, (CORNERS / FRACTIONS)[[1, 0, 3, 2]]),
        detection_classes=LISTS["labels"] * 1.0,
        detection_scores=LISTS["scores"],
        num_detections=[9.0],
    ),
    "yolov7": lambda: giving(SIZE, output=rows(9, 0, CORNERS, 2, 0.9)[0]),
}


def one(found):
    assert (found.classes.tolist(), found.candidates) == ([2], 1)
    np.testing.assert_allclose(found.scores, [0.9], atol=1e-5)
    np.testing.assert_allclose(found.boxes, [IN_PICTURE], atol=1e-3)


@pytest.mark.parametrize("name", HEADS)
def test_the_head_is_recognised_and_its_box_found(name):
    graph = HEADS[name]()
    assert task_of(Model(graph, None, None, None)) == "detect"
    with Detector(graph, preprocessing=LETTERBOX, device="cpu") as detector:
        assert detector.layout == name.split()[0]
        one(found := detector(PICTURE))
    assert found.keypoints is found.corners is found.masks is None


@pytest.mark.parametrize("name", ["rt-detr", "tf-ssd"])
def test_the_kernels_decode_it_too(kernel_device, name):
    with Detector(HEADS[name](), preprocessing=LETTERBOX, device=kernel_device) as detector:
        one(detector(PICTURE))


def test_lists_with_a_row_for_each_cell_get_nms():
    lists = {name: np.repeat(x[:, CELL : CELL + 1], N, 1) for name, x in LISTS.items()}
    with Detector(giving(SIZE, **lists), device="cpu") as detector:
        assert len(detector(PICTURE)) == 1


POINTS = np.array([[40, 30, 0.8], [200, 10, 0.1]])
POSES = {
    "yolov8": lambda: giving(SIZE, stated("pose", kpt_shape=[2, 3]), y=by_cell(CENTRED, SCORES, POINTS.ravel())),
    "steps": lambda: giving(
        SIZE,
        None,
        joined(1),
        box=by_cell(CENTRED),
        logits=by_cell(np.add(LOGITS, 9)) - 9,
        points=by_cell(POINTS.ravel()),
    ),
    "end2end": lambda: giving(SIZE, stated("pose", kpt_shape=[2, 3]), y=rows(300, CORNERS, 0.9, 2, POINTS.ravel())),
    "torchvision": lambda: giving(
        SIZE,
        **{n: x[0] for n, x in LISTS.items()},
        keypoints=np.tile(POINTS, (9, 1, 1)),
        keypoints_scores=np.ones((9, 2)),
    ),
}


@pytest.mark.parametrize("name", POSES)
def test_keypoints_are_in_the_picture(device, name):
    if device != "cpu" and name != "yolov8":
        pytest.skip("the kernels are the same")
    with Detector(POSES[name](), device=device) as detector:
        one(found := detector(PICTURE))
    np.testing.assert_allclose(found.keypoints, [[[120, 42, 0.8], [384, 0, 0.1]]], atol=1e-4)


def test_oriented_boxes_are_suppressed_as_they_lie(device):
    """Two bars that cross have one upright box. A third lies on the first, and a fourth too but has another class."""
    y, turn = np.zeros((1, 8, N)), np.arctan2(3, 4)
    bars = (0, 0.9, turn), (0, 0.8, -turn), (0, 0.7, turn + 0.02), (1, 0.6, turn)
    for cell, (kind, score, angle) in enumerate(bars):
        y[0, :, cell] = 60, 32, 40, 5, *np.eye(3)[kind] * score, angle
    with Detector(giving(SIZE, stated("obb"), y=y), device=device) as detector:
        found = detector(PICTURE)
    np.testing.assert_allclose(found.scores, [0.9, 0.8, 0.6])
    quad = (np.array([[14.5, 14], [17.5, 10], [-14.5, -14], [-17.5, -10]]) + np.array([60, 16])) * 3
    np.testing.assert_allclose(found.corners[0], quad, atol=1e-3)
    np.testing.assert_allclose(found.boxes[:2], [[*quad.min(0), *quad.max(0)]] * 2, atol=1e-3)


def test_yunet_gives_opencvs_face_and_landmarks(data):
    cv2, model = pytest.importorskip("cv2"), data / "trained/onnx/yunet_2023mar_int8.onnx"
    picture = cv2.resize(cv2.imread(str(data / "images/astronaut.png")), (640, 640))
    (face,) = cv2.FaceDetectorYN.create(str(model), "", (640, 640), 0.6).detect(picture)[1]
    with Detector(model, threshold=0.6, device="cpu") as detector:
        found = detector(picture[..., ::-1])
    assert found.labels == ["face"] and found.scores[0] == pytest.approx(face[14], abs=0.02)
    np.testing.assert_allclose(found.boxes[0], [*face[:2], *face[:2] + face[2:4]], atol=3)
    np.testing.assert_allclose(found.keypoints[0], face[4:14].reshape(5, 2), atol=3)


OWN_NMS = """g (float[3,8,8] x) => (float[n,4] boxes, int64[n] labels, float[n] scores, float[n,1,8,8] masks)
    <float[3,4] corners = {0, 0, 4, 4, 2, 2, 8, 6, 1, 3, 5, 8}, int64[3] kinds = {1, 2, 3}, int64[2] sides = {1, 2},
     float half = {0.1}, int64[1] one = {1}> {
    means = ReduceMean<keepdims=0>(x, sides)  likely = Greater(means, half)  planes = Unsqueeze(x, one)
    boxes = Compress<axis=0>(corners, likely)  labels = Compress(kinds, likely)  scores = Compress(means, likely)
    masks = Compress<axis=0>(planes, likely) }"""


@pytest.mark.parametrize("declared", [True, False])
def test_lists_whose_length_depends_on_the_picture(fast_device, declared):
    """As torchvision exports them. Each channel that is bright enough is a detection, and its own mask."""
    model, picture = parse(OWN_NMS), plain((0, 0, 204), 16, 16)
    for output in () if declared else model.graph.output:
        output.type.tensor_type.ClearField("shape")
    picture[:8, :, 0] = 255
    with Detector(model, batch=2, device=fast_device) as detector:
        found, nothing = detector([picture, plain(0)])
    assert (found.labels, len(nothing), len(nothing.masks)) == (["3", "1"], 0, 0)
    np.testing.assert_allclose(found.boxes, [[2, 6, 10, 16], [0, 0, 8, 8]])
    np.testing.assert_array_equal(found.masks, [picture[..., 2] > 0, picture[..., 0] > 0])


def test_inputs_that_only_describe_the_picture_are_filled_in():
    model = parse("""g (float[b,3,8,16] images, int64[b,2] orig_target_sizes, int64[b,h,w] pixel_mask)
        => (int64[b,1] labels, float[b,1,4] boxes, float[b,1] scores) <int64[3] shape = {-1, 1, 4},
            int64[2] column = {-1, 1}, float[4] part = {0.25, 0.25, 0.5, 1}, int64[2] sides = {1, 2}> {
        twice = Concat<axis=1>(orig_target_sizes, orig_target_sizes)  sized = Cast<to=1>(twice)  flat = Mul(sized, part)
        boxes = Reshape(flat, shape)  least = ReduceMin(pixel_mask, sides)  labels = Reshape(least, column)
        scores = Cast<to=1>(labels) }""")
    with Detector(model, batch=2, device="cpu") as detector:
        found = detector([plain(0, 40, 100)] * 2)[1]
    assert (found.boxes.tolist(), found.classes.tolist()) == ([[25, 10, 50, 40]], [1])


@pytest.mark.parametrize("classes", [["c"], [2], ["2", "b"], "c"])
def test_only_the_listed_classes_are_kept(classes):
    y = by_cell(CENTRED, SCORES)
    y[0, :, 0] = 20, 30, 9, 9, 0.95, 0, 0.5
    with Detector(giving(SIZE, stated(), y=y), classes=classes, device="cpu") as detector:
        one(detector(PICTURE))


@pytest.mark.parametrize(
    ("classes", "message"), [(["cc"], "no class 'cc'; did you mean 'c'"), ([3], "no class 3"), ([], "no class")]
)
def test_a_class_that_the_model_lacks_is_named(classes, message):
    with pytest.raises(InputError, match=message):
        Detector(HEADS["yolov8"](), classes=classes, device="cpu")


def test_classes_beyond_the_labels_get_a_warning():
    with (
        Detector(HEADS["nms"](), labels=["a", "b"], device="cpu") as detector,
        pytest.warns(RuntimeWarning, match="beyond its 2"),
    ):
        assert detector(PICTURE).labels == ["2"]


@pytest.mark.parametrize(
    ("outputs", "message"),
    [
        ({"y": by_cell(CENTRED, 0.9, POINTS.ravel())}, "score of 200, .* --layout yolov8-pose"),
        ({"y": by_cell(CENTRED, np.add(LOGITS, 7)) - 9}, "score of -9, .* may lack its sigmoid"),
        ({"y": rows(N, CENTRED, 1, SCORES)}, "make no sense: .* --layout yolox-decoded"),
        ({"y": rows(300, CENTRED / FRACTIONS, 0.9, 2)}, "make no sense: .* --layout rt-detr"),
        ({"y": rows(300, CORNERS, 0.9, 0.5)}, "make no sense"),
        ({"scores": rows(50, SCORES), "boxes": rows(50, CORNERS)}, "make no sense: .* --layout yolo-nas"),
        ({"y": np.zeros((1, 56, N))}, "give --layout yolov8 or yolov8-pose"),
        ({"logits": rows(50, LOGITS), "pred_boxes": rows(50, CORNERS)}, "give --layout detr or rt-detr"),
    ],
)
def test_a_doubtful_reading_is_refused_with_its_remedy(outputs, message):
    with pytest.raises(ModelError, match=message), Detector(giving(SIZE, **outputs), device="cpu") as detector:
        detector(PICTURE)


def network(make, channels=3, name="y"):
    b = Builder()
    x = b.input("x", (1, channels, 16, 16))

    def conv(count, x=x):
        return b.conv(x, np.ones((count, channels, 1, 1)), np.ones(count))

    return b.build({name: make(b, x, conv)})


@pytest.mark.parametrize(("widths", "task"), [((4, 1, 3), "detect"), ((3, 32), None)], ids=["YOLOX", "NanoDet"])
def test_a_row_for_each_cell_is_not_enough_for_yolox(widths, task):
    b = Builder()
    x = b.input("x", (1, 3, *SIZE))
    maps = [b.concat([b.conv(x, np.ones((n, 3, 1, 1)), stride=stride) for n in widths]) for stride in (8, 16, 32)]
    model = Model(
        b.build({"y": b.transpose(b.concat([b.flatten(y, 2) for y in maps], 2), (0, 2, 1))}), None, None, None
    )
    if task:
        assert task_of(model) == task
    else:
        with pytest.raises(ModelError, match="cannot tell"):
            task_of(model)


def vector(b, conv, count):
    return b.flatten(b.global_pool(conv(count)))


def dense(b, conv, count):
    return b.linear(vector(b, conv, 4), np.ones((count, 4)), np.ones(count))


@pytest.mark.parametrize(
    ("make", "name", "task"),
    [
        (lambda b, x, conv: dense(b, conv, 1000), "y", "classify"),
        (lambda b, x, conv: dense(b, conv, 512), "logits", "classify"),
        (lambda b, x, conv: b.softmax(dense(b, conv, 512)), "y", "classify"),
        (lambda b, x, conv: dense(b, conv, 512), "y", "classify or embed"),
        (lambda b, x, conv: dense(b, conv, 100), "embedding", "embed"),
        (lambda b, x, conv: vector(b, conv, 512), "y", "embed"),
        (lambda b, x, conv: (y := dense(b, conv, 10)) / b.map("sqrt", b.reduce(y * y, "sum", [1])), "y", "embed"),
        (lambda b, x, conv: conv(21), "y", "segment"),
        (lambda b, x, conv: b.softmax(conv(3), 1), "y", "segment"),
        (lambda b, x, conv: b.map("sigmoid", conv(1)), "y", "segment"),
        (lambda b, x, conv: conv(1), "y", "segment or map"),
        (lambda b, x, conv: conv(17), "y", "segment or map"),
        (lambda b, x, conv: b.activation(conv(1), "relu"), "y", "map"),
        (lambda b, x, conv: b.reshape(conv(1), (1, 16, 16)), "predicted_depth", "map"),
        (lambda b, x, conv: conv(3), "y", "segment or enhance"),
        (lambda b, x, conv: b.map("sigmoid", conv(3)), "y", "segment or enhance"),
        (lambda b, x, conv: b.map("tanh", conv(3)), "y", "enhance"),
        (lambda b, x, conv: x - conv(3), "y", "enhance"),
        (lambda b, x, conv: b.resize(conv(3), scales=(2, 2)), "y", "enhance"),
        (lambda b, x, conv: b.reshape(conv(2), (1, 2, 2, 2, 64)), "y", " raw"),
    ],
)
def test_the_task_is_shown_by_the_model_or_refused(make, name, task):
    model = Model(network(make, name=name), None, None, None)
    if " " in task:
        with pytest.raises(ModelError, match=f"give --task {task.strip()}$"):
            task_of(model)
    else:
        assert task_of(model) == task


@pytest.mark.parametrize(
    "tail",
    [
        lambda b, y: b.reshape(b.cast(b.cast(b.softmax(y), np.float16), np.float32), (1, 3, 1, 1)),
        lambda b, y: b.map("exp", y) / b.reduce(b.map("exp", y), "sum", [1]),
        lambda b, y: b.apply(Quantize(np.dtype(np.int8)), b.softmax(y), np.float32(1 / 256), np.float32(-128)),
        lambda b, y: y,
    ],
    ids=["cast", "spelled out", "quantised", "logits"],
)
def test_softmax_is_applied_once(tail):
    graph = giving(8, None, lambda b, y: {"y": tail(b, y)}, y=np.log([[0.2, 0.7, 0.1]]))
    with Classifier(graph, device="cpu") as classifier:
        np.testing.assert_allclose(classifier(noise(8, 8, 3)).scores, [0.7, 0.2, 0.1], atol=0.003)


def test_an_export_of_a_free_size_gets_as_little_padding_as_in_ultralytics(tmp_path):
    """Its box is as large as its input."""
    model = parse("""g (float[b,3,h,w] x) => (float[b,1,6] y) <float[1] zero = {0}, float[2] rest = {1, 0},
        int64[2] turned = {3, 2}, int64[3] shape = {1, 1, 6}, float[2] start = {0, 0}> {
        sizes = Shape(x)  sides = Gather(sizes, turned)  end = Cast<to=1>(sides)  mean = ReduceMean<keepdims=0>(x)
        row = Concat<axis=0>(start, end, rest)  none = Mul(mean, zero)  moved = Add(row, none)
        y = Reshape(moved, shape) }""")
    onnx.helper.set_model_props(model, {"task": "detect", "imgsz": "[64, 64]", "stride": "32", "end2end": "True"})
    with Detector(model, batch=4, device="cpu") as detector:
        assert detector.batch == 1 and detector([plain(0, 20, 64), plain(0, 99, 99)])[1].boxes.tolist() == [
            [0, 0, 99, 99]
        ]
        assert {key[1:] for key in detector._net._programs._recent._held} == {((32,), (64,)), ((64,), (64,))}
