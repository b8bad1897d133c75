"""Small graphs with their inputs, run on a device and compared with the float64 reference."""

import contextlib
import math
from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest

from weldnn import Builder
from weldnn.compiler import fusion, planner
from weldnn.devices.interpret import InterpretedProgram
from weldnn.devices.opening import open_device
from weldnn.graph.core import Value
from weldnn.graph.evaluate import evaluate
from weldnn.graph.options import Options
from weldnn.graph.trace import specialize
from weldnn.kernels.common.call import Target

UNIT = {"fp32": 1e-5, "tf32": 2.0**-11, "fp16": 2.0**-11, "bf16": 2.0**-8}
"""One rounding. That of fp32 is a sum's in another order, or a fast exponential's; tf32 in its place is 30 times it."""


class Sketch(Builder):
    """A builder that makes up its inputs and weights."""

    def __init__(self, dtype=np.float32):
        super().__init__()
        self.dtype, self.feeds, self.random = dtype, {}, np.random.default_rng(0)

    def given(self, array):
        name = f"x{len(self.feeds)}"
        self.feeds[name] = array
        return self.input(name, array.shape, array.dtype)

    def x(self, *shape):
        return self.given(self.random.standard_normal(shape).astype(self.dtype))

    def w(self, *shape):
        """Weights that keep a product's values near 1."""
        return (self.random.standard_normal(shape) / math.sqrt(math.prod(shape[1:]))).astype(self.dtype)

    def mix(self, x, channels, filters=8, rank=2):
        """A 1x1 convolution. What it reads is stored narrow, and what it writes has its channels last."""
        return self.conv(x, self.w(filters, channels, *[1] * rank))


class Case:
    """What `draw` makes on a `Sketch`: a tensor, or several."""

    def __init__(self, draw, dtype=np.float32):
        sketch = Sketch(dtype)
        made = draw(sketch)
        values = [made] if isinstance(made, Value) else made
        self.free, self.feeds = sketch.build({f"y{i}": value for i, value in enumerate(values)}), sketch.feeds
        self.graph = specialize(self.free, {name: array.shape for name, array in self.feeds.items()})

    def lower(self, precision="fp32", target=None):
        return planner.lower(self.graph, Options(precision), target or Target())

    def plan(self, precision="fp32", target=None):
        """The untuned plan, by default for an H100."""
        lowered = self.lower(precision, target)
        return planner.assemble(lowered, planner.untuned(lowered, target or Target())).plan

    def kernels(self, precision="fp32"):
        return [launch.kernel.name for launch in self.plan(precision).launches]

    def run(self, device, precision="fp32"):
        with contextlib.closing(open_device(device, Options(precision)).prepare(self.graph, False)) as program:
            return program.run(self.feeds)

    def check(self, device, precision="fp32"):
        assert_close(self.run(device, precision), self.graph, self.feeds, precision)


def rounded(array, precision):
    if precision == "tf32":
        fraction, exponent = np.frexp(array)
        return np.ldexp(np.rint(fraction * 2048) / 2048, exponent)
    narrow = {"fp32": np.float32, "fp16": np.float16, "bf16": ml_dtypes.bfloat16}[precision]
    return array.astype(narrow).astype(array.dtype)


def assert_close(results, graph, feeds, precision="fp32", note=""):
    """Floats may be off by twice what a plain run in this precision is, and one rounding. Others must be equal."""

    def round_off(value, array):
        return rounded(array, "fp16" if value.dtype == np.float16 else precision) if value.dtype.kind == "f" else array

    exact, baseline = evaluate(graph, feeds, np.float64), evaluate(graph, feeds, np.float32, round_off)
    assert list(results) == list(exact)
    for name, expected in exact.items():
        actual, dtype, where = results[name], graph.outputs[name].dtype, f"{name} {note}"
        assert (actual.dtype, actual.shape) == (dtype, expected.shape), where
        if dtype.kind != "f":
            np.testing.assert_array_equal(actual, expected, err_msg=where)
            continue
        finite = np.isfinite(expected)
        rounding = np.abs(baseline[name][finite] - expected[finite]).max(initial=0)
        assert np.isfinite(rounding), f"{where}: the case overflows in {precision}"
        unit = UNIT["fp16" if dtype == np.float16 else precision] * np.abs(expected[finite]).max(initial=0)
        np.testing.assert_allclose(actual, expected, rtol=0, atol=2 * rounding + unit, err_msg=where)


def across_precisions(names):
    """Each case interpreted in every precision. The GPU, where each kernel costs a compile, takes them in turns."""
    turns = "fp16", "fp32", "bf16", "fp16", "tf32"
    rows = [("interpret", precision, name) for name in names for precision in UNIT]
    rows += [("cuda", turns[i % len(turns)], name) for i, name in enumerate(names)]
    return pytest.mark.parametrize(("kernel_device", "precision", "name"), rows, indirect=["kernel_device"])


class Forced:
    """A case lowered for a real GPU, to be run with chosen configurations, in the interpreter too."""

    def __init__(self, case, device, precision="fp32", **smaller):
        """`smaller` has fields of `Target`, to reach with small tensors what only large ones would."""
        self.case, self.precision = case, precision
        self.backend = open_device(device, Options(precision)) if device == "cuda" else None
        self.target = replace(self.backend.loader.target if self.backend else Target(), **smaller)
        lowered = case.lower(precision, self.target)
        self.lowered = replace(lowered, fusions=fusion.offers(lowered.apart, self.target))
        self.fuse()

    def fuse(self, *fusions):
        """Takes these of the fusions on offer, and runs the other layers apart."""
        fused = {id(one.work) for one in fusions}
        work = fusion.cheapest(self.lowered.apart, fusions, lambda work: id(work) not in fused)
        self.lowered = replace(self.lowered, work=work)

    def task(self, kind):
        (task,) = (work.task for work in self.lowered.work if isinstance(work.task, kind))
        return task

    def choices(self, task=None, choice=None):
        """The untuned choices, but for one task's. The others take the interpreter's large tiles there."""
        target = self.target if self.backend or task is None else replace(self.target, interpreted=True)
        untuned = planner.untuned(self.lowered, target)
        return [choice if work.task is task else own for work, own in zip(self.lowered.work, untuned, strict=True)]

    @contextlib.contextmanager
    def program(self, choices, schedule=planner.DEFAULT_SCHEDULE):
        planned = planner.assemble(self.lowered, choices)
        plan = planner.scheduled(planned.plan, schedule)
        if self.backend:
            with self.backend.loader.gpu:
                program = self.backend.load(self.lowered, list(choices))
                assert program.plan.kernels == plan.kernels, "a configuration gave way to another"
                program.reschedule(plan)
        else:
            program = InterpretedProgram(replace(planned, plan=plan))
        with contextlib.closing(program):
            yield program

    def check(self, task=None, choice=None, runs=1):
        """A second run shows whether the first left its counters as it found them."""
        with self.program(self.choices(task, choice)) as program:
            for run in range(runs):
                feeds = {name: np.roll(array, run) for name, array in self.case.feeds.items()}
                assert_close(program.run(feeds), self.case.graph, feeds, self.precision, f"{choice}, run {run}")
