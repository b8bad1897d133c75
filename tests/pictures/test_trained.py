"""Trained detectors find what OpenCV and ONNX Runtime do, as the folder's SOURCES.md records it."""

import numpy as np
import pytest

from weldnn import ModelError
from weldnn.vision import Detector, Preprocessing

CASES = {
    "yolo-fastest": (
        ("darknet/yolo-fastest-1.1.cfg", "darknet/yolo-fastest-1.1.weights", "dog.jpg"),
        {"threshold": 0.4},
        [
            ("car", 0.897, 454, 76, 685, 180),
            ("dog", 0.654, 123, 221, 365, 515),
            ("cat", 0.567, 113, 212, 370, 517),
            ("bicycle", 0.529, 243, 187, 589, 422),
            ("car", 0.444, 690, 117, 729, 155),
        ],
    ),
    "yolox": (
        ("onnx/yolox_nano.onnx", None, "dog.jpg"),
        {"threshold": 0.4},
        [("dog", 0.855, 133, 207, 326, 543), ("bicycle", 0.803, 52, 137, 572, 424), ("car", 0.798, 466, 78, 692, 171)],
    ),
    "ultraface": (
        ("onnx/ultraface-RFB-320.onnx", None, "astronaut.png"),
        {"threshold": 0.7, "labels": ["face"], "preprocessing": Preprocessing(mean=127, std=128)},
        [("face", 1, 179, 63, 269, 173)],
    ),
    "wechat": (
        ("caffe/wechat-qr-detect.prototxt", "caffe/wechat-qr-detect.caffemodel", "chelsea_qr.png"),
        {"threshold": 0.5, "labels": ["code"], "preprocessing": Preprocessing(mean=0, std=255)},
        [("code", 1, 263, 115, 389, 238)],
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_the_reference_boxes_are_found(data, fast_device, name):
    """The reference rounds the resized pixels to bytes, and its boxes to whole pixels."""
    (model, weights, photo), options, expected = CASES[name]
    options = {"labels": data / "labels/coco.names", "device": fast_device} | options
    with Detector(data / "trained" / model, weights and data / "trained" / weights, **options) as detector:
        found = detector(data / "images" / photo)
    assert found.labels == [row[0] for row in expected]
    np.testing.assert_allclose(found.scores, [row[1] for row in expected], atol=0.01)
    np.testing.assert_allclose(found.boxes, [row[2:] for row in expected], atol=2)


def test_offsets_from_priors_are_not_taken_for_corners_silently(data):
    model = data / "trained/caffe/ultraface-RFB-320"
    detector = Detector(f"{model}.prototxt", f"{model}.caffemodel", device="cpu")
    with detector, pytest.raises(ModelError, match="offsets from priors"):
        detector(data / "images/astronaut.png")
