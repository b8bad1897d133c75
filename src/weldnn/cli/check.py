"""`weldnn check`."""

import json
import shlex
from dataclasses import asdict
from typing import Annotated

import numpy as np
import typer

from weldnn.cli import arrays, calibrating, display, options
from weldnn.cli import picture_options as pictures
from weldnn.graph.options import EIGHT_BITS
from weldnn.net import comparison, signature


def check(
    context: typer.Context,
    model: options.Model,
    sample: options.Sample = None,
    weights: options.Weights = None,
    as_json: options.Json = False,
    device: options.Device = "auto",
    precision: options.Precision = None,
    shape: options.Shapes = None,
    tensor: options.Tensors = None,
    keep_fp32: options.KeepFp32 = None,
    calibrate: options.Calibrate = None,
    tolerance: Annotated[
        float | None,
        typer.Option(min=0, max=1, metavar="SHARE", help="The error allowed, as a share of a tensor's largest value."),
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
    """Compare a device and precision with the reference, and name the first layer that departs."""
    graph, chosen = calibrating.settled(context.params, device, options.parse_shapes(shape))
    precision = chosen.precision
    feeds = arrays.sample(graph, sample, options.parse_shapes(shape))
    _, shapes = signature.admit_shapes(graph, {name: array.shape for name, array in feeds.items()})
    feeds = {name: x if x.shape == shapes[name] else x[:1] for name, x in feeds.items()}  # Pictures may run apart.
    report = comparison.compare(graph, feeds, device, chosen, tolerance)
    if report.device == "cpu" and precision not in ("fp32", *EIGHT_BITS):
        display.note(f"warning: the CPU computes in float32, so this says nothing about {precision}")
        precision = "fp32"
    if as_json:
        print(json.dumps({"model": str(model), "precision": precision, "agrees": report.agrees, **asdict(report)}))
    else:
        _show(report, precision)
    if not report.agrees:
        raise typer.Exit(1)


def _show(report: comparison.Report, precision: str) -> None:
    display.table(
        {"Output": "<", "Largest": ">", "Error": ">", "Not finite": ">"},
        ([name, f"{one.largest:.5g}", f"{one.error:.2g}", str(one.not_finite)] for name, one in report.outputs.items()),
    )
    verdict = "agrees with the reference within" if report.agrees else "departs from the reference by more than"
    rows = [("Result", f"{report.device} in {precision} {verdict} {report.tolerance:g}")]
    if departure := report.departure:
        rows.append(("First layer", f"{display.layers(departure.layers)} ({departure.operation})"))
        rows.append(("Cause", _cause(departure.difference, precision)))
    elif not report.agrees:
        rows.append(("First layer", "none: each launch agrees with its own reference"))
    if report.remedy:
        rows.append(("Remedy", " ".join(f"--keep-fp32 {shlex.quote(name)}" for name in report.remedy)))
    print()
    display.facts(rows)


def _cause(difference: comparison.Difference, precision: str) -> str:
    most = float(np.finfo(np.float16).max)
    if difference.misordered:
        return f"{difference.error:.2g} of its results differ, and no near tie explains that"
    if not difference.not_finite:
        return f"an error of {difference.error:.2g}"
    if most < difference.largest < float(np.finfo(np.float32).max):
        return f"overflow: it reaches {difference.largest:.5g}, and fp16 ends at {most:.0f}"
    return f"{difference.not_finite} values are not finite: its input or weights may overflow in {precision}"
