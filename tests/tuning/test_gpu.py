"""Races, tuning, real sizes, and what gets loaded."""

import itertools
import logging
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from cuda.bindings import driver

import weldnn
from tests import networks
from tests.harness import Case, assert_close
from tests.stand_in.kernels import Node
from weldnn.kernels.common.call import Target
from weldnn.kernels.elementwise.pointwise import Pointwise
from weldnn.net.measuring import program_for
from weldnn.toolchain import build


@pytest.mark.parametrize("precision", ["fp16", "fp32"])
def test_100_replays_give_the_same_bits(cuda, precision):
    case = Case(lambda t: networks.branches(t, 28))
    other = {name: -array for name, array in case.feeds.items()}
    with weldnn.load(case.free, device=cuda, precision=precision) as net:
        first = net.run(case.feeds)
        assert_close(first, case.graph, case.feeds, precision)
        for _ in range(100):
            net.run(other)
            assert all(array.tobytes() == first[name].tobytes() for name, array in net.run(case.feeds).items())


@pytest.mark.parametrize(("gpu", "shape"), [("stand-in", (1, 64, 4, 4)), ("cuda", (2, 64, 14, 14))], indirect=["gpu"])
def test_tuning_is_right_and_is_done_once(gpu, shape, tmp_path, monkeypatch, caplog):
    from weldnn.runtime.graph import LaunchGraph

    monkeypatch.setenv("WELDNN_CACHE_DIR", str(tmp_path))
    case = Case(lambda t: t.activation(t.conv(t.x(*shape), t.w(64, 64, 3, 3), t.w(64), padding=1), "relu"))
    with weldnn.load(case.free, device=gpu, precision="fp16", tune=True) as net:
        first = net.run(case.feeds)
    assert_close(first, case.graph, case.feeds, "fp16")
    assert "dropped" not in caplog.text
    assert list(tmp_path.glob("*.tuning"))

    def forbidden(*arguments, **keywords):
        pytest.fail("the second load compiled or timed something")

    for owner, name in (build, "_here"), (build, "_workers"), (LaunchGraph, "seconds"):
        monkeypatch.setattr(owner, name, forbidden)
    with weldnn.load(case.free, device=gpu, precision="fp16", tune=True) as net:
        np.testing.assert_array_equal(net.run(case.feeds)["y0"], first["y0"])


def test_the_tuner_drops_a_candidate_with_wrong_results(gpu, tmp_path, monkeypatch, caplog):
    """The wrong one skips most of the work, so it would be the fastest."""
    monkeypatch.setenv("WELDNN_CACHE_DIR", str(tmp_path))
    configs, call = Pointwise.configs, Pointwise.call
    monkeypatch.setattr(Pointwise, "configs", lambda *a: [configs(*a)[0], configs(*a)[0]._replace(warps=1)])
    monkeypatch.setattr(Pointwise, "call", lambda s, c: replace(call(s, c), grid=(1,)) if c.warps == 1 else call(s, c))
    case = Case(lambda t: t.x(64, 256) * 2)
    with caplog.at_level(logging.WARNING), weldnn.load(case.free, device=gpu, tune=True) as net:
        np.testing.assert_array_equal(net.run(case.feeds)["y0"], case.feeds["x0"] * 2)
    assert "dropped" in caplog.text and "warps=1" in caplog.text


def test_the_tuner_takes_the_fastest_candidate(stand_in):
    """On the stand-in's clock, that is the one with the fewest programs."""
    case = Case(lambda t: t.x(64, 256) * 2)
    (work,) = case.lower(target=Target(sms=4)).work
    grids = [work.task.call(config).grid[0] for config in work.task.configs(Target(sms=4))]
    with weldnn.load(case.free, device="cuda", tune=True) as net:
        assert program_for(net, case.feeds).plan.launches[0].grid[0] == min(grids) < grids[0]


def test_the_tuner_drops_a_candidate_that_differs_from_itself(stand_in, monkeypatch, caplog):
    """By one bit, which is well within rounding."""
    run, turns = Node.run, itertools.count()

    def unsteady(node):
        run(node)
        if node.grid[0] == 4:
            node.blocks[-1].bytes[0] ^= next(turns) // 2 % 2

    monkeypatch.setattr(Node, "run", unsteady)
    case = Case(lambda t: t.x(64, 256) * 2)
    with weldnn.load(case.free, device="cuda", tune=True) as net:
        np.testing.assert_array_equal(net.run(case.feeds)["y0"], case.feeds["x0"] * 2)
        assert program_for(net, case.feeds).plan.launches[0].grid[0] != 4
    assert "dropped" in caplog.text


def test_memory_running_out_at_each_allocation_of_the_tuner(stand_in):
    case, failures = Case(lambda t: t.x(8, 16) * t.w(16)), []
    for count in itertools.count():
        stand_in.fail("cuMemAlloc", driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY, after=count)
        try:
            with weldnn.load(case.free, device="cuda", tune=True) as net:
                assert_close(net.run(case.feeds), case.graph, case.feeds)
            break
        except weldnn.OutOfMemoryError as error:
            failures.append(error)
        assert stand_in.held().keys() <= {"Stream"}, f"after {count} allocations"
    assert len(failures) > 5


@pytest.mark.parametrize(
    ("gpu", "sizes"),
    [("stand-in", (8, 320, 256)), ("cuda", (8, 1 << 16, 1 << 11, 1 << 12, 1 << 13))],
    indirect=["gpu"],
)
def test_a_new_size_compiles_ahead_for_later_ones(gpu, sizes, tmp_path, monkeypatch):
    """Even with a cache that cannot be written."""
    (tmp_path / "file").touch()
    monkeypatch.setenv("WELDNN_CACHE_DIR", str(tmp_path / "file" / "cache"))
    monkeypatch.setenv("WELDNN_JOBS", "4")
    b, kernels = weldnn.Builder(), []
    x = b.input("x", ("pixels", 64))
    with weldnn.load(b.build(b.linear(x, np.ones((256, 64)))), device=gpu, precision="fp16") as net:
        for pixels in sizes:
            feeds = {"x": np.ones((pixels, 64), np.float32)}
            assert (net.run(feeds)["output"] == 64).all()
            kernels += program_for(net, feeds).plan.kernels
            if pixels == sizes[1]:
                for name in "_here", "_workers":
                    monkeypatch.setattr(build, name, lambda: pytest.fail("it compiled"))
    assert len(set(kernels)) >= 3


def test_a_tensor_of_more_than_2_to_the_31_elements(cuda):
    """It is made and reduced on the GPU. Each row's sum depends on every element's having its own address."""
    random = np.random.default_rng(0)
    rows, columns = random.integers(0, 256, (33_000, 1), np.uint8), random.integers(0, 256, (1, 66_000), np.uint8)
    case = Case(lambda t: t.reduce(t.cast(t.map("min", t.given(rows), t.given(columns)), np.float16), "mean", [1]))
    assert case.plan().block_bytes("arena") > 2 << 31
    means = np.minimum(np.arange(256)[:, None], columns).mean(1)
    np.testing.assert_allclose(case.run(cuda)["y0"], means[rows], rtol=2.0**-10)


def test_neither_torch_nor_a_cuda_library_is_loaded(cuda):
    script = """
import re, sys, numpy as np, weldnn
y = weldnn.ops.conv(np.ones((1, 8, 4, 4)), np.ones((8, 8, 1, 1)), device="cuda")
assert (y == 8).all(), y
assert "torch" not in sys.modules
libraries = set(re.findall(r"lib(?:torch|cudnn|cublas|cudart)\\S*", open("/proc/self/maps").read()))
assert not libraries, libraries
"""
    environment = os.environ | {"PYTHONPATH": str(Path(weldnn.__file__).parents[1])}
    done = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
