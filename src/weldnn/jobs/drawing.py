"""Results drawn on their pictures."""

import colorsys
import functools
from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from weldnn.graph.types import Array
from weldnn.pictures.detector import Detections
from weldnn.pictures.labelling import Classes


def annotate(pixels: Array, result: Detections | Classes | Array) -> Image.Image:
    if isinstance(result, np.ndarray):
        tinted = _palette()[result.astype(np.uint8)] // 2 + pixels // 2
        return Image.fromarray(np.where(result[..., None] == 0, pixels, tinted))
    image = Image.fromarray(pixels)
    pen, unit = ImageDraw.Draw(image), max(1, round(max(image.size) / 400))
    font, height = _font(max(11, 8 * unit)), max(11, 8 * unit) + 3 * unit
    for index in reversed(range(len(result.scores))):  # The best goes on top.
        colour = tuple(_palette()[result.classes[index] % 256].tolist())
        text = f"{result.labels[index]} {result.scores[index]:.2f}"
        width = pen.textlength(text, font) + 2 * unit
        x, y = 0.0, float(index * height)
        if isinstance(result, Detections):
            left, top, right, bottom = np.nan_to_num(result.boxes[index]).tolist()
            pen.rectangle((left, top, max(left, right), max(top, bottom)), outline=colour, width=unit)
            x, y = max(0, min(left, image.width - width)), top - height if top >= height else top
        pen.rectangle((x, y, x + width, y + height), colour)
        pen.text((x + unit, y), text, "black", font)
    return image


@functools.cache
def _font(size: int) -> Any:
    return ImageFont.load_default(size)


@functools.cache
def _palette() -> Array:
    """Light colours, with neighbouring classes far apart in hue."""
    return (np.array([colorsys.hsv_to_rgb(index * 0.618 % 1, 0.65, 1) for index in range(256)]) * 255).astype(np.uint8)
