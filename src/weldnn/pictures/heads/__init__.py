"""Detectors' heads. Each is one class, listed here."""

import contextlib

from weldnn.errors import InputError, ModelError
from weldnn.graph.types import Unsupported
from weldnn.pictures.evidence import likeliest
from weldnn.pictures.heads import detr, listed, priors, ultralytics, yolo
from weldnn.pictures.heads.base import Head
from weldnn.pictures.model import Model

_HEADS: tuple[type[Head], ...] = (
    yolo.Darknet,
    yolo.Yolov5,
    yolo.Yolov6,
    yolo.Yolox,
    yolo.DecodedYolox,
    yolo.YoloNas,
    ultralytics.Yolov8,
    ultralytics.Yolov8Pose,
    ultralytics.Yolov8Oriented,
    ultralytics.EndToEnd,
    ultralytics.EndToEndPose,
    ultralytics.EndToEndOriented,
    detr.Detr,
    detr.RtDetr,
    listed.OwnNms,
    listed.TensorFlowSsd,
    listed.Yolov7,
    priors.Ssd,
    priors.YuNet,
)
LAYOUTS = {head.layout: head for head in _HEADS}


def fitting(model: Model) -> dict[str, Head]:
    """Every reading that the outputs' shapes allow."""
    found = {}
    for layout, head in LAYOUTS.items():
        with contextlib.suppress(Unsupported):
            found[layout] = head(model)
    return found


def head_of(model: Model, layout: str | None) -> Head:
    if layout not in (None, *LAYOUTS):
        raise InputError(f"layout {layout!r} is none of {', '.join(LAYOUTS)}")
    heads, outputs = fitting(model), model.describe_outputs()
    if layout and layout not in heads:
        instead = f", but they fit {' or '.join(heads)}" if heads else ""
        raise ModelError(f"the outputs {outputs} do not fit the layout {layout}{instead}")
    if not heads:
        raise ModelError(
            f"the outputs {outputs} do not fit the layout of any detector; --task raw gives them as they are"
        )
    best = [layout] if layout else likeliest({name: head.evidence for name, head in heads.items()})
    if len(best) != 1:
        raise ModelError(
            f"cannot tell which head gives the outputs {outputs}: give --layout {' or '.join(best or heads)}"
        )
    return heads[best[0]]
