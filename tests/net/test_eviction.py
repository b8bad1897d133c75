"""Plans and pools keep within their bounds, and plans make room when memory runs out."""

import itertools

import pytest
from cuda.bindings import driver as cu
from numpy.testing import assert_array_equal

import weldnn
from tests.net.libraries import StandIn
from tests.net.support import doubler, frame
from weldnn import DeviceError, OutOfMemoryError
from weldnn.net import programs
from weldnn.runtime import executable


@pytest.fixture
def net(stand_in):
    with weldnn.load(doubler(), device="cuda", shapes=[(1, 64)]) as net:
        yield net


def plans_made(driver, net, *sizes):
    """How many, in running inputs with so many rows."""
    before = driver.calls["cuGraphInstantiate"]
    for rows in sizes:
        assert_array_equal(net.run(frame(0, (rows, 64)))["y"], 2 * frame(0, (rows, 64)))
    return driver.calls["cuGraphInstantiate"] - before


def test_the_plan_that_was_used_longest_ago_goes_and_a_prepared_one_never(stand_in, net, monkeypatch):
    plans_made(stand_in, net, 9)  # The later ones fit in its memory.
    monkeypatch.setattr(programs, "MOST_BYTES", 2.9 * executable._LAUNCH_BYTES)
    assert plans_made(stand_in, net, 2, 3, 4, 2, 5) == 4
    assert stand_in.held()["GraphExec"] == 1 + 3
    assert plans_made(stand_in, net, 1, 2, 4, 5) == 0
    assert plans_made(stand_in, net, 3) == 1


def test_plans_share_their_memory_and_hundreds_are_kept(stand_in, net):
    plans_made(stand_in, net, 120)
    before = stand_in.calls["cuMemAlloc"]
    assert plans_made(stand_in, net, *range(2, 120)) == 118
    assert stand_in.calls["cuMemAlloc"] == before
    assert plans_made(stand_in, net, *range(1, 121)) == 0


def test_growing_plans_keep_within_their_bytes(stand_in, net, monkeypatch):
    monkeypatch.setattr(programs, "MOST_BYTES", 200_000)
    prepared = stand_in.memory.used
    for rows in 100, 130, 170, 220, 290, 380:
        plans_made(stand_in, net, rows)
        assert stand_in.memory.used <= prepared + 200_000 + 1.25 * 2 * 256 * rows


def test_a_plan_may_go_while_its_runs_are_queued(gpu, monkeypatch):
    monkeypatch.setattr(programs, "MOST_BYTES", 0)
    frames = [frame(seed, (1 + seed % 3, 64)) for seed in range(7)]
    with weldnn.load(doubler(), device=gpu) as net:
        for x, results in zip(frames, net.map(frames), strict=True):
            assert_array_equal(results["y"], 2 * x)


def test_earlier_plans_make_room_for_a_new_one(stand_in, net):
    plans_made(stand_in, net, 28, 40)
    stand_in.capacity = stand_in.memory.used
    assert plans_made(stand_in, net, 60, 1) == 1
    assert stand_in.held()["GraphExec"] == 2
    with pytest.raises(OutOfMemoryError):
        plans_made(stand_in, net, 70)
    assert plans_made(stand_in, net, 60, 1) == 1


@pytest.mark.parametrize("call", ["cuMemAlloc", "cuGraphInstantiate"])
def test_room_is_made_by_the_drivers_status_and_for_no_other(stand_in, net, call):
    plans_made(stand_in, net, 2)
    stand_in.fail(call, cu.CUresult.CUDA_ERROR_UNKNOWN)
    with pytest.raises(DeviceError, match="UNKNOWN"):
        plans_made(stand_in, net, 3)
    assert plans_made(stand_in, net, 2) == 0
    stand_in.fail(call, cu.CUresult.CUDA_ERROR_OUT_OF_MEMORY)
    plans_made(stand_in, net, 3)
    assert plans_made(stand_in, net, 2) == 1


@pytest.mark.parametrize("rows", [1, 1100], ids=["copied", "handed over"])
def test_runs_soon_stop_taking_anything_from_the_driver(stand_in, net, rows):
    lib, x = StandIn(), frame(0, (rows, 64))
    on_gpu, stream = lib.put(x), lib.stream()

    def taken():
        for _ in net.map(itertools.repeat(x, 24)):
            net.run(x)
            net.run(on_gpu, stream=stream)
        return [stand_in.calls[name] for name in ("cuMemAlloc", "cuMemHostRegister", "cuEventCreate")]

    assert taken() == taken()


def test_results_that_are_kept_pin_no_more_memory(stand_in, net):
    x, kept, pinned = frame(0, (1100, 64)), [], []
    for _ in range(2):
        kept += [*net.map([x] * 10), *(net.run(x) for _ in range(5))]
        pinned.append(stand_in.held()["Pinned"])
    assert pinned[0] == pinned[1]
    assert len({results["y"].ctypes.data for results in kept}) == len(kept)
