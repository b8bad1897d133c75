"""Blobs and suppression, with OpenCV hidden from weldnn and as the reference."""

import itertools
import sys

import numpy as np
import pytest

from tests.formats.darknet.files import opencv4
from weldnn import InputError, dnn

SIZES = [(0, 0), (40, 30), (20, 15), (80, 60), (33, 71), (7, 5), (1, 1), (416, 416)]


@pytest.fixture(params=["hidden", "imported"])
def cv2(request, monkeypatch):
    module = opencv4()
    if request.param == "hidden":
        monkeypatch.delitem(sys.modules, "cv2")
    return module


def picture(*shape, dtype=np.uint8):
    return np.random.default_rng(shape).uniform(0, 256, shape).astype(dtype)


@pytest.mark.parametrize("dtype", [np.uint8, np.float32])
@pytest.mark.parametrize("shape", [(30, 40, 3), (57, 23), (30, 40, 4), (1, 9, 3)])
def test_blobs_are_opencvs(cv2, shape, dtype):
    image = picture(*shape, dtype=dtype)
    for size, swap, crop in itertools.product(SIZES, [False, True], [False, True]):
        arguments = image, 1 / 58, size, (104, 117.5, 123), swap, crop
        ours, theirs = dnn.blobFromImage(*arguments), cv2.dnn.blobFromImage(*arguments)
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        np.testing.assert_allclose(ours, theirs, atol=1e-6 if dtype == np.uint8 else 1e-4, err_msg=str(arguments[2:]))


@pytest.mark.parametrize("mode", [dnn.DNN_PMODE_NULL, dnn.DNN_PMODE_CROP_CENTER, dnn.DNN_PMODE_LETTERBOX])
def test_blobs_with_params_are_opencvs(cv2, mode):
    images, boxes = [picture(30, 40, 3), picture(51, 22, 3)], [(3, 9, 5, 7), (0, 0, 31, 26), (11, 1, 2, 3)]
    for layout, size in itertools.product([dnn.DNN_LAYOUT_NCHW, dnn.DNN_LAYOUT_NHWC], [(32, 27), (64, 99)]):
        results = []
        for module in dnn, cv2.dnn:
            params = module.Image2BlobParams((0.5, 0.25, 2), size, (1, 2, 3), True, mode=mode, borderValue=(114, 7, 9))
            params.datalayout = layout
            blobs = module.blobFromImagesWithParams(images, params), module.blobFromImageWithParams(images[0], params)
            mapped = params.blobRectsToImageRects(boxes, (40, 30)), params.blobRectToImageRect(boxes[0], (22, 51))
            results.append([*blobs, *mapped, params.mean, params.size, params.paddingmode])
        np.testing.assert_equal(*results)


def test_blob_arithmetic():
    pixel = np.array([[[10, 20, 30]]], np.uint8)
    assert dnn.blobFromImage(pixel, 2, mean=(1, 2, 3), swapRB=True).ravel().tolist() == [58, 36, 14]
    assert dnn.blobFromImage(pixel, mean=5).ravel().tolist() == [5, 20, 30]
    assert dnn.blobFromImage(pixel, ddepth=0).dtype == np.uint8
    images = picture(2, 4, 5, 3, dtype=np.float32)
    np.testing.assert_array_equal(dnn.imagesFromBlob(dnn.blobFromImages(images)), images)


def test_suppression_is_opencvs():
    cv2, rng = opencv4(), np.random.default_rng(0)
    for threshold, eta, top_k in itertools.product([0, 0.25, 0.5, 0.8], [1, 0.9], [0, 15]):
        boxes, scores = rng.integers(0, 9, (120, 4)), rng.integers(0, 11, 120) / 10  # Many ties, and empty boxes.
        for given in boxes.tolist(), boxes + rng.random(boxes.shape):
            arguments = given, scores.tolist(), 0.3, threshold, eta, top_k
            np.testing.assert_array_equal(dnn.NMSBoxes(*arguments), cv2.dnn.NMSBoxes(*arguments), strict=True)
        arguments = boxes + 1, scores, rng.integers(0, 3, 120), 0.3, threshold, eta, top_k
        np.testing.assert_array_equal(dnn.NMSBoxesBatched(*arguments), cv2.dnn.NMSBoxesBatched(*arguments))


def test_suppression_at_its_edges():
    assert dnn.NMSBoxes([], [], 0.5, 0.5) == ()
    assert dnn.NMSBoxes([[0, 0, 1, 1]], [0.3], 0.3, 0.5) == ()
    boxes = [[0, 0, 4, 4], [0, 0, 4, 4], [9, 9, 1, 1]]
    assert dnn.NMSBoxes(boxes, [0.8, 0.9, 0.7], 0, 0.5).tolist() == [1, 2]
    assert dnn.NMSBoxes(boxes, [0.8, 0.9, 0.7], 0, 0.5, top_k=2).tolist() == [1]
    assert dnn.NMSBoxesBatched(boxes, [0.8, 0.9, np.nan], [0, 1, 0], 0, 0.5).tolist() == [1, 0]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: dnn.blobFromImage(None), "could not be read"),
        (lambda: dnn.blobFromImage("dog.jpg"), "array of numbers"),
        (lambda: dnn.blobFromImage(picture(0, 4, 3)), "not empty"),
        (lambda: dnn.blobFromImage(picture(3, 8, 8)), "1, 3 or 4 channels"),
        (lambda: dnn.blobFromImage(picture(4, 4), (8, 8)), "scalefactor must be one number"),
        (lambda: dnn.blobFromImage(picture(4, 4), 1, (8, -1)), "size"),
        (lambda: dnn.blobFromImage(picture(4, 4), 1, (8.5, 8)), "size"),
        (lambda: dnn.blobFromImage(picture(4, 4), 0.5, ddepth=0), "CV_8U"),
        (lambda: dnn.blobFromImages([]), "one or more"),
        (lambda: dnn.blobFromImages([picture(4, 4), picture(4, 4, 3)]), "same number of channels"),
        (lambda: dnn.NMSBoxes([[0, 0, 1, 1]], [0.5, 0.6], 0, 0), "2 scores"),
        (lambda: dnn.NMSBoxes([[0, 0, 1, 1], [0, 0]], [0.5, 0.6], 0, 0), "bboxes"),
        (lambda: dnn.NMSBoxes([[0, 0, 1, 1]], [0.5], -1, 0), "negative"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(InputError, match=message):
        call()
