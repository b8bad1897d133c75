"""Trained models give the results that LiteRT 2.4.1 gives on the sample photos."""

import numpy as np
import pytest

import weldnn
from tests.formats.tensorflow.recorded import copies, launches
from weldnn import formats, vision
from weldnn.kernels.conv.implicit_gemm import Convolution

cv2 = pytest.importorskip("cv2")


@pytest.fixture
def photo(data):
    def read(name, size, interpolation=cv2.INTER_LINEAR, box=np.s_[:]):
        pixels = cv2.imread(str(data / "images" / name))[box][..., ::-1]
        return cv2.resize(pixels, (size, size), interpolation=interpolation)[None]

    return read


@pytest.fixture
def run(data, fast_device):
    def results(name, x):
        with weldnn.load(data / "trained" / "tflite" / f"{name}.tflite", device=fast_device) as net:
            return list(net.run(x).values())

    return results


def test_hair_segmentation(run, photo):
    (y,) = run("hair_segmentation", np.pad(photo("astronaut.png", 512) / 255, [(0, 0)] * 3 + [(0, 1)]))
    rows, columns = np.nonzero(y[0, ..., 1] > y[0, ..., 0])
    assert len(rows) == pytest.approx(9315, abs=10)  # Ties in its poolings fall either way.
    assert [columns.min(), rows.min(), columns.max(), rows.max()] == pytest.approx([152, 15, 302, 155], abs=1)
    assert y.mean((0, 1, 2), np.float64) == pytest.approx([3.783, -3.433], abs=2e-3)


def test_selfie_segmentation(run, photo):
    (y,) = run("selfie_segmentation", photo("astronaut.png", 256) / 255)
    assert (y.shape, y.mean(), (y > 0.5).mean()) == (
        (1, 256, 256, 1),
        *(pytest.approx(n, abs=5e-4) for n in (0.5443, 0.545)),
    )


@pytest.mark.parametrize(
    ("name", "size", "anchor", "centre", "score", "box"),
    [
        ("face_detection_short_range", 128, 143, (7.5 / 16, 4.5 / 16), 0.921, [179, 82, 271, 175]),
        ("face_detection_full_range_sparse", 192, 549, (21.5 / 48, 11.5 / 48), 0.905, [172, 66, 278, 173]),
    ],
)
def test_face_detection(run, photo, name, size, anchor, centre, score, box):
    offsets, logits = run(name, photo("astronaut.png", size) / 127.5 - 1)
    assert (logits.argmax(), 1 / (1 + np.exp(-logits.max()))) == (anchor, pytest.approx(score, abs=1e-3))
    middle, sides = centre + offsets[0, anchor, :2] / size, offsets[0, anchor, 2:4] / size
    assert np.ravel([middle - sides / 2, middle + sides / 2]) * 512 == pytest.approx(box, abs=0.51)


def test_face_landmarks(run, photo):
    points, logit = run("face_landmark", photo("astronaut.png", 192, box=np.s_[24:216, 128:320]) / 255)
    expected = [(223.4, 131.3), (193.3, 100.0), (257.5, 103.6), (221.5, 179.8)]
    np.testing.assert_allclose(points.reshape(468, 3)[[1, 33, 263, 152], :2] + (128, 24), expected, atol=0.06)
    assert logit.item() == pytest.approx(27.29, abs=0.01)


def test_mobilenet(run, photo):
    ((y,),) = run("mobilenet_v1_0.25_224", photo("chelsea.png", 224) / 127.5 - 1)
    assert y[[286, 282, 283]] == pytest.approx([0.651, 0.173, 0.154], abs=1e-3)


def test_mobilenet_in_uint8(run, photo):
    ((y,),) = run("mobilenet_v1_0.25_128_quant", photo("chelsea.png", 128))
    assert (y.dtype, y[[286, 283, 282]].tolist()) == (np.uint8, pytest.approx([124, 65, 34], abs=1))


def test_wake_words_in_int8(run, photo):
    photos = [photo(name, 96, cv2.INTER_AREA) for name in ("astronaut.png", "chelsea.png")]
    (y,) = run("vww_96_int8", (np.concatenate(photos) ^ 128).view(np.int8))
    assert (y.dtype, y.ravel().tolist()) == (np.int8, pytest.approx([-97, 97, 115, -115], abs=1))


def test_ssd_with_its_own_suppression(run, photo):
    (boxes,), (classes,), (scores,), count = run("coco_ssd_mobilenet_v1_quant", photo("dog.jpg", 300))
    expected = {1: (0.730, 136, 117, 572, 434), 2: (0.645, 465, 79, 690, 170), 17: (0.645, 130, 206, 328, 541)}
    expected[0] = 0.523, 71, 80, 101, 124
    assert (count.tolist(), sorted(classes[scores > 0.5])) == ([10], sorted(expected))
    for box, kind, score in zip(boxes[:4], classes, scores, strict=False):
        assert score == pytest.approx(expected[kind][0], abs=5e-4)
        assert box[[1, 0, 3, 2]] * (768, 576, 768, 576) == pytest.approx(expected[kind][1:], abs=0.51)


@pytest.mark.parametrize("name", ["hair_segmentation", "face_detection_short_range", "coco_ssd_mobilenet_v1_quant"])
def test_the_only_copy_in_a_plan_pads_the_pictures_channels(data, name):
    graph = formats.read(data / "trained" / "tflite" / f"{name}.tflite")
    assert len(copies(graph)) <= 1


@pytest.mark.parametrize("name", ["mobilenet_v1_0.25_128_quant", "vww_96_int8"])
def test_products_but_the_first_are_in_eight_bits(data, name):
    found = launches(formats.read(data / "trained" / "tflite" / f"{name}.tflite"), "fp32")
    elements = [work.task.problem.element.name for work in found if isinstance(work.task, Convolution)]
    assert set(elements[1:]) == {"i8"}


def test_half_precision(data, photo, cuda):
    folder = data / "trained" / "tflite"
    with weldnn.load(folder / "mobilenet_v1_0.25_224.tflite", device=cuda, precision="fp16") as net:
        ((y,),) = net.run(photo("chelsea.png", 224) / 127.5 - 1).values()
    assert y[[286, 282, 283]] == pytest.approx([0.651, 0.173, 0.154], abs=0.02)
    with weldnn.load(folder / "mobilenet_v1_0.25_128_quant.tflite", device=cuda, precision="fp16") as net:
        ((y,),) = net.run(photo("chelsea.png", 128)).values()
    assert y[[286, 283, 282]].tolist() == pytest.approx([124, 65, 34], abs=1)


def test_pictures(data, photo, fast_device):
    folder, photos = data / "trained" / "tflite", data / "images"
    with vision.Classifier(folder / "mobilenet_v1_0.25_128_quant.tflite", device=fast_device) as classifier:
        found = classifier(photos / "chelsea.png")
    assert (found.labels[0], found.scores[0]) == ("Egyptian cat", pytest.approx(124 / 256, abs=0.03))
    with vision.Detector(folder / "coco_ssd_mobilenet_v1_quant.tflite", device=fast_device, threshold=0.6) as detector:
        found = detector(photo("dog.jpg", 300)[0])  # Pixels that are one level apart can make its dog a cat.
    assert sorted(found.labels) == ["bicycle", "car", "dog"]
    assert found.boxes[found.labels.index("dog")] * np.tile([2.56, 1.92], 2) == pytest.approx(
        [130, 206, 328, 541], abs=1
    )


def test_a_segmenter_that_takes_an_earlier_mask(data):
    with pytest.warns(RuntimeWarning, match="zeros as its fourth channel"):
        segmenter = vision.Segmenter(data / "trained" / "tflite" / "hair_segmentation.tflite", device="cpu")
    assert segmenter(data / "images" / "astronaut.png").sum() == pytest.approx(9315, abs=10)
