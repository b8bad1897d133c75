"""Ranking, suppression, SSD's detections and the layers that cut boxes out of maps."""

import numpy as np
import pytest

import weldnn
from tests.formats.caffe.models import apply, assert_close, definition, layer, noise, opencv_net, run_opencv
from weldnn.graph.ops.detection import Suppress, TopK


def ranked(row, k, largest):
    """Python's sort is stable in both directions."""
    keys = [(value != value, 0 if value != value else value) for value in row.tolist()]
    return sorted(range(len(row)), key=keys.__getitem__, reverse=largest)[:k]


def awkward(shape, dtype):
    """Many ties, and the type's extremes."""
    rng = np.random.default_rng(0)
    if np.dtype(dtype).kind == "f":
        special = [np.nan, -np.nan, np.inf, -np.inf, 0.0, -0.0, 1e-40, -1e-40]
        values = np.array([*special, *rng.standard_normal(max(shape) // 2)], dtype)
    else:
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
        values = np.array([low, high, 0, 1, *rng.integers(low, high, max(shape) // 2, dtype).tolist()], dtype)
    return rng.choice(values, shape)


@pytest.mark.parametrize(
    ("shape", "axis", "k", "largest", "dtype"),
    [
        ((2, 40, 3), 1, 40, True, np.float32),
        ((2, 40, 3), -2, 7, False, np.float32),
        ((5, 3, 9), 1, 1, True, np.float32),
        ((2, 5000), 1, 70, True, np.float32),
        ((2, 5000), 1, 1500, False, np.float32),
        ((3, 30), 1, 12, True, np.float16),
        ((3000,), 0, 20, False, np.int64),
        ((3, 30), 1, 30, True, np.int64),
        ((3000,), 0, 50, True, np.uint8),
        ((3, 30), 1, 30, False, np.uint64),
    ],
)
def test_top_k_is_a_stable_sort(shape, axis, k, largest, dtype, device):
    x = awkward(shape, dtype)
    values, positions = apply(TopK(axis, k, largest), [x], device, 2)
    expected = np.apply_along_axis(ranked, axis, x, k, largest)
    np.testing.assert_array_equal(positions, expected, strict=True)
    np.testing.assert_array_equal(values, np.take_along_axis(x, expected, axis), strict=True)


def test_top_k_of_equal_values_takes_the_first(device):
    assert apply(TopK(0, 5), [np.full(3000, -np.inf, np.float32)], device, 2)[1].tolist() == [0, 1, 2, 3, 4]


def random_boxes(*shape, seed=0):
    rng = np.random.default_rng(seed)
    corners = rng.random((*shape, 2), np.float32) * 0.7
    return np.concatenate([corners, corners + 0.1 + rng.random((*shape, 2), np.float32) * 0.2], -1)


def greedy(boxes, candidates, op):
    def overlap(a, b):
        width, height = min(a[2], b[2]) - max(a[0], b[0]), min(a[3], b[3]) - max(a[1], b[1])
        areas = (a[2] - a[0]) * (a[3] - a[1]) + (b[2] - b[0]) * (b[3] - b[1])
        return width * height / (areas - width * height) if width > 0 and height > 0 else 0

    kept, threshold, boxes = [], op.overlap, boxes.tolist()
    for i in np.flatnonzero(candidates):
        if len(kept) != op.limit and all(overlap(boxes[i], boxes[j]) <= threshold for j in kept):
            kept.append(i)
            threshold *= op.eta if threshold > 0.5 else 1
    return kept


@pytest.mark.parametrize(
    ("op", "shape"),
    [
        (Suppress(0.3), (2, 2, 30)),
        (Suppress(0.3, limit=4), (2, 30)),
        (Suppress(0.3, limit=0), (30,)),
        (Suppress(0.9, eta=0.9), (60,)),
        (Suppress(0.05), (2, 1300)),
    ],
    ids=repr,
)
def test_suppression_is_greedy(op, shape, device):
    boxes, candidates = random_boxes(*shape), noise(*shape) > -0.5
    boxes[..., 3, :] = boxes[..., 3, ::-1]
    boxes[..., 5, 2:] = boxes[..., 5, :2]
    (kept,) = apply(op, [boxes, candidates], device)
    for row in np.ndindex(shape[:-1]):
        assert np.flatnonzero(kept[row]).tolist() == greedy(boxes[row], candidates[row], op)


def test_an_overlap_equal_to_the_threshold_is_kept(device):
    boxes = np.array([[0, 0, 2, 2], [0, 0, 2, 1], [0, 0, 2, 1.5], [np.nan] * 4], np.float32)
    assert apply(Suppress(0.5), [boxes, np.ones(4, bool)], device)[0].tolist() == [True, True, False, True]


PRIORS, CLASSES = 24, 3
DETECTORS = [
    "code_type: CENTER_SIZE keep_top_k: 12 confidence_threshold: 0.3 nms_param { nms_threshold: 0.2 top_k: 10 }",
    "code_type: CENTER_SIZE keep_top_k: 90 confidence_threshold: 0.6 nms_param { nms_threshold: 0.3 } clip: true",
    "code_type: CORNER keep_top_k: 9 nms_param { nms_threshold: 0.2 } share_location: false background_label_id: 1",
    "code_type: CORNER keep_top_k: 9 nms_param { nms_threshold: 0.2 } variance_encoded_in_target: true",
]


def detector(options, batch=2):
    sets = CLASSES if "share_location: false" in options else 1
    variances = np.tile(np.float32([0.1, 0.1, 0.2, 0.2]), PRIORS)
    feeds = {
        "loc": noise(batch, PRIORS * sets * 4) * (2 if "clip" in options else 0.1),
        "conf": np.random.default_rng(1).random((batch, PRIORS * CLASSES), np.float32),
        "priors": np.stack([random_boxes(PRIORS).ravel(), variances])[None, : 1 if "in_target" in options else 2],
    }
    for name, default in ("share_location", "true"), ("background_label_id", 0):  # OpenCV has no defaults for these.
        options += "" if name in options else f" {name}: {default}"
    options = f"detection_output_param {{ num_classes: {CLASSES} {options} }}"
    return definition({k: x.shape for k, x in feeds.items()}, layer("DetectionOutput", options, " ".join(feeds))), feeds


@pytest.mark.parametrize("options", DETECTORS)
def test_detections_are_opencvs(options):
    text, feeds = detector(options)
    expected = run_opencv(opencv_net(text), feeds, ["y"])[0]
    assert_close(weldnn.load(text, device="cpu").run(feeds)["y"], expected, 1e-6)


@pytest.mark.parametrize("options", DETECTORS)
def test_detections_by_kernels_are_the_cpus(options, kernel_device):
    text, feeds = detector(options)
    results, expected = (weldnn.load(text, device=d).run(feeds)["y"] for d in (kernel_device, "cpu"))
    assert_close(results, expected, 1e-6)


def test_detections_are_packed_and_the_rest_is_zero(device):
    text, feeds = detector("code_type: CORNER_SIZE keep_top_k: 2 confidence_threshold: 0.5", batch=3)
    feeds["priors"][0, 0, :8] = [0, 0, 0.5, 0.25, 0.6, 0.6, 1, 1]
    feeds["loc"][:], feeds["conf"][:] = 1, 0.5
    feeds["conf"][1, :CLASSES] = [0.9, np.nan, 0.8]
    feeds["conf"][2, CLASSES : 2 * CLASSES] = [0, 0.6, 0.7]
    rows = weldnn.load(text, device=device).run(feeds)["y"]
    box = [0.64, 0.64, 1.08, 1.08]
    expected = [[1, 2, 0.8, 0.05, 0.025, 0.6, 0.3], [2, 2, 0.7, *box], [2, 1, 0.6, *box], *[[0] * 7] * 3]
    np.testing.assert_allclose(rows, [[expected]], atol=1e-6)


def test_without_keep_top_k_no_detection_is_lost():
    text, feeds = detector("nms_param { nms_threshold: 1 }", batch=1)
    net = weldnn.load(text, device="cpu")
    scores = feeds["conf"].reshape(PRIORS, CLASSES)[:, 1:]
    np.testing.assert_array_equal(np.sort(net.run(feeds)["y"][0, 0, :, 2]), np.sort(scores.ravel()))
    assert net.run(feeds | {"loc": feeds["loc"][:0], "conf": feeds["conf"][:0]})["y"].shape == (1, 1, 0, 7)


def cutter(type, options, x, boxes):
    feeds = {"x": x, "boxes": np.array(boxes, np.float32)}
    return definition({name: array.shape for name, array in feeds.items()}, layer(type, options, "x boxes")), feeds


def roi_pooling():
    boxes = [[0, 0, 0, 27, 21], [1, 3, 5, 17, 15], [1, -9, -7, 6, 40], [0, 9, 9, 4, 4], [0, 50, 50, 70, 60]]
    options = "roi_pooling_param { pooled_h: 3 pooled_w: 7 spatial_scale: 0.5 }"
    return cutter("ROIPooling", options, noise(2, 3, 11, 14), boxes)


def crop_and_resize():
    boxes = [[0, 1, 0.9, 0, 0, 1, 1], [0, 2, 0.8, 0.2, 0.35, 0.7, 0.6], [0, 1, 0.5, 0.9, 0.8, 0.1, 0.3], [0] * 7]
    return cutter("CropAndResize", "crop_and_resize_param { height: 3 width: 4 }", noise(1, 3, 6, 9), [[boxes]])


@pytest.mark.parametrize("make", [roi_pooling, crop_and_resize])
def test_cut_boxes_are_opencvs(make):
    text, feeds = make()
    assert_close(weldnn.load(text, device="cpu").run(feeds)["y"], run_opencv(opencv_net(text), feeds, ["y"])[0], 1e-5)


@pytest.mark.parametrize("make", [roi_pooling, crop_and_resize])
def test_boxes_cut_by_kernels_are_the_cpus_even_when_wild(make, kernel_device):
    text, feeds = make()
    kernels, cpu = (weldnn.load(text, device=d) for d in (kernel_device, "cpu"))
    assert_close(kernels.run(feeds)["y"], cpu.run(feeds)["y"], 1e-5)
    feeds["boxes"][..., :3, -4:] = [[np.nan, -np.inf, np.inf, 1e30], [-3, -3, 0.5, 9], [1e9, 0, 1e9, np.nan]]
    assert_close(kernels.run(feeds)["y"], cpu.run(feeds)["y"], 1e-5)


@pytest.mark.parametrize("make", [roi_pooling, crop_and_resize])
def test_a_box_of_a_missing_picture_is_an_error(make, device):
    text, feeds = make()
    net = weldnn.load(text, device=device)
    for picture in (2, -1, np.nan):
        feeds["boxes"][..., 1, 0] = picture
        with pytest.raises(weldnn.InputError, match="not in the batch"):
            net.run(feeds)
