"""`weldnn run`."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

import weldnn
from weldnn.cli import arrays, display, options
from weldnn.errors import InputError
from weldnn.graph.types import Array

_STATISTICS: dict[str, Callable[[Array], Any]] = {"min": np.min, "mean": np.mean, "max": np.max}


def run(
    model: options.Model,
    inputs: Annotated[
        list[Path],
        typer.Argument(
            metavar="INPUT",
            help="Each is one run: a .npy file, or a .npz file with an array for each input's name.",
            show_default=False,
        ),
    ],
    weights: options.Weights = None,
    output: Annotated[
        Path | None,
        typer.Option(
            "--output", "-o", metavar="PATH", help="A folder for the results or, for one input, a .npz or .npy file."
        ),
    ] = None,
    as_json: options.Json = False,
    device: options.Device = "auto",
    precision: options.Precision = "fp32",
    tune: options.Tune = False,
    shape: options.Shapes = None,
    tensor: options.Tensors = None,
    keep_fp32: options.KeepFp32 = None,
) -> None:
    """Run a model on arrays, and summarise or save its results."""
    sources = [model, Path(weights)] if weights else [model]
    targets = arrays.destinations(inputs, output, sources) if output else [None] * len(inputs)
    failed = False
    with weldnn.load(
        model,
        weights,
        device=device,
        precision=precision,
        outputs=tensor or None,
        shapes=options.parse_shapes(shape),
        tune=tune,
        keep_fp32=keep_fp32 or (),
    ) as net:
        if targets[0] and targets[0].suffix.lower() == ".npy" and len(net.outputs) > 1:
            names = ", ".join(spec.name for spec in net.outputs)
            raise InputError(f"{output} can hold one of the outputs {names}: name it with --tensor, or write a .npz")
        for path, target in zip(inputs, targets, strict=True):
            record: dict[str, Any] = {"input": str(path)}
            try:
                feeds = arrays.read(path)
                with arrays.blaming(path):
                    results = net.run(feeds)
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
    if failed:
        raise typer.Exit(1)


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
