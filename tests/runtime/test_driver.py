"""What weldnn asks of the driver, old ones too, and what it does when any call fails."""

import ast
import gc
from pathlib import Path

import numpy as np
import pytest
from cuda.bindings import driver as cu

import weldnn
from tests import networks
from tests.harness import Case, assert_close
from tests.net.libraries import StandIn
from tests.net.support import SHAPE, WAYS, assert_mixed, doubler, frame, mixer
from tests.stand_in import versions
from tests.stand_in.driver import Driver, GraphExec
from tests.stand_in.product import OLDEST_DRIVER, specialise_warps
from weldnn import DeviceError, OutOfMemoryError
from weldnn.net.measuring import program_for


def test_the_oldest_driver_has_every_call_that_weldnn_makes():
    trees = [ast.parse(path.read_text(encoding="utf-8")) for path in Path(weldnn.__file__).parent.rglob("*.py")]
    words = {getattr(node, "attr", None) for tree in trees for node in ast.walk(tree)}
    calls = words & set(versions.CALLS)
    assert {"cuInit", "cuGraphLaunch", "cuTensorMapEncodeTiled"} <= calls
    assert {name: versions.needed_by(name) for name in calls if versions.needed_by(name) > OLDEST_DRIVER} == {}
    assert {name for name in calls if not hasattr(Driver, name)} == set(), "the stand-in lacks these"


def test_the_driver_that_a_call_needs_is_known():
    """These are the versions that cuda-bindings 12.8 to 13.5 were seen to ask a driver for."""
    assert versions.needed_by("cuEventElapsedTime") == (12080 if cu.CUDA_VERSION >= 13000 else 2000)
    assert versions.needed_by("cuGraphAddDependencies") == (12030 if cu.CUDA_VERSION >= 13000 else 10000)
    assert (versions.needed_by("cuCtxSynchronize"), versions.needed_by("cuMemAlloc")) == (2000, 3020)


def test_the_oldest_driver_times_launches(stand_in):
    with weldnn.load(doubler(), device="cuda") as net:
        ((_, seconds),) = net.profile(frame(0, (2, 8)))
        (node,) = only_graph(stand_in)
    assert seconds == pytest.approx(node.seconds)


def only_graph(driver):
    (nodes,) = (thing for thing in driver.handles.values() if isinstance(thing, GraphExec))
    return nodes


@pytest.mark.parametrize("version", [OLDEST_DRIVER, 13010, 13020])
def test_tensor_maps_are_mended_for_small_tensors_alone(stand_in, monkeypatch, version):
    """The stand-in refuses a map with any wrong bit. The input is under 128 KiB, and the weights are over."""
    stand_in.version = version
    specialise_warps(monkeypatch)
    case = Case(lambda t: t.conv(t.mix(t.x(1, 8, 4, 4), 8, 64), t.w(128, 64, 3, 3), padding=1))
    case.check("cuda", "fp16")
    assert {map.is_small for map, _ in stand_in.tensor_maps} == {True, False}


@pytest.mark.parametrize("major", [8, 9])
def test_a_graph_has_its_plans_dependencies(stand_in, major):
    """They are programmatic from compute capability 9.0. Of the launches that may run, the stand-in takes the last."""
    stand_in.attributes["COMPUTE_CAPABILITY_MAJOR"] = major
    case = Case(networks.branches)
    with weldnn.load(case.free, device="cuda") as net:
        assert_close(net.run(case.feeds), case.graph, case.feeds)
        expected = [dict.fromkeys(launch.after, major >= 9) for launch in program_for(net, case.feeds).plan.launches]
        assert [node.after for node in only_graph(stand_in)] == expected and any(expected)


@pytest.mark.parametrize("wait", ["cuStreamWaitEvent", "cuStreamSynchronize", "cuEventSynchronize"])
def test_the_stand_in_shows_a_missing_wait(stand_in, monkeypatch, wait):
    with weldnn.load(mixer(), device="cuda", shapes=[SHAPE]) as net, monkeypatch.context() as patch:
        patch.setattr(stand_in, wait, lambda *arguments: None)
        with pytest.raises(AssertionError, match="not equal"):
            for way in WAYS.values():
                assert_mixed(way(net, frame()), frame())
        stand_in.cuCtxSynchronize()


def use_in_every_way(net, lib):
    for way in WAYS.values():
        assert_mixed(way(net, frame()), frame())
    results = net.run(lib.put(frame().astype(np.float16)), stream=lib.stream())
    assert_mixed({name: lib.get(lib.take(array)) for name, array in results.items()}, frame())


def test_the_callers_context_is_restored_and_a_dropped_network_leaves_nothing(stand_in):
    lib, net = StandIn(), weldnn.load(mixer(), device="cuda")
    use_in_every_way(net, lib)
    assert not stand_in.contexts
    del net
    assert stand_in.held() == {"Stream": 1}, "only the caller's own"


@pytest.mark.parametrize("ending", ["close", "drop", "collect"])
def test_a_network_may_end_while_runs_are_queued(stand_in, ending):
    lib, net = StandIn(), weldnn.load(mixer(), device="cuda", shapes=[SHAPE])
    results = net.run(lib.put(frame()), stream=lib.stream())
    unfinished = net.map([frame()] * 9)
    if ending == "close":
        net.close()
    elif ending == "drop":
        del net, unfinished
    else:
        net.cycle = unfinished
        del net, unfinished
        gc.collect()
    assert "Module" not in stand_in.held()
    assert_mixed({name: lib.get(lib.take(array)) for name, array in results.items()}, frame())


TAKING = "cuStreamCreate cuEventCreate cuModuleLoadData cuGraphCreate cuGraphAddKernelNode cuGraphInstantiate"
QUEUEING = "cuMemsetD8Async cuMemcpyHtoDAsync cuMemcpyDtoDAsync cuMemcpyDtoHAsync cuGraphLaunch cuEventRecord"
WAITING = "cuStreamWaitEvent cuStreamSynchronize cuEventSynchronize"


@pytest.mark.parametrize("call", f"{TAKING} {QUEUEING} {WAITING}".split())
def test_a_call_that_fails_is_reported_and_the_network_stays_right(stand_in, call):
    lib = StandIn()
    with weldnn.load(mixer(), device="cuda") as net:
        use_in_every_way(net, lib)
        count = stand_in.calls[call]
    assert count
    for index in range(count):
        net = None
        stand_in.fail(call, cu.CUresult.CUDA_ERROR_UNKNOWN, after=index)
        with pytest.raises(DeviceError, match="CUDA_ERROR_UNKNOWN") as raised:
            use_in_every_way(net := weldnn.load(mixer(), device="cuda"), lib)
        assert not isinstance(raised.value, OutOfMemoryError)
        if net:
            with net:
                use_in_every_way(net, lib)


def test_a_run_that_failed_writes_nothing_later(stand_in):
    lib, blank = StandIn(), np.zeros((2, 8), np.float32)
    x, y = lib.put(blank + 1), lib.put(blank)
    with weldnn.load(doubler(), device="cuda") as net:
        net.run(x, out=y)
        stand_in.fail("cuEventRecord", cu.CUresult.CUDA_ERROR_UNKNOWN, after=0)  # The mark of the run's end.
        with pytest.raises(DeviceError):
            net.run(x, out=y)
        y[...] = lib.put(blank)
        assert not lib.get(y).any()
        lib.finish()
        assert not lib.get(y).any()


def test_after_a_fatal_error_every_use_says_to_restart_and_closing_works(stand_in):
    with weldnn.load(mixer(), device="cuda") as net:
        before, unfinished = net.run(frame()), net.map([frame()] * 9)
        next(unfinished)
        stand_in.fatal = cu.CUresult.CUDA_ERROR_ILLEGAL_ADDRESS
        for way in *WAYS.values(), lambda net, x: next(unfinished), lambda net, x: weldnn.load(mixer()).run(x):
            with pytest.raises(DeviceError, match="until the process is restarted"):
                way(net, frame())
    assert_mixed(before, frame())
