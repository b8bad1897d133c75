"""The options that `weldnn run` has for pictures. One that is not given is None."""

from pathlib import Path
from typing import Annotated, Any

import typer

OF_TASKS = {
    "detect": ("labels", "layout", "classes", "threshold", "overlap", "capacity"),
    "classify": ("labels", "top"),
    "segment": ("labels",),
    "embed": (),
    "map": (),
    "enhance": ("margin",),
    "raw": (),
}
OF_ANY_TASK = tuple(dict.fromkeys(name for names in OF_TASKS.values() for name in names))
PREPROCESSING = "size", "fit", "mean", "std", "bgr", "fill", "crop", "antialias", "cubic"
RAY = "ray", "ray_address", "workers"
OF_RECORDS = "task", *OF_ANY_TASK, *PREPROCESSING
"""Those that change the records, and so must stay the same for --resume."""
NAMES = *OF_RECORDS, "calibrate", "batch", "decoder", "results", "resume", *RAY


def _option(panel: str, flag: str, metavar: str | None, help: str, **more: Any) -> Any:
    return typer.Option(flag, metavar=metavar, help=help, rich_help_panel=panel, show_default=False, **more)


_PICTURES, _INPUT, _RAY = "Pictures", "Preprocessing", "Many GPUs and machines"

Labels = Annotated[Path | None, _option(_PICTURES, "--labels", "FILE", "The classes' names, one on each line.")]
Task = Annotated[
    str | None, _option(_PICTURES, "--task", "TASK", f"One of {', '.join(OF_TASKS)}, if the model does not show it.")
]
Layout = Annotated[
    str | None, _option(_PICTURES, "--layout", "KIND", "A detector's head, if the model does not show it.")
]
Classes = Annotated[str | None, _option(_PICTURES, "--classes", "LIST", "The classes to keep, as person,car or 0,2.")]
Threshold = Annotated[float | None, _option(_PICTURES, "--threshold", "X", "A box needs a score above this (0.25).")]
Overlap = Annotated[float | None, _option(_PICTURES, "--overlap", "X", "The intersection over union for NMS.")]
Capacity = Annotated[int | None, _option(_PICTURES, "--capacity", "N", "The most boxes that NMS takes (1024).", min=1)]
Top = Annotated[int | None, _option(_PICTURES, "--top", "N", "How many classes a classifier gives (5).", min=1)]
Margin = Annotated[
    int | None,
    _option(_PICTURES, "--margin", "N", "The pixels on each side of a tile that are thrown away (32).", min=0),
]
Batch = Annotated[int | None, _option(_PICTURES, "--batch", "N", "The most pictures that run at once.", min=1)]
Decoder = Annotated[str | None, _option(_PICTURES, "--decoder", "WHICH", "auto, or cpu to decode nothing on the GPU.")]
Results = Annotated[
    Path | None, _option(_PICTURES, "--results", "FILE", "Write the results to a .jsonl or .parquet file.")
]
Resume = Annotated[bool | None, _option(_PICTURES, "--resume", None, "Go on with the interrupted job of --results.")]

Size = Annotated[str | None, _option(_INPUT, "--size", "HxW", "The network's input size, as 416 or 384x640.")]
Fit = Annotated[str | None, _option(_INPUT, "--fit", "FIT", "stretch, letterbox, corner or crop.")]
Mean = Annotated[
    str | None,
    _option(
        _INPUT,
        "--mean",
        "X,X,X",
        "Subtracted from pixels of 0 to 255, or of 0 to 1 if it is a fraction. One number or three.",
    ),
]
Std = Annotated[str | None, _option(_INPUT, "--std", "X,X,X", "What they are then divided by.")]
Bgr = Annotated[bool | None, _option(_INPUT, "--bgr/--rgb", None, "The model's order of channels.")]
Fill = Annotated[int | None, _option(_INPUT, "--fill", "N", "The grey of the padding.")]
Crop = Annotated[float | None, _option(_INPUT, "--crop", "X", "The share of the picture that --fit crop keeps.")]
Antialias = Annotated[
    bool | None, _option(_INPUT, "--antialias", None, "Shrink as Pillow does, and not as OpenCV does.")
]
Cubic = Annotated[
    bool | None, _option(_INPUT, "--cubic", None, "Resize with a bicubic filter, and not a bilinear one.")
]

Ray = Annotated[bool | None, _option(_RAY, "--ray", None, "Share the files between workers, on a new local Ray.")]
RayAddress = Annotated[str | None, _option(_RAY, "--ray-address", "ADDRESS", "The same, on this Ray cluster.")]
Workers = Annotated[int | None, _option(_RAY, "--workers", "N", "How many. By default, one for each GPU.", min=1)]
