"""The tiles that a GPU uses and the tuner tries, which are far smaller than the interpreter's own."""

import numpy as np
import pytest

from tests import networks
from tests.harness import Case, Forced, assert_close
from tests.kernels.test_conv import CASES
from tests.kernels.test_families import ALONE
from weldnn.compiler import assemble
from weldnn.compiler.assemble import Choice
from weldnn.kernels.conv.depthwise import Depthwise
from weldnn.kernels.conv.implicit_gemm import Convolution
from weldnn.kernels.conv.problem import ConvConfig
from weldnn.kernels.elementwise.pointwise import Pointwise
from weldnn.kernels.indexing.resample import Resample
from weldnn.kernels.matmul.batched import MatrixProduct
from weldnn.kernels.pooling.pool import Pooling
from weldnn.kernels.reduction.reduce import Reduction
from weldnn.kernels.reduction.rowwise import Rowwise
from weldnn.plan.plan import Schedule, ScheduleFlags


def residual(x, w, y, **attributes):
    return lambda t: t.activation(t.conv(t.x(*x), t.w(*w), t.w(w[0]), **attributes) + t.x(*y), "relu")


CONVS = CASES | {
    "residual": residual((2, 40, 7, 9), (44, 40, 3, 3), (2, 44, 7, 9), padding=1),
    "residual 1x1": residual((3, 96, 7, 9), (40, 96, 1, 1), (3, 40, 7, 9)),
    "strided": residual((2, 40, 13, 18), (44, 40, 3, 4), (2, 44, 7, 6), stride=(2, 3), padding=1),
    "strided 3-D": residual((1, 16, 5, 7, 9), (16, 16, 1, 1, 3), (1, 16, 3, 5, 4), stride=2, padding=[0, 1, 0]),
    "residual 3-D": residual((1, 16, 3, 5, 6), (16, 16, 2, 1, 3), (1, 16, 2, 5, 6), padding=[0, 0, 1]),
}
SMALL, LARGE, TMA = ConvConfig(32, 32, 32, 4, 3), ConvConfig(64, 32, 32, 4, 3), ConvConfig(64, 64, 32, 4, 3)
HAND_MADE = [
    ("residual", "fp16", SMALL),
    ("residual", "fp32", LARGE._replace(early=True)),
    ("residual", "fp16", LARGE._replace(split_k=4, early=True)),
    ("residual", "tf32", SMALL._replace(split_k=3)),
    ("residual 1x1", "bf16", LARGE._replace(split_k=8)),
    ("residual", "fp16", ConvConfig(128, 64, 32, 4, 3, swap_ab=True)),
    ("3x3", "fp16", LARGE._replace(depth=16, split_k=2)),
    ("groups", "fp16", LARGE._replace(split_k=2)),
    ("transposed", "fp16", SMALL._replace(columns=16, split_k=2)),
    ("projection shortcut", "fp32", SMALL._replace(split_k=2)),
    ("residual", "fp16", TMA._replace(box=(1, 4, 16))),
    ("residual", "bf16", TMA._replace(box=(2, 8, 4), early=True, persistent=2)),
    ("residual 1x1", "tf32", TMA._replace(box=(64,))),
    ("residual 1x1", "fp16", TMA._replace(box=(64,), persistent=2, swap_ab=True)),
    ("residual 3-D", "fp16", TMA._replace(box=(1, 2, 4, 8), depth=16)),
    ("asymmetric dilated", "fp16", TMA._replace(box=(1, 8, 8), depth=16)),
    ("projection shortcut", "fp16", TMA._replace(box=(2, 4, 8), depth=16)),
    ("transposed", "fp16", TMA._replace(box=(1, 8, 8), depth=16)),
    ("residual", "fp16", TMA._replace(box=(1, 4, 16), split_k=4, early=True)),
    ("residual 1x1", "bf16", TMA._replace(rows=16, box=(16,), swap_ab=True, split_k=2)),
    ("projection shortcut", "tf32", TMA._replace(rows=32, box=(1, 4, 8), depth=16, split_k=3)),
    ("strided", "fp16", TMA._replace(box=(2, 4, 8))),
    ("strided", "tf32", TMA._replace(rows=96, box=(1, 12, 8))),
    ("strided 3-D", "fp16", TMA._replace(box=(1, 4, 4, 4), depth=16, persistent=2)),
    ("residual", "fp16", TMA._replace(rows=80, box=(2, 8, 5))),
    ("residual", "fp16", TMA._replace(rows=96, box=(1, 6, 16), early=True, persistent=2)),
    ("residual 1x1", "tf32", TMA._replace(rows=160, box=(160,), swap_ab=True)),
    ("projection shortcut", "bf16", TMA._replace(rows=48, box=(3, 4, 4), depth=16)),
]


@pytest.mark.parametrize(
    ("name", "precision", "config"), HAND_MADE, ids=[f"{i}-{row[0]}-{row[1]}" for i, row in enumerate(HAND_MADE)]
)
def test_convolution_with_a_given_configuration(kernel_device, name, precision, config):
    forced = Forced(Case(CONVS[name]), kernel_device, precision)
    if config.box and forced.target.arch < 90:
        pytest.skip("this GPU has no TMA")
    specialized = HAND_MADE.index((name, precision, config)) % 3 == 0
    forced.check(forced.task(Convolution), Choice(config, specialized), runs=1 + (config.split_k > 1))


TASKS = {
    "conv": (Convolution, CONVS["residual"]),
    "conv 1x1": (Convolution, CONVS["1x1 stride 2"]),
    "depthwise": (Depthwise, CONVS["depthwise"]),
    "matmul": (MatrixProduct, lambda t: t.matmul(t.x(2, 70, 75), t.x(75, 40))),
    "pointwise": (Pointwise, lambda t: t.transpose(t.x(70, 45), (1, 0)) + t.x(45, 70)),
    "pool": (Pooling, lambda t: t.max_pool(t.x(2, 70, 5, 7), 2, padding=1, return_indices=True)),
    "reduce": (Reduction, lambda t: t.reduce(t.x(700, 37), "mean", [0])),
    "moments": (Reduction, lambda t: t.mvn(t.x(2, 3, 90, 101), 1)),
    "argmax": (Reduction, ALONE["argmax with ties"]),
    "resample": (Resample, lambda t: t.resize(t.x(1, 3, 9, 7), sizes=(21, 40), mode="linear")),
    "rowwise": (Rowwise, lambda t: t.softmax(t.x(37, 100))),
}


@pytest.mark.parametrize("name", TASKS)
def test_candidates(kernel_device, name):
    """A spread of them, with sizes passed and compiled in by turns. The tuner's own tests try all on a GPU."""
    kind, draw = TASKS[name]
    forced = Forced(Case(draw), kernel_device, "fp16")
    task = forced.task(kind)
    configs = task.configs(forced.target)
    assert configs[0] == task.untuned(forced.target)
    picks = np.linspace(0, len(configs) - 1, 2 if kernel_device == "cuda" else 4).round().astype(int)
    for turn, index in enumerate(picks):
        forced.check(task, Choice(configs[index], specialized=turn % 2 == 1))


@pytest.mark.parametrize(
    ("name", "run"), [("depthwise", 1), ("depthwise", 3), ("depthwise 5x5 odd", 2), ("depthwise 3-D", 4)]
)
def test_depthwise_runs(kernel_device, name, run):
    forced = Forced(Case(CONVS[name]), kernel_device, "fp16")
    task = forced.task(Depthwise)
    forced.check(task, Choice(task.untuned(forced.target)._replace(rows=64, columns=16, run=run)))


SPLIT = {
    "sum": lambda t: t.reduce(t.x(5, 130), "sum", [1]),
    "max of negatives": lambda t: t.reduce(t.x(130, 5) - 9, "max", [0]),
    "min of integers": lambda t: t.reduce(t.given(t.random.integers(1, 999, (5, 130))), "min", [1]),
    "moments far from zero": lambda t: t.mvn(t.given(t.random.normal(1e4, 1, (3, 33, 35)).astype(np.float32)), 1),
}


@pytest.mark.parametrize("name", SPLIT)
def test_split_reductions(kernel_device, name):
    """With 11 parts, the last ones are empty and there are more parts than a tile has columns."""
    forced = Forced(Case(SPLIT[name]), kernel_device)
    task = forced.task(Reduction)
    for columns, split in (128, 3), (8, 11) if "moments" not in name else (128, 11):
        config = task.untuned(forced.target)._replace(rows=4, columns=columns, split=split)
        forced.check(task, Choice(config), runs=2)


def test_no_schedule_changes_a_bit(kernel_device):
    forced = Forced(Case(lambda t: networks.branches(t, 6)), kernel_device, "fp16")
    everything = ~Schedule(0)
    schedules = range(everything + 1) if kernel_device == "cuda" else [0, Schedule.BACKWARDS, everything]
    results = []
    for schedule in schedules:
        with forced.program(forced.choices(), schedule) as program:
            results.append(program.run(forced.case.feeds))
    assert_close(results[0], forced.case.graph, forced.case.feeds, "fp16")
    for schedule, result in zip(schedules, results, strict=True):
        for name, array in result.items():
            np.testing.assert_array_equal(array, results[0][name], err_msg=f"{name} with {Schedule(schedule)!r}")


WIDE = {name: CONVS[name] for name in ("3x3", "depthwise")} | {
    name: ALONE[name]
    for name in (
        "unpool any indices",
        "max pool ceil",
        "sum of rows",
        "argmin of integers",
        "long centring",
        "softmax",
        "cubic resize",
        "batched matmul",
    )
}


@pytest.mark.parametrize("name", WIDE)
def test_64_bit_offsets(kernel_device, monkeypatch, name):
    monkeypatch.setattr(assemble, "_WIDE", 1)
    case = Case(WIDE[name])
    assert all(launch.arguments[0] == ScheduleFlags("i64") for launch in case.plan().launches)
    case.check(kernel_device)
