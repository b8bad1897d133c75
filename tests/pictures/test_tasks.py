"""Classifying, detecting and segmenting, against plain NumPy and OpenCV."""

import numpy as np
import pytest

import weldnn
from tests.formats.darknet.files import cfg, opencv4, weights
from tests.pictures import models
from tests.pictures.models import colour_classifier, identity, noise, plain
from weldnn import Builder, InputError, ModelError
from weldnn.vision import Classifier, Detector, Preprocessing, Segmenter

COLOURS = ["red", "green", "blue"]
LETTERBOX = Preprocessing(fit="letterbox", mean=0, std=255, bgr=False)


def softmax(colour):
    return np.exp(np.divide(colour, 255)) / np.exp(np.divide(colour, 255)).sum()


@pytest.mark.parametrize("has_softmax", [False, True])
def test_classes_come_best_first_with_their_probabilities(device, has_softmax):
    with Classifier(colour_classifier(softmax=has_softmax), labels=COLOURS, top=2, device=device) as classifier:
        found = classifier(plain((10, 250, 90)))
    assert (found.labels, found.classes.tolist()) == (["green", "blue"], [1, 2])
    np.testing.assert_allclose(found.scores, softmax((10, 250, 90))[1:], rtol=1e-5)


@pytest.mark.parametrize("declared", [None, 1])
def test_each_picture_of_a_list_an_array_or_a_stream_gets_its_own_result(fast_device, declared):
    colours = noise(23, 3)
    stack = np.stack([plain(colour) for colour in colours])
    mixed = [plain(colour, 24 + index % 2 * 16) for index, colour in enumerate(colours)]
    with Classifier(colour_classifier(declared), batch=4, device=fast_device) as classifier:
        assert classifier.batch == 4
        one, none, some, rest = classifier.map([stack[0], [], stack[1:10], iter(mixed[10:])])
        assert none == classifier([]) == classifier(stack[:0]) == []
        for results in classifier(stack), classifier(list(stack)), classifier(iter(mixed)), [one, *some, *rest]:
            for colour, found in zip(colours, results, strict=True):
                np.testing.assert_allclose(found.scores, softmax(colour)[found.classes], rtol=1e-5)


def test_map_reads_a_bounded_way_ahead_and_fails_in_turn(fast_device):
    buffer, taken = plain(0), []

    def frames():
        for index in range(9):
            buffer[...] = np.eye(3)[index % 3] * 255
            taken.append(index)
            yield buffer
        yield "missing.jpg"

    with Classifier(colour_classifier(), device=fast_device) as classifier:
        results = classifier.map(frames())
        for index in range(9):
            assert next(results).classes[0] == index % 3 and len(taken) <= index + 3
        with pytest.raises(InputError, match=r"missing\.jpg: No such file"):
            next(results)


def test_a_model_that_would_mix_pictures_gets_one_at_a_time():
    b = Builder()
    graph = b.build({"y": b.reduce(b.input("image", (1, 3, 8, 8)), "mean", [0, 2, 3])})
    with Classifier(graph, batch=4, device="cpu") as classifier:
        assert [found.classes[0] for found in classifier([plain((9, 0, 0)), plain((0, 0, 9))])] == [0, 2]


def assert_boxes(found, expected, scale, shift, size):
    corners, scores, classes, candidates = expected
    assert (found.classes.tolist(), found.candidates) == (classes.tolist(), candidates)
    np.testing.assert_allclose(found.scores, scores, rtol=1e-5)
    np.testing.assert_allclose(found.boxes, ((corners - shift * 2) * scale).clip(0, size[::-1] * 2), atol=1e-3)


@pytest.mark.parametrize("layout", ["darknet", "ssd", "yolox", "yolov5", "yolov8"])
def test_boxes_are_those_of_plain_nms_in_each_pictures_own_pixels(device, layout):
    named = {"layout": layout} if layout == "darknet" else {}
    options = {"labels": COLOURS, "preprocessing": LETTERBOX, "batch": 2, "device": device}
    with Detector(models.detector(layout), **named, **options) as detector:
        assert detector.layout == layout
        results = detector([plain(255, 96, 384), plain(204, 32, 48)])
    places = (1, 3, (0, 16), (96, 384)), (0.8, 0.5, (16, 0), (32, 48))
    for found, (light, *place) in zip(results, places, strict=True):
        corners, scores, classes, candidates = models.expected_boxes(layout, light)
        assert 10 < len(found) < candidates and found.labels == [COLOURS[i] for i in classes]
        assert_boxes(found, (corners, scores, classes + (layout == "ssd"), candidates), *place)


@pytest.mark.parametrize(
    "head", ["[yolo] mask=0,1 anchors=9,9,20,12 num=2", "[region] anchors=1,1,3,2 num=2 coords=4 softmax=1 thresh=0.6"]
)
def test_darknets_own_layers_give_opencvs_boxes(head):
    cv2, picture = opencv4(), noise(32, 48, 3)
    definition = cfg(f"[convolutional] filters=16 size=1 stride=8 activation=linear {head} classes=3", 3, 32, 48)
    stored = weights(np.zeros(16), np.random.default_rng(0).normal(size=48))
    plain_head = definition.replace(b"thresh=0.6", b"").replace(b"classes=3", b"classes=3\nthresh=0")
    net = cv2.dnn.readNetFromDarknet(*(np.frombuffer(file, np.uint8) for file in (plain_head, stored)))
    cv2.dnn.DetectionModel(net)  # It turns off the layer's own suppression.
    net.setInput(cv2.dnn.blobFromImage(picture, 1 / 255))
    rows = net.forward()
    boxes, scores = np.hstack([rows[:, :2] - rows[:, 2:4] / 2, rows[:, 2:4]]) * (48, 32, 48, 32), rows[:, 5:]
    kept = cv2.dnn.NMSBoxesBatched(boxes, scores.max(1), scores.argmax(1), 0.1, 0.45)
    with Detector(definition, stored, threshold=0.1, device="cpu") as detector:
        found = detector(picture)
    assert detector.layout == "darknet" and len(found) > 5 and found.classes.tolist() == scores[kept].argmax(1).tolist()
    np.testing.assert_allclose(found.scores, scores[kept].max(1), atol=1e-5)
    np.testing.assert_allclose(found.boxes[:, :2], boxes[kept, :2].clip(0), atol=1e-3)


def test_a_picture_may_hold_nothing(fast_device):
    with Detector(models.detector("yolov8"), device=fast_device) as detector:
        found = detector(plain(0))
    assert (found.boxes.shape, found.labels, found.candidates) == ((0, 4), [], 0)


def test_more_candidates_than_the_capacity_are_not_lost_silently(fast_device):
    detector = Detector(models.detector("yolov8"), capacity=20, device=fast_device)
    with detector, pytest.warns(RuntimeWarning, match="more than 20 boxes"):
        found = detector(plain(255, *models.SIZE))
    assert_boxes(found, models.expected_boxes("yolov8", 1, most=20), 1, (0, 0), models.SIZE)


def test_scores_that_are_nan_are_not_lost_silently(fast_device):
    b = Builder()
    image = b.input("image", (1, 3, 8, 8))
    detector = Detector(b.build({"y": b.reshape(image / image, (1, 24, 8))}), layout="darknet", device=fast_device)
    with detector, pytest.warns(RuntimeWarning, match="scores are NaN"):
        assert not detector(plain(0))


def test_a_mask_has_its_pictures_size(device):
    pictures = [noise(16, 24, 3).repeat(3, 0).repeat(3, 1), noise(16, 24, 3, seed=1), noise(16, 24, 3, seed=2)]
    with Segmenter(identity(), labels=COLOURS, batch=2, device=device) as segmenter:
        for picture, mask in zip(pictures, segmenter(pictures), strict=True):
            assert mask.dtype == np.uint8
            np.testing.assert_array_equal(mask, picture.argmax(2))


def test_coarse_scores_are_interpolated_and_the_padding_is_cut_off(device):
    cv2, b, picture = pytest.importorskip("cv2"), Builder(), noise(8, 24, 3)
    graph = b.build({"y": b.average_pool(b.input("image", (1, 3, 16, 24)), 4)})
    coarse = np.pad(picture, ((4, 4), (0, 0), (0, 0)), constant_values=114).reshape(4, 4, 6, 4, 3).mean((1, 3))
    with Segmenter(graph, preprocessing=LETTERBOX, device=device) as segmenter:
        np.testing.assert_array_equal(segmenter(picture), cv2.resize(coarse, (24, 16))[4:12].argmax(2))


@pytest.mark.parametrize(
    ("head", "expected"),
    [
        (lambda b, x: b.slice(x, 1, 0, 1) - 0.5, lambda picture: picture[..., 0] > 127),
        (lambda b, x: b.map("sigmoid", b.slice(x, 1, 0, 1) - 0.5), lambda picture: picture[..., 0] > 127),
        (lambda b, x: b.reduce(x, "argmin", [1], keepdims=False), lambda picture: picture.argmin(2)),
    ],
    ids=["logit", "probability", "classes"],
)
def test_other_kinds_of_map(fast_device, head, expected):
    b, picture = Builder(), noise(16, 24, 3)
    with Segmenter(b.build({"y": head(b, b.input("image", (1, 3, 16, 24)))}), device=fast_device) as segmenter:
        np.testing.assert_array_equal(segmenter(picture), expected(picture))


def test_an_engine_brings_its_precision(tmp_path):
    weldnn.load(colour_classifier(), device="cpu", precision="fp16").save(tmp_path / "model.engine")
    with Classifier(tmp_path / "model.engine", device="cpu") as classifier:
        assert classifier._net.precision == "fp16" and classifier(plain((0, 9, 0))).classes[0] == 1


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: Detector(colour_classifier()), ModelError, "do not fit the layout"),
        (lambda: Detector(models.detector("ssd"), layout="yolov8"), ModelError, "do not fit the layout yolov8"),
        (lambda: Detector(models.detector("ssd"), threshold=25), InputError, "threshold must be from 0 to 1"),
        (lambda: Classifier(identity()), ModelError, "is not one score for each class"),
        (lambda: Classifier(models.detector("ssd")), ModelError, "takes one output"),
        (lambda: Classifier(identity((1, 5))), ModelError, "one batch of grey or colour pictures"),
        (lambda: Classifier(colour_classifier(), labels=["one"]), InputError, "1 labels for the model's 3 classes"),
        (lambda: Classifier(colour_classifier(), batch=0), InputError, "batch must be a whole number"),
        (lambda: Segmenter(colour_classifier()), ModelError, "is not a map of classes"),
        (lambda: Segmenter(identity(), preprocessing=Preprocessing(fit="crop")), InputError, "would have no classes"),
    ],
)
def test_what_does_not_suit_the_task_is_refused(make, error, message):
    with pytest.raises(error, match=message):
        make()
