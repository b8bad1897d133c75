"""The options that say how a picture becomes a model's input."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from weldnn.cli import display, picture_options
from weldnn.errors import InputError
from weldnn.formats.hugging_face import PREPROCESSOR
from weldnn.graph.ops.preprocessing import Preprocessing, in_fractions, stated
from weldnn.pictures.model import Model


def preprocessing_of(given: dict[str, Any]) -> Preprocessing:
    fields = {name: given[name] for name in picture_options.PREPROCESSING if name in given}
    for name, kind, example in ("size", int, "384x640"), ("mean", float, "104,117,123"), ("std", float, "58,57,57"):
        if name in fields:
            try:
                numbers = tuple(map(kind, re.split(r"\s*[xX×,]\s*|\s+", fields[name].strip("()[], "))))
            except ValueError:
                raise InputError(f"--{name} {fields[name]!r} is neither a number nor like {example}") from None
            fields[name] = numbers[0] if len(numbers) == 1 else numbers
    try:
        return Preprocessing(**fields)
    except InputError as error:
        raise InputError(f"--{error}") from None


def note_preprocessing(
    model: Model, used: Preprocessing, given: dict[str, Any], words: Sequence[str] = (), any_fit: bool = False
) -> None:
    """Lists the options that would state what neither the caller nor the model's format did, after these words."""
    if in_fractions(preprocessing_of(given)):
        display.note("--mean and --std are taken to be of pixels from 0 to 1, and multiplied by 255")
    if model.darknet:
        return
    if PREPROCESSOR in model.graph.metadata and not model.stated.ultralytics:
        display.note(f"preprocessing as {PREPROCESSOR} says")
    known = {*given, *stated(model.stated.preprocessing), *["fit"] * any_fit}
    if model.stated.ultralytics:
        known |= {"mean", "std", "bgr"}
    assumed = {name: stated(used)[name] for name in ("fit", "mean", "std") if name not in known}
    words = [*words, *(f"--{name} {','.join(map(str, np.ravel(value)))}" for name, value in assumed.items())]
    if "bgr" not in known and model.channels == 3:
        words.append("--bgr" if used.bgr else "--rgb")
    if words:
        display.note(f"assuming {' '.join(words)}")
