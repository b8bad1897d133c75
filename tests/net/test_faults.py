"""Threads, closing, running out of memory, forks, fatal errors and Ctrl-C."""

import gc
import itertools
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import weldnn
from tests.net.libraries import CuPy, each_of
from tests.net.support import SHAPE, WAYS, assert_mixed, doubler, frame, mixer, python
from weldnn import InputError, OutOfMemoryError


def test_threads_share_a_network_in_every_way_at_once(net):
    def work(thread):
        for turn, way in zip(range(15), itertools.cycle(WAYS.values())):
            x = frame(100 * thread + turn, (1 + thread % 2, *SHAPE[1:]))
            assert_mixed(way(net, x), x)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))


def test_closing_while_other_threads_run(net):
    running = threading.Barrier(len(WAYS) + 1, timeout=200)

    def work(seed, way):
        assert_mixed(way(net, frame(seed)), frame(seed))
        running.wait()
        with pytest.raises(InputError, match="closed"):
            while True:
                assert_mixed(way(net, frame(seed)), frame(seed))

    with ThreadPoolExecutor(len(WAYS)) as pool:
        results = pool.map(work, itertools.count(), WAYS.values())
        try:
            running.wait()
        finally:
            net.close()
        list(results)


@pytest.mark.parametrize("source", ["graph", "engine"])
@pytest.mark.parametrize("ending", ["close", "drop"])
def test_all_memory_comes_back(held, tmp_path, source, ending):
    model = mixer()
    if source == "engine":
        with weldnn.load(model, device="cuda", shapes=[SHAPE]) as net:
            net.save(model := tmp_path / "mixer.weldnn")
    net = weldnn.load(model, device="cuda", shapes=[SHAPE])
    kept = [way(net, frame()) for way in WAYS.values()]
    unfinished = net.map([frame()] * 9)
    next(unfinished)
    assert {kind for kind, _ in held} == {"cuMemAlloc", "cuMemHostRegister", "cuModuleLoadData", "cuGraphInstantiate"}
    if ending == "close":
        net.close()
    else:
        del net, unfinished
    assert not held
    for results in kept:
        assert_mixed(results, frame())


def test_the_weights_of_a_closed_network_are_given_back(tmp_path):
    b = weldnn.Builder()
    graph = b.build(b.linear(b.input("x", (1, 1200)), np.ones((1200, 1200), np.float32)))
    weldnn.load(graph, device="cpu").save(tmp_path / "e")
    thresholds, weights = gc.get_threshold(), []
    gc.set_threshold(1 << 30)
    try:
        for _ in range(5):
            with weldnn.load(tmp_path / "e", device="cpu") as net:
                weights += [
                    weakref.ref(x.constant.array) for x in net._programs.graph().nodes[0].inputs if x and x.constant
                ]
    finally:
        gc.set_threshold(*thresholds)
    assert [array() is None for array in weights] == [True] * 5
    net.close()
    assert [spec.shape for spec in net.outputs] == [(1, 1200)]
    with pytest.raises(InputError, match="closed"):
        net.run(np.ones((1, 1200)))


@each_of(CuPy)
def test_a_result_on_the_gpu_holds_only_its_own_memory(held, lib):
    with weldnn.load(mixer(), device="cuda") as net:
        x = lib.put(frame().astype(np.float16))
        for _ in range(100):
            result = lib.take(net.run(x)["y"])
        assert len(held) < 60
    assert len(held) == 1
    del result
    assert not held


def test_asking_for_more_memory_than_the_gpu_has(held):
    """Half a terabyte is refused at once, so other users of the GPU notice nothing."""
    b = weldnn.Builder()
    column, row = b.input("column", ("n", 1)), b.input("row", (1, "n"))
    graph = b.build({"sum": column + row, "product": column * row})

    def feeds(n):
        return {"column": frame(0, (n, 1)), "row": frame(1, (1, n))}

    with pytest.raises(OutOfMemoryError, match=r"allocating \d+.* MB on the GPU failed: .*OUT_OF_MEMORY") as kept:
        weldnn.load(graph, device="cuda", shapes={name: x.shape for name, x in feeds(250_000).items()})
    assert kept.value and not held
    with weldnn.load(graph, device="cuda") as net:
        for _ in range(2):
            with pytest.raises(OutOfMemoryError):
                net.run(feeds(250_000))
            assert_array_equal(net.run(feeds(16))["sum"], sum(feeds(16).values()))


@pytest.mark.parametrize("source", ["graph", "engine"])
@pytest.mark.parametrize("call", ["cuMemAlloc", "cuMemHostRegister"])
def test_memory_running_out_at_each_allocation(held, monkeypatch, tmp_path, source, call):
    from cuda.bindings import driver

    model, allocate, allowed = mixer(), getattr(driver, call), None
    if source == "engine":
        with weldnn.load(model, device="cuda", shapes=[SHAPE]) as net:
            net.save(model := tmp_path / "mixer.weldnn")

    def scarce(*arguments):
        if allowed is None or next(allowed, False):
            return allocate(*arguments)
        return driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY, None

    monkeypatch.setattr(driver, call, scarce)
    for count in itertools.count():
        allowed, net, failure = itertools.repeat(True, count), None, None
        try:
            net = weldnn.load(model, device="cuda", shapes=[SHAPE])
            for way in WAYS.values():
                assert_mixed(way(net, frame()), frame())
        except OutOfMemoryError as error:
            failure = error
        allowed = None
        if net:
            with net:
                for way in WAYS.values():
                    assert_mixed(way(net, frame(1)), frame(1))
        assert not held, f"after {count} allocations"
        if not failure:
            break
    assert count >= 3


class CtrlC:
    """Interrupts on entering the n-th function of the runtime, which is where Python looks for signals."""

    def __init__(self, calls):
        self.calls = calls

    def __call__(self, at, event, argument):
        module, name = at.f_globals.get("__name__", ""), at.f_code.co_name
        if (
            module.startswith(("weldnn.runtime", "weldnn.net.queue", "weldnn.net.network", "weldnn.net.turns"))
            and name != "__exit__"
        ):
            while at := at.f_back:  # Python ignores an exception in a finaliser.
                if at.f_code.co_name == "finalize":
                    return
            if name not in ("finalize", "<genexpr>"):
                self.calls -= 1
                if self.calls == 0:
                    raise KeyboardInterrupt


@pytest.mark.parametrize("way", WAYS)
def test_ctrl_c_at_every_call_leaves_the_network_right(net, way):
    tracer = sys.gettrace()
    WAYS[way](net, frame())
    for calls in itertools.count(1):
        sys.settrace(CtrlC(calls))
        try:
            WAYS[way](net, frame(1))
            break
        except KeyboardInterrupt:
            pass
        finally:
            sys.settrace(tracer)
        assert_mixed(WAYS[way](net, frame(calls)), frame(calls))
    assert calls > 1


@pytest.mark.parametrize("where", ["host", "gpu"])
@each_of(CuPy)
def test_runs_leave_nothing_to_a_finaliser(gpu, lib, where):
    """Python would swallow a Ctrl-C that came during one."""
    x, finalisers = frame(0, (4, 20_000)), []
    given = lib.put(x) if where == "gpu" else x

    def watch(at, event, argument):
        name = at.f_code.co_name
        if at.f_globals.get("__name__", "").startswith("weldnn") and name in ("__del__", "finalize"):
            finalisers.append(name)

    def work():
        for _ in net.map(itertools.repeat(given, 50)):
            net.run(given)

    with weldnn.load(doubler(), device=gpu) as net:
        work()
        gc.collect()
        tracer = sys.gettrace()
        sys.settrace(watch)
        try:
            work()
        finally:
            sys.settrace(tracer)
    assert not finalisers


def test_a_real_ctrl_c(fast_device):
    script = """
import itertools, os, signal, sys, threading, weldnn
from tests.net.support import assert_mixed, frame, mixer
signal.signal(signal.SIGINT, signal.default_int_handler)
with weldnn.load(mixer(), device=sys.argv[1]) as net:
    try:
        for turn, _ in enumerate(net.map(itertools.repeat(frame()))):
            if turn == 20:
                threading.Timer(0.002, os.kill, (os.getpid(), signal.SIGINT)).start()
    except KeyboardInterrupt:
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        assert_mixed(net.run(frame(1)), frame(1))
print("right")
"""
    assert python(script, fast_device) == "right\n"


FORK = """
import os, sys, traceback, warnings, weldnn
from tests.net.support import doubler, frame
warnings.simplefilter("ignore", DeprecationWarning)
x, net = frame(0, (4, 20_000)), weldnn.load(doubler(), device=sys.argv[1])
before = net.run(x)["y"]
with net._turns.planning, net._turns.running:  # As if another thread were running.
    child = os.fork()
    if not child:
        try:
            assert (before == 2 * x).all()
            for use in (
                lambda: net.run(x), lambda: net.run(x[:1]), lambda: next(net.map([x])),
                lambda: weldnn.load(doubler(), device=sys.argv[1]).run(x),
            ):
                try:
                    print("right" if (use()["y"][0] == 2 * x[0]).all() else "wrong", flush=True)
                except weldnn.DeviceError as error:
                    print(error, flush=True)
            net.close()
        except BaseException:
            traceback.print_exc()
        os._exit(0)
assert os.waitpid(child, 0)[1] == 0
assert (net.run(x + 1)["y"] == 2 * x + 2).all() and (before == 2 * x).all()
"""


def test_a_forked_child_is_told_to_spawn_and_the_parent_goes_on(cpu_or_gpu):
    told = "the GPU was opened before this process forked; start workers with the 'spawn' method"
    assert python(FORK, cpu_or_gpu).splitlines() == [told if cpu_or_gpu == "cuda" else "right"] * 4


def test_after_a_fatal_error_on_cuda_every_use_says_to_restart(cuda):
    pytest.importorskip("cupy")
    script = """
import contextlib, os, cupy, weldnn
from tests.net.support import assert_mixed, frame, mixer
with weldnn.load(mixer(), device="cuda") as net:
    before = net.run(frame())
    cupy.RawKernel('extern "C" __global__ void fail() { asm("trap;"); }', "fail")((1,), (1,), ())
    with contextlib.suppress(Exception):
        cupy.cuda.Device().synchronize()
    for use in lambda: net.run(frame()), lambda: list(net.map([frame()])), lambda: weldnn.load(mixer()).run(frame()):
        try:
            use()
        except weldnn.DeviceError as error:
            print(error, flush=True)
assert_mixed(before, frame())
os._exit(0)  # CuPy's own cleaning up would fail.
"""
    lines = python(script).splitlines()
    assert len(lines) == 3 and all("until the process is restarted" in line for line in lines), lines
