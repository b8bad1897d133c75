"""The arguments that several commands share."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated

import typer

from weldnn.errors import InputError
from weldnn.graph.types import Shape, TensorSpec
from weldnn.net import signature

Model = Annotated[
    Path,
    typer.Argument(
        metavar="MODEL",
        help="An .onnx, .tflite or frozen .pb, a Darknet .cfg, a Caffe .prototxt or an engine.",
        show_default=False,
    ),
]
Sample = Annotated[
    Path | None, typer.Argument(metavar="INPUT", help="A .npy or .npz file to run it on, in place of random numbers.")
]
Weights = Annotated[
    str | None,
    typer.Option(
        "--weights",
        "-w",
        metavar="FILE",
        help='A .weights or .caffemodel file, or "random" for seeded ones; or a .pb\'s .pbtxt.',
    ),
]
Device = Annotated[str, typer.Option("--device", "-d", metavar="DEVICE", help="auto, cuda, cuda:N, cpu or interpret.")]
Precision = Annotated[
    str | None,
    typer.Option(
        "--precision",
        "-p",
        metavar="TYPE",
        help="fp32, tf32, fp16, bf16, int8 or fp8. By default an engine's own, or else fp32.",
    ),
]
Calibrate = Annotated[
    Path | None,
    typer.Option("--calibrate", metavar="FOLDER", help="For int8 and fp8: typical photos, or .npy or .npz files."),
]
Shapes = Annotated[
    list[str] | None,
    typer.Option(
        "--shape",
        metavar="SHAPE",
        help="An input's shape, as 8x3x224x224 or NAME=8x3x224x224. It may override the declared one.",
    ),
]
Tensors = Annotated[
    list[str] | None,
    typer.Option("--tensor", metavar="NAME", help="A tensor to give in place of the model's outputs. May be repeated."),
]
KeepFp32 = Annotated[
    list[str] | None,
    typer.Option("--keep-fp32", metavar="NAME", help="A layer or tensor that stays in float32. May be repeated."),
]
Tune = Annotated[bool, typer.Option("--tune", help="Time candidate kernels first. The result is cached.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON Lines in place of tables.")]

GivenShapes = Shape | dict[str, Shape]


def parse_shapes(texts: list[str] | None) -> GivenShapes | None:
    """The --shape options as `load` takes them."""
    shapes: dict[str, Shape] = {}
    for text in texts or ():
        name, _, sizes = text.rpartition("=")
        parts = re.split(r"\s*[xX×,]\s*|\s+", sizes.strip("()[], "))
        if not all(re.fullmatch(r"[0-9]{1,12}", part) for part in parts):
            raise InputError(f"--shape {text!r} is not a shape such as 1x3x224x224 or NAME=1x3x224x224")
        if name in shapes or (shapes and (not name or "" in shapes)):
            raise InputError("give --shape once for each input, as NAME=SHAPE if there are several")
        shapes[name] = tuple(map(int, parts))
    return shapes.get("", shapes or None)


def full_shapes(specs: Mapping[str, TensorSpec], given: GivenShapes | None) -> dict[str, Shape]:
    """A shape for every input: the given one, or else the declared one."""
    named = {} if given is None else given
    if isinstance(named, dict):
        for spec in specs.values():
            if spec.is_sequence:
                raise InputError(f"input {spec.name!r} is a sequence, which only Python can give")
            if spec.declared is None and spec.name not in named and named.keys() <= specs.keys():
                raise InputError(f"input {spec} has free sizes: give them with --shape")
    return signature.as_shapes(specs, named)[0]
