"""Random graphs: through each pass, through the kernels, and through onnxruntime."""

import os
from dataclasses import replace

import numpy as np
import pytest

import weldnn
from tests.harness import assert_close
from tests.passes.joined_graphs import joined_model
from tests.passes.random_graphs import random_model
from tests.passes.wide_graphs import allowances, wide_model
from weldnn import formats
from weldnn.compiler import planner
from weldnn.devices.interpret import InterpretedProgram
from weldnn.graph.evaluate import evaluate
from weldnn.graph.options import PRECISIONS, Options
from weldnn.graph.trace import specialize
from weldnn.kernels.common.call import Target

SEEDS = range(40)
ON_GPU = range(12)
WIDE = range(*map(int, os.environ.get("WELDNN_TEST_SEEDS", "0:60").split(":")))
JOINED = WIDE[::3]


def concrete(model, feeds):
    return specialize(formats.read(model), {name: array.shape for name, array in feeds.items()})


@pytest.mark.parametrize("seed", SEEDS)
def test_each_pass_keeps_the_results(seed):
    model, feeds = random_model(seed)
    graph, stages = concrete(model, feeds), {}
    planner.lower(graph, Options(), Target(), stages.__setitem__)
    assert len(stages) > 1
    for name, stage in stages.items():
        results = {key: array.astype(np.float32) for key, array in evaluate(stage, feeds, np.float64).items()}
        assert_close(results, graph, feeds, note=f"after {name}")


@pytest.mark.parametrize("seed", SEEDS)
def test_the_reference_agrees_with_onnxruntime(seed):
    onnxruntime = pytest.importorskip("onnxruntime")
    model, feeds = random_model(seed)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])
    theirs = session.run(None, {name: np.ascontiguousarray(array) for name, array in feeds.items()})
    graph = concrete(model, feeds)
    assert_close(dict(zip(graph.outputs, theirs, strict=True)), graph, feeds)


@pytest.mark.parametrize(
    ("device", "seed"),
    [(device, seed) for device in ("cpu", "interpret", "cuda") for seed in (ON_GPU if device == "cuda" else SEEDS)],
    indirect=["device"],
)
def test_on_a_device(device, seed):
    model, feeds = random_model(seed, steps=5 if device == "cuda" else 9)
    precision = "fp32" if seed % 2 or device == "cpu" else PRECISIONS[1 + seed // 2 % 3]
    with weldnn.load(model, device=device, precision=precision) as net:
        assert_close(net.run(feeds), concrete(model, feeds), feeds, precision)


def precision_of(seed):
    return ("fp16", "fp32", "fp16", "bf16", "fp16", "tf32")[seed % 6]


@pytest.mark.parametrize("seed", WIDE)
def test_wide_graphs(kernel_device, seed):
    model, feeds = wide_model(seed)
    with weldnn.load(model, device=kernel_device, precision=precision_of(seed)) as net:
        results = net.run(feeds)
    for name, (expected, allowed) in allowances(concrete(model, feeds), feeds, precision_of(seed)).items():
        np.testing.assert_allclose(results[name], expected, rtol=0, atol=allowed, err_msg=name)


def test_wide_graphs_leave_little_room_for_a_wrong_result():
    """Some are so sensitive to rounding that any result would pass, but they are few."""
    shares = []
    for seed in range(60):
        model, feeds = wide_model(seed)
        outputs = allowances(concrete(model, feeds), feeds, precision_of(seed)).values()
        shares += [allowed / np.abs(expected).max() for expected, allowed in outputs if expected.any()]
    assert np.median(shares) < 0.005
    assert np.quantile(shares, 0.95) < 0.1


def latest_first(launches):
    """Another order that the waits allow. Where one is missing, a launch now runs before what it needs."""
    done = []
    while len(done) < len(launches):
        done.append(max(i for i, launch in enumerate(launches) if i not in done and set(launch.after) <= set(done)))
    return tuple(launches[i] for i in done)


@pytest.mark.parametrize("seed", JOINED[:4])
def test_joined_graphs_on_a_gpu(cuda, seed):
    model, feeds = joined_model(seed)
    with weldnn.load(model, device=cuda, precision="fp16") as net:
        assert_close(net.run(feeds), concrete(model, feeds), feeds, "fp16")


@pytest.mark.parametrize(
    ("draw", "seed"), [*((random_model, seed) for seed in range(100, 116)), *((joined_model, seed) for seed in JOINED)]
)
def test_launches_may_run_in_any_order_that_their_waits_allow(draw, seed):
    model, feeds = draw(seed)
    graph, target = concrete(model, feeds), Target(interpreted=True)
    lowered = planner.lower(graph, Options("fp16"), target)
    planned = planner.assemble(lowered, planner.untuned(lowered, target))
    plan = replace(planned.plan, launches=latest_first(planned.plan.launches))
    assert_close(InterpretedProgram(replace(planned, plan=plan)).run(feeds), graph, feeds, "fp16")
