"""Trained networks: agreement with onnxruntime, and the results known for the sample photos."""

import functools

import numpy as np
import pytest

import weldnn
from tests.formats.onnx.models import assert_close, run_onnxruntime

cv2 = pytest.importorskip("cv2")

BICYCLE, CAR, DOG = 1, 2, 16


def photo(data, name):
    return cv2.imread(str(data / "images" / name))


def batch(picture):
    return np.ascontiguousarray(picture.transpose(2, 0, 1)[None], np.float32)


def ultraface_input(data):
    return (batch(cv2.resize(photo(data, "astronaut.png")[..., ::-1], (320, 240))) - 127) / 128


def fastestdet_input(data):
    return batch(cv2.resize(photo(data, "dog.jpg"), (352, 352), interpolation=cv2.INTER_AREA)) / 255


def yolox_input(data):
    canvas = np.full((416, 416, 3), 114, np.uint8)
    canvas[:312] = cv2.resize(photo(data, "dog.jpg"), (416, 312))
    return batch(canvas)


def xfeat_input(data, shift=0):
    return batch(photo(data, "astronaut.png")[128:384, 128 + shift : 384 + shift]) / 255


INPUTS = {
    "ultraface-RFB-320": ultraface_input,
    "FastestDet": fastestdet_input,
    "yolox_nano": yolox_input,
    "xfeat_256x256": xfeat_input,
}


def path(data, name):
    return data / "trained" / "onnx" / f"{name}.onnx"


@pytest.fixture(scope="module")
def load(data):
    return functools.cache(
        lambda name, device, precision: weldnn.load(path(data, name), device=device, precision=precision)
    )


@pytest.fixture(params=["fp32", "fp16"])
def network(request, load, fast_device):
    if (fast_device, request.param) == ("cpu", "fp16"):
        pytest.skip("the cpu device computes in float32")
    return lambda name: load(name, fast_device, request.param)


def overlap(a, b):
    shared = np.maximum(np.minimum(a[2:], b[2:]) - np.maximum(a[:2], b[:2]), 0).prod()
    return shared / ((a[2:] - a[:2]).prod() + (b[2:] - b[:2]).prod() - shared)


def corners(centres, sizes):
    return np.concatenate([centres - sizes / 2, centres + sizes / 2], -1)


def assert_finds(boxes, scores, threshold, expected):
    """`scores` has a column for each class. `expected` lists (class, score, box)."""
    labels, best, found = scores.argmax(1), scores.max(1), []
    for i in sorted(np.flatnonzero(best > threshold), key=lambda i: -best[i]):
        if all(labels[i] != label or overlap(boxes[i], box) <= 0.45 for label, _, box in found):
            found.append((labels[i], best[i], boxes[i]))
    assert sorted(label for label, _, _ in found) == sorted(label for label, _, _ in expected)
    for label, score, box in expected:
        _, found_score, found_box = next(detection for detection in found if detection[0] == label)
        assert found_score == pytest.approx(score, abs=0.02)
        np.testing.assert_allclose(found_box, box, rtol=0, atol=2)


@pytest.mark.parametrize("name", INPUTS)
def test_agrees_with_onnxruntime(data, load, fast_device, name):
    net = load(name, fast_device, "fp32")
    feeds = {net.inputs[0].name: INPUTS[name](data)}
    assert_close(list(net.run(feeds).values()), run_onnxruntime(path(data, name), feeds), 2e-4)


def test_ultraface_finds_the_face(data, network):
    results = network("ultraface-RFB-320").run(ultraface_input(data))
    assert_finds(results["boxes"][0] * 512, results["scores"][0, :, 1:], 0.7, [(0, 1.0, [179, 63, 269, 173])])


def test_fastestdet_finds_dog_car_and_bicycle(data, network):
    rows = network("FastestDet").run(fastestdet_input(data))["758"][0].reshape(85, -1).T
    cells = np.indices((22, 22))[::-1].reshape(2, -1).T
    boxes = corners((cells + np.tanh(rows[:, 1:3])) / 22, 1 / (1 + np.exp(-rows[:, 3:5]))) * [768, 576, 768, 576]
    expected = [
        (DOG, 0.779, [123, 199, 336, 538]),
        (CAR, 0.769, [456, 74, 704, 170]),
        (BICYCLE, 0.740, [177, 153, 590, 423]),
    ]
    assert_finds(boxes, rows[:, :1] ** 0.6 * rows[:, 5:] ** 0.4, 0.65, expected)


def test_yolox_finds_dog_bicycle_and_car(data, network):
    rows = network("yolox_nano").run(yolox_input(data))["output"][0]
    cells = np.array([(x, y, s) for s in (8, 16, 32) for y in range(416 // s) for x in range(416 // s)])
    boxes = corners(rows[:, :2] + cells[:, :2], np.exp(rows[:, 2:4])) * cells[:, 2:] * 768 / 416
    expected = [
        (DOG, 0.855, [133, 207, 326, 543]),
        (BICYCLE, 0.803, [52, 137, 572, 424]),
        (CAR, 0.798, [466, 78, 692, 171]),
    ]
    assert_finds(boxes, rows[:, 4:5] * rows[:, 5:], 0.4, expected)


def test_xfeat_matches_a_shifted_crop(data, network):
    left, right = (network("xfeat_256x256").run(xfeat_input(data, shift)) for shift in (0, 32))
    assert left["268"].mean() == pytest.approx(0.2212, abs=0.002)
    a, b = (r["output"][0] / np.linalg.norm(r["output"][0], axis=0) for r in (left, right))
    matches = (a[:, :, 4:].reshape(64, -1).T @ b.reshape(64, -1)).argmax(1)
    same_cell = np.arange(32 * 32).reshape(32, 32)[:, :-4].ravel()
    assert (matches == same_cell).mean() == pytest.approx(0.941, abs=0.02)
