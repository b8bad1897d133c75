"""Measures weldnn. The process that runs this loads no other framework."""

import contextlib
import fcntl
import functools
import json
import logging
import statistics
import threading
import time
from pathlib import Path
from unittest import mock

import numpy as np

import weldnn
from benchmarks.networks import pictures_for
from benchmarks.peer import gpu_alone, relative_error, serve
from benchmarks.services import compile_there, references_for, services_in
from weldnn import formats
from weldnn.compiler import planner
from weldnn.devices.opening import start_opening
from weldnn.graph.options import EIGHT_BITS
from weldnn.net.measuring import program_for
from weldnn.toolchain import loader


def graph_of(recipe, channels_last=False):
    """An operator, or a plain convolutional network where PyTorch may be missing. `channels_last` is of its ports."""
    b = weldnn.Builder()
    operations = {
        "conv": lambda x, w, bias, **options: b.conv(x, w.astype(recipe.inputs[0].dtype), bias, **options),
        "linear": lambda x, w, bias: b.linear(b.flatten(x), w, bias),
        "relu": lambda x: b.activation(x, "relu"),
        "relu6": lambda x: b.activation(x, "clip", floor=0, ceiling=6),
        "leaky": lambda x: b.activation(x, "relu", slope=0.1),
        "swish": lambda x: b.activation(x, "swish"),
        "mish": lambda x: b.activation(x, "mish"),
        "sigmoid": lambda x: b.activation(x, "sigmoid"),
        "add": lambda x, y: x + y,
        "mul": lambda x, y: x * y,
        "mean": b.global_pool,
        "concat": lambda *parts: b.concat(parts),
        "second_half": lambda x, start: b.slice(x, 1, start, None),
        "upsample": lambda x: b.resize(x, scales=(2, 2)),
        "max_pool": lambda x, size, **options: b.max_pool(x, size, **options),
        "pool_with_indices": lambda x: b.max_pool(x, 2, return_indices=True),
        "pick": lambda results, index: results[index],
        "unpool": lambda x, indices: b.max_unpool(x, indices, 2),
        "instance_norm": lambda x, scale, shift: b.affine(b.mvn(x, eps=1e-5), scale, shift),
        "mvn": lambda x, split_axis: b.mvn(x, split_axis, eps=1e-5),
        "weighted_sum": lambda *inputs, coeffs: b.eltwise(inputs, coeffs=coeffs),
        "shortcut": b.shortcut,
    }
    inputs = [b.input(name, x.shape, x.dtype) for name, x in feeds_of(recipe, channels_last, copy=False).items()]
    inputs = [b.transpose(x, (0, 3, 1, 2)) if channels_last else x for x in inputs]
    outputs = recipe.run(operations, inputs, [layer.weights for layer in recipe.layers])
    return b.build({f"y{i}": b.transpose(y, (0, 2, 3, 1)) if channels_last else y for i, y in enumerate(outputs)})


def feeds_of(recipe, channels_last=False, copy=True):
    arrays = [np.moveaxis(x, 1, -1) if channels_last else x for x in recipe.inputs]
    return {f"x{i}": np.ascontiguousarray(x) if copy else x for i, x in enumerate(arrays)}


def only(results):
    (y,) = results.values()
    return y


def median_seconds(function, runs):
    times = []
    for _ in range(runs + 3):
        start = time.perf_counter()
        function()
        times.append(time.perf_counter() - start)
    return statistics.median(times[3:])


@contextlib.contextmanager
def _tuning_alone(folder):
    """It has the GPU to itself, but lets the others on while it plans or waits for the compiler."""

    def stepping_aside(function):
        def call(*arguments, **options):
            if threading.current_thread() is not threading.main_thread():
                return function(*arguments, **options)
            fcntl.flock(lock, fcntl.LOCK_UN)
            try:
                return function(*arguments, **options)
            finally:
                fcntl.flock(lock, fcntl.LOCK_EX)

        return call

    with (
        gpu_alone(folder) as lock,
        mock.patch.object(loader, "build", stepping_aside(loader.build)),
        mock.patch.object(planner, "lower", stepping_aside(planner.lower)),
    ):
        yield


class Loaded:
    """A case with one plan."""

    def __init__(self, case, graph, feeds, tune, folder, channels_last=False):
        self.case, self.feeds, self.tune, self.channels_last = case, feeds, tune, channels_last
        options = {"precision": case.precision, "shapes": {name: x.shape for name, x in feeds.items()}}
        if case.precision in EIGHT_BITS:
            options["calibration"] = [pictures_for(case.name, 3, seed) for seed in (2, 3)]
        start = time.perf_counter()
        with _tuning_alone(folder) if tune else contextlib.nullcontext():
            self.net = weldnn.load(graph, device="cuda", tune=tune, **options)
        self.loading, self.program = time.perf_counter() - start, program_for(self.net, feeds)
        references = references_for(case, folder)
        with gpu_alone(folder):
            outputs, again = (list(self.net.run(feeds).values()) for _ in range(2))
            rough = self.program.gpu_seconds(feeds, runs=15)
        self.repeats = all(map(np.array_equal, outputs, again))
        self.error = relative_error([np.moveaxis(y, -1, 1) if channels_last else y for y in outputs], references)
        print(f"{self}: loaded in {self.loading:.0f} s, about {rough * 1e6:.0f} us, error {self.error:.1e}", flush=True)

    def __str__(self):
        return f"{self.case} {'tuned' if self.tune else 'untuned'}"

    def sizes(self):
        plan = self.program.plan
        return {
            "launches": len(plan.launches),
            "arena": plan.block_bytes("arena"),
            "weights": plan.block_bytes("constant"),
            "least_traffic": sum(map(plan.block_bytes, ("input", "output", "constant"))),
        }

    def launches(self):
        """Each one's time when it runs alone."""
        lines, times = [], [seconds for _, seconds in self.program.profile(self.feeds)]
        for launch, seconds in zip(self.program.plan.launches, times, strict=True):
            rates = f"{launch.flops / seconds / 1e12:5.0f} TFLOP/s {launch.traffic / seconds / 1e9:5.0f} GB/s"
            kernel = f"{launch.kernel.name}{list(launch.grid)} {launch.kernel.warps}w {launch.kernel.stages}s"
            lines.append(f"{seconds * 1e6:8.1f} us {rates} {launch.traffic / 1e6:7.2f} MB  {kernel:<36} {launch.label}")
        return "\n".join([f"{self}: {len(lines)} launches, {sum(times) * 1e6:.0f} us", *lines, "", ""])


def prepare(case, folder):
    start_opening("cuda")
    compile_there(folder)
    settings = json.loads((folder / "settings.json").read_text())
    if settings["launches"]:
        trials = logging.FileHandler(Path(settings["launches"]).with_name("trials.txt"))
        trials.setFormatter(logging.Formatter(f"{case} %(message)s"))
        (log := logging.getLogger("weldnn.tune")).addHandler(trials)
        log.setLevel(logging.DEBUG)
    tunings = {"both": (False, True), "tuned": (True,), "untuned": (False,)}[settings["plans"]]
    if case.is_operator:  # MVN gets the better of both layouts, as peers do.
        recipe, layouts = case.recipe(), (True, False) if "mvn" in case.name else (True,)
        plans = [Loaded(case, graph_of(recipe, x), feeds_of(recipe, x), tunings[-1], folder, x) for x in layouts]
    else:
        graph, feeds = formats.read(services_in(folder).export(case.name)), {"x0": pictures_for(case.name, case.batch)}
        plans = [Loaded(case, graph, feeds, tune, folder) for tune in tunings]
    return functools.partial(_measure, plans, settings["launches"])


def _measure(plans, launches):
    last, figures = plans[-1], {}
    for one in plans:
        seconds, key = one.program.gpu_seconds(one.feeds, runs=100), "seconds" if one.tune else "untuned"
        figures[key] = min(seconds, figures.get(key, seconds))
        figures |= {"channels_last": seconds} if one.channels_last else {}
    if last.tune and not last.case.is_operator:
        figures |= {"tuning": last.loading, "host_to_host": median_seconds(lambda: last.net.run(last.feeds), 10)}
    if launches:
        with open(launches, "a") as file:
            file.writelines(one.launches() for one in plans)
    checks = {"error": float(np.max([one.error for one in plans])), "repeats": all(one.repeats for one in plans)}
    return figures | last.sizes() | checks


if __name__ == "__main__":
    serve(prepare)
