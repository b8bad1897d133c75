"""The kernels of scatters and running sums."""

import numpy as np
import pytest

import weldnn
from tests.harness import Case, Forced
from weldnn.graph.ops.index import CumSum, Scatter
from weldnn.kernels.reduction.scan import RunningSum
from weldnn.passes.indexing import LONGEST_SUM


def numbers(s, shape, dtype):
    return s.given(s.random.integers(0, 2 if dtype is bool else 9, shape).astype(dtype))


def scattering(shape, updates, indices, axis, combine="", dtype=np.float32):
    def draw(s):
        at = s.given(s.random.integers(-shape[axis], shape[axis], indices))
        return s.apply(Scatter(axis, combine), numbers(s, shape, dtype), at, numbers(s, updates, dtype))

    return Case(draw)


SCATTERS = {
    "the last of equal indices wins": ((2, 5, 3), (2, 9, 3), (2, 9, 3), 1),
    "whole rows are added": ((5, 12), (8, 12), (8, 1), 0, "add"),
    "updates smaller than the data": ((3, 4, 6), (2, 3, 7), (2, 3, 7), 2, "max"),
    "one index for all updates": ((2, 4), (2, 3), (2, 1), 1, "mul", np.int64),
    "bytes": ((6,), (16,), (16,), 0, "min", np.uint8),
    "truth": ((40,), (30,), (30,), 0, "add", bool),
    "halves": ((7, 2), (1, 2), (1, 2), 0, "", np.float16),
}


@pytest.mark.parametrize("name", SCATTERS)
def test_scatter(name, kernel_device):
    scattering(*SCATTERS[name]).check(kernel_device)


def test_a_scatter_at_constant_indices_is_one_launch(kernel_device):
    case = Case(lambda s: s.apply(Scatter(1), s.x(2, 6), np.array([[4, -1, 4]]), s.x(2, 3)) * 2)
    assert case.kernels() == ["scatter"]
    case.check(kernel_device)


@pytest.mark.parametrize("index", [np.int64(3), np.int64(-4), np.int64(2**32 + 1), np.uint64(2**64 - 1)])
def test_an_index_outside_the_axis_is_an_error(index, device):
    case = Case(lambda s: s.apply(Scatter(0), s.x(3), s.given(np.array([1, index], index.dtype)), s.x(2)))
    with pytest.raises(weldnn.InputError, match="outside its axis"):
        case.run(device)


@pytest.mark.parametrize(
    ("shape", "axis", "dtype"),
    [
        ((3, 5, 4), 1, np.float32),
        ((2, 1030), 1, np.int64),
        ((100,), 0, np.int8),
        ((4, 1), 1, np.float16),
        ((LONGEST_SUM + 5, 2), 0, np.int32),
    ],
)
def test_running_sum(shape, axis, dtype, kernel_device):
    Case(lambda s: s.apply(CumSum(axis), numbers(s, shape, dtype)) + 1).check(kernel_device)


def test_running_sum_in_the_tiles_of_a_gpu():
    forced = Forced(Case(lambda s: s.apply(CumSum(1), s.x(5, 300))), "interpret")
    assert forced.task(RunningSum).untuned(forced.target).rows < 5
    forced.check()
