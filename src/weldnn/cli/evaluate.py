"""`weldnn eval`."""

from pathlib import Path
from typing import Annotated

import typer

from weldnn.cli import options
from weldnn.cli import picture_options as pictures


def evaluate(
    context: typer.Context,
    model: options.Model,
    folder: Annotated[
        Path,
        typer.Argument(
            metavar="FOLDER", help="The photos. For a classifier, in a folder for each class.", show_default=False
        ),
    ],
    weights: options.Weights = None,
    annotations: Annotated[
        str | None,
        typer.Option(
            "--annotations",
            "-a",
            metavar="PATH",
            help="COCO's JSON or a folder of YOLO's text files; or \"none\", to compare with fp32 alone.",
        ),
    ] = None,
    match: Annotated[
        str | None,
        typer.Option(metavar="RULE", help="How the data set's classes map to the model's: name, number or order."),
    ] = None,
    precision: Annotated[
        list[str] | None,
        typer.Option(
            "--precision", "-p", metavar="TYPES", help="Those to compare, as fp32,fp16 (the default). May be repeated."
        ),
    ] = None,
    as_json: options.Json = False,
    device: options.Device = "auto",
    tune: options.Tune = False,
    tensor: options.Tensors = None,
    keep_fp32: options.KeepFp32 = None,
    calibrate: options.Calibrate = None,
    labels: pictures.Labels = None,
    task: pictures.Task = None,
    layout: pictures.Layout = None,
    threshold: Annotated[
        float | None, typer.Option(metavar="X", help="A box needs a score above this (0.001).")
    ] = None,
    overlap: pictures.Overlap = None,
    capacity: pictures.Capacity = None,
    batch: pictures.Batch = None,
    decoder: pictures.Decoder = None,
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
    """Measure a model's accuracy and speed in several precisions, or their agreement with fp32."""
    from weldnn.cli.evaluation import compare  # Late, so that the other commands start without Pillow.

    loading = {"device": device, "outputs": tensor or None, "tune": tune, "keep_fp32": keep_fp32 or ()}
    given = {name: value for name in pictures.NAMES if (value := context.params.get(name)) is not None}
    precisions = [one for text in precision or () for one in text.replace(",", " ").split()]
    if not compare(model, weights, folder, annotations, match, precisions, as_json, loading, given):
        raise typer.Exit(1)
