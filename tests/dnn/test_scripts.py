"""The same scripts give the same results, in the same types, on OpenCV and on weldnn."""

import numpy as np
import pytest

from tests.dnn import scripts
from tests.formats.darknet.files import opencv4
from weldnn import dnn


def assert_same(ours, theirs):
    assert type(ours) is type(theirs)
    if isinstance(theirs, tuple | list):
        assert len(ours) == len(theirs)
        for pair in zip(ours, theirs, strict=True):
            assert_same(*pair)
    elif isinstance(theirs, np.ndarray):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        is_box = theirs.dtype.kind == "i" and theirs.shape[-1] == 4  # Rounded down, so the least change may show.
        np.testing.assert_allclose(ours, theirs, atol=1 if is_box else 1e-3, rtol=0)
    elif isinstance(theirs, float):
        assert ours == pytest.approx(theirs, abs=1e-3)
    else:
        assert ours == theirs


@pytest.mark.parametrize("script", scripts.SCRIPTS)
def test_a_script_gives_the_same_results(data, fast_device, script):
    try:
        reference = opencv4().dnn
    except pytest.skip.Exception:
        if fast_device == "cpu":
            raise
        reference = dnn  # Its CPU target, which is compared with OpenCV 4 wherever that is installed.
    expected = script(reference, data, dnn.DNN_TARGET_CPU)
    assert_same(script(dnn, data, dnn.DNN_TARGET_CUDA if fast_device == "cuda" else dnn.DNN_TARGET_CPU), expected)


def test_the_half_precision_target_finds_the_same_objects(data, cuda):
    found = []
    for target in dnn.DNN_TARGET_CPU, dnn.DNN_TARGET_CUDA_FP16:
        model = dnn.DetectionModel(*scripts.files(data, "yolo-fastest-1.1")).setPreferableTarget(target)
        model.setInputParams(1 / 255, swapRB=True)
        found.append(model.detect(scripts.imread(data, "person.jpg"), 0.5, 0.45))
    (classes, scores, boxes), half = found
    assert classes.tolist() == half[0].tolist() == [0, 16, 18]
    assert 0 < abs(half[1] - scores).max() < 0.02
    np.testing.assert_allclose(half[2], boxes, atol=2)
