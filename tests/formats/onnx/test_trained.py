"""Trained networks: agreement with onnxruntime, and the results known for the sample photos."""

import functools

import numpy as np
import onnx
import pytest

import weldnn
from tests.formats.onnx.models import LEVELS, assert_close, run_onnxruntime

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


def openseeface_input(data):
    picture = cv2.resize(photo(data, "astronaut.png")[..., ::-1], (224, 224))
    return batch((picture / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225])


def yunet_input(data):
    return batch(cv2.resize(photo(data, "astronaut.png"), (640, 640)))


def retinaface_input(data):
    return batch(cv2.resize(photo(data, "astronaut.png"), (320, 320)) - np.float32([104, 117, 123]))


QUANTISED_INPUTS = {"yunet_2023mar_int8": yunet_input, "retinaface_qdq": retinaface_input}
INPUTS = {
    "openseeface_mnv3_detection": openseeface_input,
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


def test_openseeface_finds_the_face(data, network):
    scores, halves = network("openseeface_mnv3_detection").run(openseeface_input(data))["output"][0]
    assert divmod(scores.argmax(), 56) == (12, 24)
    assert scores.max() == pytest.approx(0.885, abs=0.02)
    box = corners(np.array([24, 12]) * 4, halves[12, 24] * 224) * 512 / 224
    np.testing.assert_allclose(box, [169, 60, 269, 160], rtol=0, atol=2)


def steps_of_outputs(model):
    """The scale of the nearest DequantizeLinear before each output."""
    makers = {name: node for node in model.graph.node for name in node.output}
    weights = {tensor.name: tensor for tensor in model.graph.initializer}
    for output in model.graph.output:
        node = makers[output.name]
        while node.op_type != "DequantizeLinear":
            node = makers[node.input[0]]
        scale = weights.get(node.input[1]) or makers[node.input[1]].attribute[0].t
        yield onnx.numpy_helper.to_array(scale).item()


@pytest.mark.parametrize("name", QUANTISED_INPUTS)
def test_a_quantised_file_is_as_near_to_onnxruntime_as_its_levels_are_to_each_other(data, load, fast_device, name):
    """Or within one step."""
    net = load(name, fast_device, "fp32")
    feeds = {net.inputs[0].name: QUANTISED_INPUTS[name](data)}
    theirs = zip(*(run_onnxruntime(path(data, name), feeds, level) for level in LEVELS), strict=True)
    steps = steps_of_outputs(onnx.load(path(data, name)))
    for (output, ours), levels, step in zip(net.run(feeds).items(), theirs, steps, strict=True):
        distance, spread = min(np.abs(ours - level).max() for level in levels), np.ptp(levels, axis=0).max()
        assert distance <= max(spread, step) * 1.001, f"{output} is {distance / step:.1f} steps away"


def test_yunet_finds_the_face(data, network):
    results, boxes, scores = network("yunet_2023mar_int8").run(yunet_input(data)), [], []
    for stride in 8, 16, 32:
        cells, box = np.indices((640 // stride,) * 2)[::-1].reshape(2, -1).T, results[f"bbox_{stride}"][0]
        boxes.append(corners(cells + box[:, :2], np.exp(box[:, 2:])) * stride * 512 / 640)
        scores.append(np.sqrt(results[f"cls_{stride}"][0] * results[f"obj_{stride}"][0]))
    assert_finds(np.concatenate(boxes), np.concatenate(scores), 0.6, [(0, 0.894, [181, 62, 270, 174])])


def test_retinaface_finds_the_face(data, network):
    results = network("retinaface_qdq").run(retinaface_input(data))
    offsets, scores = results["RetinaFace::9281"][0], results["RetinaFace::9554"][0, :, 1:]
    levels = [(8, (16, 32)), (16, (64, 128)), (32, (256, 512))]
    priors = np.array(
        [
            ((x + 0.5) * s, (y + 0.5) * s, n)
            for s, sizes in levels
            for y, x in np.ndindex(320 // s, 320 // s)
            for n in sizes
        ]
    )
    boxes = corners(priors[:, :2] + offsets[:, :2] * 0.1 * priors[:, 2:], np.exp(offsets[:, 2:] * 0.2) * priors[:, 2:])
    assert_finds(boxes * 512 / 320, scores, 0.5, [(0, 0.984, [180, 62, 276, 179])])
