"""`map` and `out=` with host arrays."""

import itertools

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import weldnn
from tests.net.support import SHAPE, assert_mixed, doubler, frame, mixer
from weldnn import InputError


def test_results_come_in_order_whatever_the_sizes(net):
    frames = [frame(seed, (1 + seed % 3, *SHAPE[1:])) for seed in range(12)]
    for x, results in zip(frames, list(net.map(frames)), strict=True):
        assert_mixed(results, x)
    assert list(net.map([])) == []


def test_it_reads_two_batches_ahead_at_most(net):
    taken = itertools.count()
    results = net.map(frame(seed) for seed in taken)
    for seed in range(7):
        assert_mixed(next(results), frame(seed))
    assert next(taken) <= 7 + 2


@pytest.mark.parametrize("order", ["C", "F"])
def test_a_large_buffer_may_be_reused_and_every_result_kept(cpu_or_gpu, order):
    """Inputs go up in pieces, and there are more results than blocks to hand them over in."""
    x, buffer = frame(0, (3, 270_001)), np.empty((3, 270_001), np.float32, order)
    with weldnn.load(doubler(), device=cpu_or_gpu) as net:
        results = list(net.map(np.add(x, step, out=buffer) for step in range(10)))
    assert len(results) == 10
    for step, one in enumerate(results):
        assert_array_equal(one["y"], (x + step) * 2)


def test_an_error_comes_in_its_batchs_turn(net):
    def broken_camera():
        yield from (frame(0), frame(1))
        raise OSError("unplugged")

    for batches, error in (broken_camera(), OSError), ([frame(0), frame(1), frame(2)[0], frame(3)], InputError):
        results = net.map(batches)
        assert_mixed(next(results), frame(0))
        assert_mixed(next(results), frame(1))
        with pytest.raises(error):
            next(results)


def test_a_fault_that_a_kernel_finds_comes_in_its_turn(cpu_or_gpu):
    b = weldnn.Builder()
    y = b.max_unpool(b.input("x", (1, 1, 1, 1)), b.input("at", (1, 1, 1, 1), np.int64), 2)
    batches = [{"x": np.ones((1, 1, 1, 1)), "at": np.full((1, 1, 1, 1), at)} for at in (3, 99, 0)]
    with weldnn.load(b.build({"y": y}), device=cpu_or_gpu) as net:
        results = net.map(batches)
        assert next(results)["y"].ravel().tolist() == [0, 0, 0, 1]
        with pytest.raises(InputError, match="ind"):
            next(results)
        assert net.run(batches[2])["y"].ravel().tolist() == [1, 0, 0, 0]


def test_maps_may_be_interleaved_and_abandoned(net):
    first, second = (net.map(map(frame, itertools.count(start))) for start in (0, 100))
    for seed in range(4):
        assert_mixed(next(first), frame(seed))
        assert_mixed(net.run(frame(50)), frame(50))
        assert_mixed(next(second), frame(100 + seed))
    del first
    second.close()
    for seed, results in enumerate(net.map(map(frame, range(5)))):
        assert_mixed(results, frame(seed))


def test_closing_ends_a_map_after_right_results(net):
    results = net.map(map(frame, itertools.count()))
    assert_mixed(next(results), frame(0))
    net.close()
    with pytest.raises(InputError, match="closed"):
        for seed in range(1, 4):
            assert_mixed(next(results), frame(seed))


@pytest.mark.parametrize("given", [{"x": frame()}, "photos", 3])
def test_what_is_no_iterable_of_batches(given):
    with pytest.raises(InputError, match="iterable of batches"):
        weldnn.load(mixer(), device="cpu").map(given)


def test_a_model_of_one_picture_maps_batches_and_fills_buffers(cpu_or_gpu):
    frames, z = [frame(count, (count, *SHAPE[1:])) for count in (5, 0, 1)], np.empty((5, 8, 4, 8), np.float32)
    with weldnn.load(mixer((1, *SHAPE[1:])), device=cpu_or_gpu) as net:
        for x, results in zip(frames, net.map(frames), strict=True):
            assert_mixed(results, x)
        assert_mixed(net.run(frames[0], out={"z": z}) | {"z": z}, frames[0])


def test_results_go_into_the_buffers_given(net):
    batch = np.full((2, 8, 4, 16), np.nan, np.float32)
    results = net.run(frame(), out={"z": (view := batch[..., ::2])})
    assert results["z"] is view and np.isnan(batch[..., 1::2]).all()
    assert_mixed(results, frame())


def test_a_buffer_may_be_the_input(cpu_or_gpu):
    x = frame(0, (3, 5))
    with weldnn.load(doubler(), device=cpu_or_gpu) as net:
        assert net.run(x, out=x)["y"] is x
    assert_array_equal(x, frame(0, (3, 5)) * 2)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"out": np.empty(1)}, "dict of buffers"),
        ({"out": {"yy": np.empty(1)}}, "no output 'yy'"),
        ({"out": {"y": np.empty((2, 8, 4, 8))}}, "is float64.*but the result is float32"),
        ({"out": {"y": np.empty((1, 8, 4, 8), np.float32)}}, r"but the result is float32\[2,8,4,8\]"),
        ({"out": {"y": np.broadcast_to(np.float32(0), (2, 8, 4, 8))}}, "read-only"),
        ({"out": {"y": [0.0]}}, "an array that can be written"),
        ({"stream": "default"}, "stream must be"),
    ],
)
def test_a_bad_buffer_or_stream_is_explained(net, arguments, message):
    with pytest.raises(InputError, match=message):
        net.run(frame(), **arguments)
    assert_mixed(net.run(frame()), frame())
