"""`weldnn run`."""

import contextlib
import json
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

import weldnn
from weldnn.cli import arrays, calibrating, display, options
from weldnn.cli import picture_options as pictures
from weldnn.errors import InputError
from weldnn.graph.types import Array

_STATISTICS: dict[str, Callable[[Array], Any]] = {"min": np.min, "mean": np.mean, "max": np.max}


def run(
    context: typer.Context,
    model: options.Model,
    names: Annotated[
        list[str],
        typer.Argument(
            metavar="INPUT",
            help="Photos, videos and folders of them; cameras (0) and streams (rtsp://...); or .npy and .npz arrays.",
            show_default=False,
        ),
    ],
    weights: options.Weights = None,
    output: Annotated[
        Path | None,
        typer.Option(
            "--output",
            "-o",
            metavar="PATH",
            help="A folder for annotated pictures or result arrays. For one array, also a .npz or .npy file.",
        ),
    ] = None,
    as_json: options.Json = False,
    device: options.Device = "auto",
    precision: options.Precision = None,
    tune: options.Tune = False,
    shape: options.Shapes = None,
    tensor: options.Tensors = None,
    keep_fp32: options.KeepFp32 = None,
    calibrate: options.Calibrate = None,
    labels: pictures.Labels = None,
    task: pictures.Task = None,
    layout: pictures.Layout = None,
    classes: pictures.Classes = None,
    threshold: pictures.Threshold = None,
    overlap: pictures.Overlap = None,
    capacity: pictures.Capacity = None,
    top: pictures.Top = None,
    margin: pictures.Margin = None,
    batch: pictures.Batch = None,
    decoder: pictures.Decoder = None,
    results: pictures.Results = None,
    resume: pictures.Resume = None,
    size: pictures.Size = None,
    fit: pictures.Fit = None,
    mean: pictures.Mean = None,
    std: pictures.Std = None,
    bgr: pictures.Bgr = None,
    fill: pictures.Fill = None,
    crop: pictures.Crop = None,
    antialias: pictures.Antialias = None,
    cubic: pictures.Cubic = None,
    ray: pictures.Ray = None,
    ray_address: pictures.RayAddress = None,
    workers: pictures.Workers = None,
) -> None:
    """Run a model on photos, folders, videos, live input or arrays."""
    loading: dict[str, Any] = {"device": device, "precision": precision, "outputs": tensor or None, "tune": tune}
    loading["keep_fp32"] = keep_fp32 or ()
    given = {name: context.params[name] for name in pictures.NAMES if context.params[name] is not None}
    inputs = list(map(Path, names))
    kinds = {_holds_arrays(path): path for path in inputs}
    if len(kinds) > 1:
        raise InputError(f"{kinds[True]} holds arrays and {kinds[False]} does not: run them apart")
    if True in kinds:
        own = ("calibrate", *pictures.PREPROCESSING) if calibrate else ()
        given = {name: value for name, value in given.items() if name not in own}
        if given:
            raise InputError(f"--{next(iter(given)).replace('_', '-')} is for pictures, and {inputs[0]} holds arrays")
        loading["shapes"] = options.parse_shapes(shape)
        loading["calibration"] = calibrating.inputs_for(context.params, device, loading["shapes"])
        good = _run_arrays(model, weights, inputs, output, as_json, loading)
    else:
        if shape:
            raise InputError("for pictures, give --size and --batch in place of --shape")
        from weldnn.cli.pictures import run_pictures  # Late, so that the other commands start without Pillow.

        good = run_pictures(model, weights, names, output, as_json, loading, given)
    if not good:
        raise typer.Exit(1)


def _holds_arrays(path: Path) -> bool:
    if path.suffix.lower() in arrays.SUFFIXES:
        return not path.is_dir()
    with contextlib.suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                return file.read(6).startswith(arrays.MAGICS)
    return False


def _run_arrays(
    model: Path, weights: str | None, inputs: list[Path], output: Path | None, as_json: bool, loading: dict[str, Any]
) -> bool:
    """Whether every file ran."""
    sources = [model, Path(weights)] if weights else [model]
    targets = arrays.destinations(inputs, output, sources) if output else [None] * len(inputs)
    failed = False
    with weldnn.load(model, weights, **loading) as net:
        is_npy = targets[0] and targets[0].suffix.lower() == ".npy"
        if is_npy and len(net.outputs) == 1 and net.outputs[0].is_sequence:
            raise InputError(f"{output} cannot hold the sequence {net.outputs[0].name}: write a .npz")
        if is_npy and len(net.outputs) > 1:
            names = ", ".join(spec.name for spec in net.outputs)
            raise InputError(f"{output} can hold one of the outputs {names}: name it with --tensor, or write a .npz")
        for path, target in zip(inputs, targets, strict=True):
            record: dict[str, Any] = {"input": str(path)}
            try:
                feeds = arrays.read(path)
                with arrays.blaming(path):
                    results = arrays.itemized(net.run(feeds))
                if target:
                    arrays.write(target, results)
            except (InputError, OSError, MemoryError) as error:
                display.complain(error)
                record["error"], failed = display.describe(error), True
            else:
                record |= {"device": net.device, "saved": str(target) if target else None}
                record["outputs"] = {name: _summary(array) for name, array in results.items()}
            if as_json:
                print(json.dumps(record), flush=True)
            elif "outputs" in record:
                _show(record)
    return not failed


def _summary(array: Array) -> dict[str, Any]:
    """JSON has no NaN or infinity, so the statistics are of the finite values, and the others are counted."""
    finite = array[np.isfinite(array)].astype(np.float64)
    statistics = {name: float(function(finite)) if finite.size else None for name, function in _STATISTICS.items()}
    others = array.size - finite.size
    return {"dtype": str(array.dtype), "shape": array.shape, **statistics, "not_finite": others}


def _show(record: dict[str, Any]) -> None:
    print(f"{record['input']} on {record['device']}" + (f", saved as {record['saved']}" if record["saved"] else ""))
    display.table(
        {"Output": "<", "Type": "<", "Min": ">", "Mean": ">", "Max": ">", "Not finite": ">"},
        (
            [
                name,
                f"{one['dtype']}[{','.join(map(str, one['shape']))}]",
                *("" if one[key] is None else f"{one[key]:.5g}" for key in _STATISTICS),
                str(one["not_finite"]),
            ]
            for name, one in record["outputs"].items()
        ),
    )
