"""What a model's metadata states: Ultralytics' keys, a reader's, and the two files of a Hugging Face folder."""

import ast
import contextlib
import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from weldnn.errors import InputError, ModelError
from weldnn.formats.hugging_face import CONFIGURATION, PREPROCESSOR
from weldnn.graph.ops.preprocessing import Preprocessing, in_fractions, of_bytes

Sizing = Callable[[tuple[int, int]], tuple[int, int]]
"""From a picture's height and width to the input's."""

_ULTRALYTICS = {"classify": "classify", "semantic": "segment", "depth": "map"}
_ULTRALYTICS |= dict.fromkeys(["detect", "pose", "obb", "segment"], "detect")
_ARCHITECTURES = {
    "ForImageClassification": "classify",
    "ForObjectDetection": "detect",
    "ForSemanticSegmentation": "segment",
    "ForDepthEstimation": "map",
    "ForImageSuperResolution": "enhance",
}
_BICUBIC = 3


@dataclass
class Stated:
    task: str = ""
    names: dict[int, str] = field(default_factory=dict)
    preprocessing: Preprocessing = field(default_factory=Preprocessing)
    sizing: Sizing | None = None
    """For a model whose size is free."""
    rounded: bool = False
    """Whether its makers resize to bytes. A model may be sensitive enough to notice."""
    ultralytics: str = ""
    """The task as Ultralytics calls it, if it exported the model."""
    family: str = ""
    """Hugging Face's `model_type`."""
    keypoints: tuple[int, ...] = ()
    """How many each detection has, and how many numbers each of those."""
    suppressed: bool = False
    """Whether the model's boxes need no NMS."""


def stated_in(metadata: Mapping[str, str]) -> Stated:
    def literal(key: str) -> Any:
        with contextlib.suppress(KeyError, ValueError, SyntaxError, TypeError):
            return ast.literal_eval(metadata[key])
        return None

    found, names = Stated(), literal("names")
    with contextlib.suppress(ValueError, TypeError):
        found.names = {
            int(n): str(name) for n, name in (names.items() if isinstance(names, dict) else enumerate(names))
        }
    where = "the model's metadata"
    try:
        if metadata.get("task") in _ULTRALYTICS:
            _ultralytics(found, metadata, literal)
        found.preprocessing = replace(found.preprocessing, mean=literal("mean"), std=literal("std"))
        if in_fractions(Preprocessing(mean=literal("mean"))):  # An int8 input's deviation may be below 1 too.
            found.preprocessing = of_bytes(found.preprocessing)
        for where, read in (CONFIGURATION, _configuration), (PREPROCESSOR, _preprocessor):
            if where in metadata and not found.ultralytics:
                read(found, json.loads(metadata[where]))
    except (InputError, ValueError, TypeError, KeyError, AttributeError, ZeroDivisionError) as error:
        raise ModelError(f"cannot understand {where}: {'it lacks ' * isinstance(error, KeyError)}{error}") from None
    return found


def _ultralytics(found: Stated, metadata: Mapping[str, str], literal: Callable[[str], Any]) -> None:
    found.ultralytics, found.task = metadata["task"], _ULTRALYTICS[metadata["task"]]
    found.rounded = True
    found.keypoints = tuple(map(int, literal("kpt_shape") or ()))
    found.suppressed = bool(literal("end2end") or (literal("args") or {}).get("nms"))
    if re.search("rt-?detr", metadata.get("head") or metadata.get("description", ""), re.IGNORECASE):
        found.family = "rt_detr"
    size = literal("imgsz")
    if found.task == "classify":
        found.preprocessing = Preprocessing(size=size, fit="crop", antialias=True)
    elif found.family or found.task == "map":
        found.preprocessing = Preprocessing(size=size, fit="stretch")
    else:
        found.preprocessing = Preprocessing(size=size, fit="letterbox")
        found.sizing = size and partial(_least_padding, np.resize(size, 2).tolist(), int(literal("stride") or 32))


def _least_padding(size: list[int], stride: int, picture: tuple[int, int]) -> Any:
    ratio = min(n / own for n, own in zip(size, picture, strict=True))
    return tuple(n - (n - max(round(own * ratio), 1)) // stride * stride for n, own in zip(size, picture, strict=True))


def _configuration(found: Stated, config: dict[str, Any]) -> None:
    found.family, kinds = config.get("model_type", ""), " ".join(config.get("architectures") or ())
    found.task = next((task for ending, task in _ARCHITECTURES.items() if ending in kinds), found.task)
    found.names = {int(n): str(name) for n, name in (config.get("id2label") or {}).items()} or found.names


def _preprocessor(found: Stated, config: dict[str, Any]) -> None:
    config = {key: value for key, value in config.items() if value is not None}
    unit = 1 / config.get("rescale_factor", 1 / 255) if config.get("do_rescale", True) else 1
    normalises = config.get("do_normalize", "image_mean" in config)
    mean, std = (config["image_mean"], config["image_std"]) if normalises else (0, 1)
    fields: dict[str, Any] = {"mean": np.multiply(mean, unit).round(6), "std": np.multiply(std, unit).round(6)}
    fields |= {"bgr": config.get("do_flip_channel_order", False), "fit": "stretch", "antialias": True}
    fields["cubic"] = config.get("resample") == _BICUBIC
    size: Any = config.get("size") if config.get("do_resize", True) else None
    if isinstance(size, int) and {"max_size", "crop_pct", "crop_size"} & config.keys():
        size = {"shortest_edge": size, "longest_edge": config.get("max_size")}
    shortest = size.get("shortest_edge") if isinstance(size, dict) else None
    if shortest and "crop_pct" in config:  # ConvNeXt's processor stretches to larger sizes.
        fields |= {"size": shortest} | ({"fit": "crop", "crop": config["crop_pct"]} if shortest < 384 else {})
    elif size and config.get("do_center_crop"):
        kept = _sides(config["crop_size"])
        fields |= {"size": kept, "fit": "crop" if shortest else "stretch"}
        fields["crop"] = min(min(kept) / (shortest or min(_sides(size))), 1)
    elif shortest:
        fields["size"], found.sizing = shortest, partial(_by_edges, shortest, size.get("longest_edge") or np.inf)
    elif size:
        fields["size"] = _sides(size)
        if config.get("keep_aspect_ratio"):
            found.sizing = partial(_least_change, fields["size"], config.get("ensure_multiple_of", 1))
    found.preprocessing, found.rounded = Preprocessing(**fields), True


def _sides(size: Any) -> tuple[int, ...]:
    return (size["height"], size["width"]) if isinstance(size, dict) else tuple(np.resize(size, 2).tolist())


def _by_edges(shortest: int, longest: float, picture: tuple[int, int]) -> Any:
    short = min(shortest, longest * min(picture) / max(picture))
    return tuple(max(round(short), 1) if n == min(picture) else int(short * n / min(picture)) for n in picture)


def _least_change(size: tuple[int, ...], multiple: int, picture: tuple[int, int]) -> Any:
    ratio = min((n / own for n, own in zip(size, picture, strict=True)), key=lambda ratio: abs(1 - ratio))
    return tuple(max(round(own * ratio / multiple), 1) * multiple for own in picture)
