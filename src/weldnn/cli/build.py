"""`weldnn build`."""

import os
from pathlib import Path
from typing import Annotated, Any

import typer

import weldnn
from weldnn.cli import calibrating, display, options
from weldnn.cli import picture_options as pictures
from weldnn.errors import InputError
from weldnn.formats import ENGINE_EXTENSION
from weldnn.net.measuring import planned_shapes


def build(
    context: typer.Context,
    model: options.Model,
    weights: options.Weights = None,
    output: Annotated[
        Path | None,
        typer.Option(
            "--output", "-o", metavar="FILE", help=f"The engine. By default, MODEL's name with {ENGINE_EXTENSION}."
        ),
    ] = None,
    device: options.Device = "auto",
    precision: options.Precision = None,
    tune: Annotated[bool, typer.Option(help="Time candidate kernels, and save the fastest.")] = True,
    shape: options.Shapes = None,
    tensor: options.Tensors = None,
    keep_fp32: options.KeepFp32 = None,
    calibrate: options.Calibrate = None,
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
    """Save a model as an engine: one file that starts at once, without compiling."""
    target = output or Path(model.stem + ENGINE_EXTENSION)
    if target.is_dir():
        target /= model.stem + ENGINE_EXTENSION
    for source in [model, *([Path(weights)] if weights else [])]:
        if target.exists() and os.path.exists(source) and target.samefile(source):
            raise InputError(f"{target} would overwrite {source}: name another file with --output")
    if not os.access(target.parent, os.W_OK):  # Known now, rather than after tuning.
        raise InputError(f"{target}: its folder is missing or cannot be written")
    shapes = _sets_of_shapes(shape or [])
    with weldnn.load(
        model,
        weights,
        device=device,
        precision=precision,
        outputs=tensor or None,
        shapes=shapes or None,
        tune=tune,
        keep_fp32=keep_fp32 or (),
        calibration=calibrating.inputs_for(context.params, device, shapes[0] if shapes else None),
    ) as net:
        net.save(target)
        prepared = planned_shapes(net)
    planned = [" ".join("x".join(map(str, s)) for s in shapes.values()) for shapes in prepared]
    on_gpu = net.device.startswith("cuda") and planned
    display.facts(
        [
            ("Engine", f"{target} ({display.size(target.stat().st_size)})"),
            ("Precision", net.precision),
            ("Plans", f"{', '.join(planned)}, {'tuned' if tune else 'untuned'}" if on_gpu else "none: the graph only"),
        ]
    )


def _sets_of_shapes(texts: list[str]) -> list[Any]:
    """An input that is given a shape again starts another set."""
    sets: list[dict[str, str]] = []
    for text in texts:
        name = text.rpartition("=")[0]
        if not sets or name in sets[-1]:
            sets.append({})
        sets[-1][name] = text
    return [options.parse_shapes(list(entry.values())) for entry in sets]
