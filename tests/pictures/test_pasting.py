"""Masks and maps at their pictures' own resolution, against SciPy."""

import numpy as np
import pytest
from scipy import ndimage

from tests.pictures.models import CELLS, SIZE, giving, identity, noise, plain
from weldnn.pictures.pasting import Masks
from weldnn.vision import Detector, Mapper, Preprocessing

BOXES = np.array([[10.2, 18.3, 70.6, 40.1], [60.1, 2.2, 127.3, 62.1], [5.3, 20.2, 9.1, 23.3], [90.1, 20.1, 99.1, 30.1]])
PROTOTYPES = np.random.default_rng(0).normal(size=(1, 3, 16, 32))
PROTOTYPES[:, 2] = 1
COEFFICIENTS = np.array([[1, 0.5, 0], [-1, 2, 0], [0, 0, 1], [0, 0, -1]])
"""The third mask fills its box, and the last is empty."""


def instances():
    y = np.zeros((1, 8, len(CELLS)))
    y[0, :, [50, 3, 99, 20]] = np.column_stack(
        [(BOXES[:, :2] + BOXES[:, 2:]) / 2, BOXES[:, 2:] - BOXES[:, :2], [0.9, 0.8, 0.7, 0.6], COEFFICIENTS]
    )
    return giving(SIZE, {"task": "segment", "names": "['thing']"}, y=y, prototypes=PROTOTYPES)


def enlarged(values, size, scale, offset, shrunk=4):
    at = [((np.arange(n) + 0.5) / scale + start) / shrunk - 0.5 for n, start in zip(size, offset, strict=True)]
    return ndimage.map_coordinates(values, np.meshgrid(*at, indexing="ij"), order=1, mode="nearest")


def decoded(mask):
    return np.repeat(np.arange(len(mask["counts"])) % 2, mask["counts"]).reshape(mask["size"][::-1]).T


def test_masks_have_their_pictures_resolution_and_end_at_their_boxes(device):
    places = ((96, 384), 3, (16, 0)), ((32, 48), 0.5, (0, 16))
    with Detector(instances(), batch=2, device=device) as detector:
        results = detector([plain(0, *size) for size, _, _ in places])
    assert [len(found) for found in results] == [3, 2]
    for found, (size, scale, offset) in zip(results, places, strict=True):
        assert np.asarray(found.masks).shape == found.masks.shape == (len(found), *size)
        y, x = np.indices(size)
        for index, (left, top, right, bottom) in enumerate(found.boxes):
            logits = enlarged(np.tensordot(COEFFICIENTS[index], PROTOTYPES[0], 1), size, scale, offset)
            expected = (logits > 0) & (x >= left) & (x < right) & (y >= top) & (y < bottom)
            assert expected.any() and not (found.masks[index] != expected)[np.abs(logits) > 1e-4].any()
            np.testing.assert_array_equal(decoded(found.masks.run_lengths(index)), found.masks[index])


def test_steady_work_plans_nothing():
    with Detector(instances(), device="cpu") as detector:
        detector(plain(0, 96, 384))
        detector._net._programs.device.prepare = None
        assert [len(detector(plain(0, 90 + n, 300 - 7 * n))) for n in range(5)] == [3] * 5


def test_large_masks_are_not_cut_off(fast_device):
    with Detector(instances(), device=fast_device) as detector:
        found = detector(plain(0, 1280, 2560))
    left, top, right, bottom = np.ceil(found.boxes[2]).astype(int)
    assert found.masks[2].sum() == found.masks[-1][top:bottom, left:right].size > 4000


@pytest.mark.parametrize(
    ("pixels", "counts"),
    [
        ([[1, 1], [1, 1]], [0, 4]),
        ([[0, 0], [0, 0]], [4]),
        ([[0, 1], [1, 0]], [1, 2, 1]),
        ([[1, 0], [0, 1]], [0, 1, 2, 1]),
    ],
)
def test_run_lengths_are_cocos(pixels, counts):
    masks = Masks((2, 2), np.array(pixels, np.int32) @ np.int32([1, 2]), np.array([[0, 0, 0, 0, 2, 2]]))
    assert masks.run_lengths(0) == {"size": [2, 2], "counts": counts} and masks[0].tolist() == pixels


def test_a_map_has_its_pictures_size(cpu_or_gpu):
    values = np.random.default_rng(0).normal(size=(1, 16, 32))
    with Mapper(giving(SIZE, depth=values), preprocessing=Preprocessing(fit="letterbox"), device=cpu_or_gpu) as mapper:
        found = mapper(plain(0, 48, 192))
    assert found.dtype == np.float32
    np.testing.assert_allclose(found, enlarged(values[0], (48, 192), 1.5, (16, 0)), atol=1e-4)


@pytest.mark.parametrize("shape", [(None, 3, 16, 24), (None, 16, 24, 3)])
def test_several_maps_of_several_pictures(fast_device, shape):
    pictures = [noise(16, 24, 3), plain((9, 8, 7), 5, 3), noise(16, 24, 3, seed=1)]
    with Mapper(identity(shape), batch=4, device=fast_device) as mapper:
        for picture, maps in zip(pictures, mapper(pictures), strict=True):
            np.testing.assert_allclose(maps, picture.transpose(2, 0, 1) / 255, atol=1e-5)
