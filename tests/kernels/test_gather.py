"""The gather that detections are assembled with."""

import numpy as np
import pytest

import weldnn
from tests.formats.caffe.models import apply, noise
from weldnn.graph.ops.index import Gather


@pytest.mark.parametrize(
    ("shape", "picks", "axis", "dtype"),
    [
        ((2, 5, 3), (2, 7, 3), 1, np.float32),
        ((2, 1, 6, 4), (2, 3, 5, 1), 2, np.float32),
        ((2, 3, 5), (1, 3, 4), 2, np.int64),
        ((4, 3), (4, 1), 1, np.float16),
        ((1, 3), (5, 1), 0, np.float32),
        ((6,), (9,), 0, bool),
    ],
)
def test_gather_broadcasts_and_counts_from_the_end(shape, picks, axis, dtype, kernel_device):
    x = (noise(*shape) * 100).clip(0).astype(dtype)
    indices = np.random.default_rng(0).integers(-shape[axis], shape[axis], picks)
    (y,) = apply(Gather(axis), [x, indices], kernel_device)
    np.testing.assert_array_equal(y, np.take_along_axis(x, indices, axis), strict=True)


@pytest.mark.parametrize("index", [3, -4, 2**32 + 1])
def test_an_index_outside_the_axis_is_an_error(index, device):
    with pytest.raises(weldnn.InputError, match="outside its axis"):
        apply(Gather(0), [noise(3), np.array([0, index])], device)
