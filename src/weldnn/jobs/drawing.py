"""Results drawn on their pictures, and saved beside them."""

import colorsys
import functools
import itertools
import zipfile
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from weldnn.files import writing_results
from weldnn.graph.types import Array
from weldnn.jobs.files import File
from weldnn.jobs.records import kind_of
from weldnn.pictures.detector import Detections
from weldnn.pictures.features import RawOutputs
from weldnn.pictures.labelling import Classes

_LIMBS = (0, 1, 3), (0, 2, 4), (9, 7, 5, 6, 8, 10), (15, 13, 11, 12, 14, 16), (5, 11), (6, 12)
"""Lines through COCO's 17 keypoints of a person."""
_SEEN = 0.5
"""A keypoint with a lower score is not drawn."""
_RAMP = (10, 5, 40), (90, 20, 120), (200, 60, 80), (250, 150, 20), (255, 250, 190)


def save(pixels: Array, result: Any, file: File) -> None:
    """A photo's annotated copy and, if the result has an array that no record holds, that."""
    copy, mask, array, arrays = map(Path, file.written)
    _save_picture(annotate(pixels, result), copy)
    if isinstance(result, RawOutputs):
        with writing_results(arrays) as partial, zipfile.ZipFile(partial, "w") as archive:
            for name, output in result.outputs.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as entry:
                    np.save(entry, output)
    elif (kind := isinstance(result, np.ndarray) and kind_of(result)) == "segments":
        _save_picture(Image.fromarray(result if result.dtype == np.uint8 else result.astype(np.uint16)), mask)
    elif kind == "map":
        with writing_results(array) as partial, partial.open("wb") as opened:
            np.save(opened, result)


def _save_picture(image: Image.Image, path: Path) -> None:
    options: dict[str, Any] = {} if path.suffix.lower().startswith(".tif") else {"quality": 92, "compress_level": 1}
    with writing_results(path) as partial:
        try:
            image.save(partial, **options)
        except ValueError as error:  # The picture is too large for the format.
            raise OSError(error) from None


def annotate(pixels: Array, result: Detections | Classes | RawOutputs | Array) -> Image.Image:
    if isinstance(result, np.ndarray | RawOutputs):
        return Image.fromarray(_painted(pixels, result) if isinstance(result, np.ndarray) else pixels)
    image = Image.fromarray(_with_masks(pixels, result) if isinstance(result, Detections) else pixels)
    pen, unit = ImageDraw.Draw(image), max(1, round(max(image.size) / 400))
    font, height = _font(max(11, 8 * unit)), max(11, 8 * unit) + 3 * unit
    for index in reversed(range(len(result.scores))):  # The best goes on top.
        colour = tuple(_palette()[result.classes[index] % 256].tolist())
        text = f"{result.labels[index]} {result.scores[index]:.2f}"
        width = pen.textlength(text, font) + 2 * unit
        x, y = 0.0, float(index * height)
        if isinstance(result, Detections):
            left, top, right, bottom = np.nan_to_num(result.boxes[index]).tolist()
            if result.corners is None:
                pen.rectangle((left, top, max(left, right), max(top, bottom)), outline=colour, width=unit)
            else:
                pen.line(np.nan_to_num(result.corners[index, [0, 1, 2, 3, 0]]).ravel().tolist(), colour, unit)
            if result.keypoints is not None:
                _draw_keypoints(pen, result.keypoints[index], colour, unit)
            x, y = max(0, min(left, image.width - width)), top - height if top >= height else top
        pen.rectangle((x, y, x + width, y + height), colour)
        pen.text((x + unit, y), text, "black", font)
    return image


def _painted(pixels: Array, result: Array) -> Array:
    match kind_of(result):
        case "segments":
            tinted = _palette()[result.astype(np.uint8)] // 2 + pixels // 2
            return np.where(result[..., None] == 0, pixels, tinted)
        case "map":  # From its least value in dark blue to its greatest in light yellow. Of several, the greatest.
            values = np.nan_to_num(result if result.ndim == 2 else result.max(0), nan=0, posinf=0, neginf=0)
            steps = (values - values.min()) * (255 / max(np.ptp(values), 1e-30))
            colours = [np.interp(range(256), np.linspace(0, 255, len(_RAMP)), one) for one in np.transpose(_RAMP)]
            return np.stack(colours, 1).astype(np.uint8)[steps.astype(np.uint8)]
        case "picture":
            return result
    return pixels


def _with_masks(pixels: Array, result: Detections) -> Array:
    if not result.masks:
        return pixels
    pixels = pixels.copy()
    for index in reversed(range(len(result))):
        inside, left, top = result.masks.cropped(index)
        part = pixels[top : top + inside.shape[0], left : left + inside.shape[1]]
        np.copyto(part, part // 2 + _palette()[result.classes[index] % 256] // 2, where=inside[..., None])
    return pixels


def _draw_keypoints(pen: ImageDraw.ImageDraw, keypoints: Array, colour: tuple[int, ...], unit: int) -> None:
    seen = np.isfinite(keypoints).all(1) & (keypoints[:, 2:] >= _SEEN).all(1)
    points = {index: tuple(keypoints[index, :2].tolist()) for index in np.flatnonzero(seen).tolist()}
    for limb in _LIMBS if len(keypoints) == 17 else ():
        for ends in itertools.pairwise(limb):
            if points.keys() >= set(ends):
                pen.line([points[end] for end in ends], colour, unit)
    for x, y in points.values():
        pen.ellipse((x - 2 * unit, y - 2 * unit, x + 2 * unit, y + 2 * unit), colour, "black")


@functools.cache
def _font(size: int) -> Any:
    return ImageFont.load_default(size)


@functools.cache
def _palette() -> Array:
    """Light colours, with neighbouring classes far apart in hue."""
    return (np.array([colorsys.hsv_to_rgb(index * 0.618 % 1, 0.65, 1) for index in range(256)]) * 255).astype(np.uint8)
