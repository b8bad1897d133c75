"""`weldnn bench`."""

import json
import statistics
import time
from typing import Annotated, Any

import numpy as np
import typer

import weldnn
from weldnn.cli import arrays, calibrating, display, options
from weldnn.cli import picture_options as pictures
from weldnn.errors import InputError
from weldnn.graph.options import EIGHT_BITS
from weldnn.graph.types import RUN, Array
from weldnn.net import measuring, signature
from weldnn.net.loading import read_model

_SECONDS, _FEWEST_RUNS, _MOST_RUNS = 2.0, 3, 1000


def bench(
    context: typer.Context,
    model: options.Model,
    sample: options.Sample = None,
    weights: options.Weights = None,
    as_json: options.Json = False,
    device: options.Device = "auto",
    precision: options.Precision = None,
    tune: options.Tune = False,
    shape: options.Shapes = None,
    tensor: options.Tensors = None,
    keep_fp32: options.KeepFp32 = None,
    calibrate: options.Calibrate = None,
    runs: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="How many runs to time. By default, two seconds' worth.")
    ] = None,
    size: pictures.Size = None,
    fit: pictures.Fit = None,
    mean: pictures.Mean = None,
    std: pictures.Std = None,
    bgr: pictures.Bgr = None,
    fill: pictures.Fill = None,
    crop: pictures.Crop = None,
    antialias: pictures.Antialias = None,
    cubic: pictures.Cubic = None,
) -> None:
    """Time a model: on the GPU, from host to host, and layer by layer."""
    given, start = options.parse_shapes(shape), time.perf_counter()
    graph, own = read_model(model, weights, tensor)
    reading = time.perf_counter() - start
    feeds = arrays.sample(graph, sample, given)
    shapes, start = {name: array.shape for name, array in feeds.items()}, time.perf_counter() - reading
    own = own.in_precision(precision)
    with weldnn.load(
        graph,
        device=device,
        precision=own.precision,
        outputs=tensor or None,
        shapes=shapes,
        tune=tune,
        keep_fp32=[*own.keep_fp32, *(keep_fp32 or ())],
        calibration=calibrating.inputs_for(context.params, device, shapes) or own.scales,
    ) as net:
        loading = time.perf_counter() - start
        report = {
            "model": str(model),
            "device": net.device,
            "precision": "fp32" if net.device == "cpu" and net.precision not in EIGHT_BITS else net.precision,
        }
        timings = {"inputs": shapes, "load_seconds": loading, **_measure(net, feeds, runs)}
    if as_json:
        print(json.dumps(report | timings))
    else:
        _show(report | timings)


def _measure(net: weldnn.Net, feeds: dict[str, Array], runs: int | None) -> dict[str, Any]:
    seconds = _latencies(net, feeds, runs)
    specs = {spec.name: spec for spec in (*net.inputs, RUN)}
    count, batched = signature.pictures_apart(specs, {name: x.shape for name, x in feeds.items()}) or (1, [])
    if not count:
        raise InputError("a batch of 0 leaves nothing to time")
    if batched:
        display.note(f"the model is fixed at batch 1, so it runs {count} times; the table is of one picture")
        feeds = feeds | {name: feeds[name][:1] for name in batched}
    programs = measuring.programs_run(net, feeds)
    on_gpu = net.device.startswith("cuda")
    plans = [(one, given) for one, given in programs if hasattr(one, "plan")]
    return {
        "runs": len(seconds),
        "gpu_seconds": count * sum(one.gpu_seconds(given, len(seconds)) for one, given in plans) if on_gpu else None,
        "host_seconds": {
            "median": statistics.median(seconds),
            "min": min(seconds),
            "p99": float(np.percentile(seconds, 99)),
        },
        "steps": [step for one, given in programs for step in measuring.steps(one, given)],
    }


def _latencies(net: weldnn.Net, feeds: dict[str, Array], runs: int | None) -> list[float]:
    net.run(feeds)  # The first run also pins memory and, on the CPU, folds the weights.
    seconds: list[float] = []
    deadline = time.perf_counter() + _SECONDS
    while len(seconds) < (runs or _MOST_RUNS):
        start = time.perf_counter()
        if not runs and len(seconds) >= _FEWEST_RUNS and start > deadline:
            break
        net.run(feeds)
        seconds.append(time.perf_counter() - start)
    return seconds


def _show(report: dict[str, Any]) -> None:
    steps, host = report["steps"], report["host_seconds"]
    total = sum(step["seconds"] for step in steps)
    columns = {"#": ">", "Operation": "<", "Layers": "<", "µs": ">", "Share": ">"}
    if report["device"] != "cpu":
        columns |= {"TFLOP/s": ">", "GB/s": ">"}
    display.table(columns, (_row(index, step, total)[: len(columns)] for index, step in enumerate(steps)))
    rows = [
        ("Model", report["model"]),
        *(("Input", f"{name}: {'x'.join(map(str, shape))}") for name, shape in report["inputs"].items()),
        ("Device", f"{report['device']}, {report['precision']}"),
        ("Loading", f"{report['load_seconds']:.2f} s"),
        ("Steps alone", f"{total * 1e3:.3f} ms in {len(steps)} steps"),
    ]
    if report["gpu_seconds"] is not None:
        rows.append(("GPU time", f"{report['gpu_seconds'] * 1e3:.3f} ms"))
    spread = f"median of {report['runs']}; best {host['min'] * 1e3:.3f}, 99th percentile {host['p99'] * 1e3:.3f}"
    print()
    display.facts([*rows, ("Host to host", f"{host['median'] * 1e3:.3f} ms ({spread})")])


def _row(index: int, step: dict[str, Any], total: float) -> list[str]:
    seconds = step["seconds"]
    return [
        str(index),
        step["operation"],
        display.layers(step["layers"]),
        f"{seconds * 1e6:,.1f}",
        f"{seconds / total:.1%}" if total else "",
        f"{step['flops'] / seconds / 1e12:,.1f}" if step["flops"] and seconds else "",
        f"{step['bytes'] / seconds / 1e9:,.0f}" if step["bytes"] and seconds else "",
    ]
