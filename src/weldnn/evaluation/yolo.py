"""Labels as YOLO's text files: one for each picture, with a line for each object."""

import os
import warnings
from pathlib import Path

import numpy as np

from weldnn.errors import InputError
from weldnn.evaluation.classes import category_of
from weldnn.evaluation.truth import Annotation, Truth, read_text

_NAMES = "classes.txt", "obj.names", "_darknet.labels", "data.yaml", "dataset.yaml"
_MOST_CLASSES = 100_000
_SLACK = 0.1
"""How far outside the picture a coordinate may lie. Beyond that it is not a fraction."""


def usual_folder(folder: Path, paths: list[str]) -> Path | None:
    """The labels lie beside the pictures, or under "labels" where those are under "images"."""
    parts = Path(os.path.abspath(folder)).parts
    last = max((index for index, part in enumerate(parts) if part.lower() == "images"), default=None)
    places = [folder] if last is None else [Path(*parts[:last], "labels", *parts[last + 1 :]), folder]
    return next((one for one in places if any(_file(folder, one, path).is_file() for path in paths)), None)


def read_yolo(folder: Path, labels: Path, paths: list[str], keypoints: int) -> Truth:
    """`keypoints` is how many the model gives for an object. Nothing else tells a pose's line from a polygon's."""
    files = {path: file for path in paths if (file := _file(folder, labels, path)).is_file()}
    if not files:
        raise InputError(f"{labels} has no labels for the pictures, such as {_file(folder, labels, paths[0])}")
    if lacking := len(paths) - len(files):
        message = f"{labels}: {lacking:,} of the pictures have no .txt file, and count as showing nothing"
        warnings.warn(message, RuntimeWarning, stacklevel=1)
    listing, names = _names(labels)
    pictures: dict[str, list[Annotation]] = {path: [] for path in paths}
    for path, file in files.items():
        for number, line in enumerate(read_text(file).splitlines(), 1):
            try:
                if words := line.partition("#")[0].split():
                    pictures[path].append(annotation := _annotation(words, keypoints))
                    if names and annotation["category_id"] not in names:
                        raise ValueError(f"{listing} names no class {words[0]}")
            except ValueError as error:
                raise InputError(f"{file}, line {number}: {error}") from None
    annotations = [one for some in pictures.values() for one in some]
    count = 1 + max(names or [one["category_id"] for one in annotations], default=0)
    categories = [category_of(names.get(number, ""))._replace(number=number) for number in range(count)]
    form = "polygons" if any("segmentation" in one for one in annotations) else "labels"
    source = f"the YOLO {form} in {labels}" + (f", named by {listing}" if names else "")
    return Truth(source, categories, pictures, in_fractions=True, numbers="classes")


def _file(folder: Path, labels: Path, picture: str) -> Path:
    parts = Path(picture).relative_to(folder).with_suffix(".txt").parts
    apart = labels.joinpath(*("labels" if part.lower() == "images" else part for part in parts))
    return apart if apart.is_file() else labels.joinpath(*parts)


def _names(labels: Path) -> tuple[Path | None, dict[int, str]]:
    """From the nearest list of names: tools put it with the labels, or up to two folders above."""
    nearby = [labels, *Path(os.path.abspath(labels)).parents[:2]]
    path = next((file for folder in nearby for name in _NAMES if (file := folder / name).is_file()), None)
    if not path:
        return None, {}
    if path.suffix != ".yaml":
        return path, dict(enumerate(map(str.strip, read_text(path).strip().splitlines())))
    import yaml

    try:
        names = yaml.load(read_text(path), yaml.BaseLoader) or {}  # So that a class "no" stays a word.
        names = names.get("names", [])
        return path, {int(n): str(name) for n, name in (enumerate(names) if type(names) is list else names.items())}
    except (yaml.YAMLError, ValueError, AttributeError) as error:
        raise InputError(f"{path}: cannot read the classes' names: {' '.join(str(error).split())}") from None


def _annotation(words: list[str], keypoints: int) -> Annotation:
    category, *_ = numbers = np.array(list(map(float, words)))
    if not (0 <= category < _MOST_CLASSES and category.is_integer()):
        raise ValueError(f"the class {words[0]} is not a whole number from 0 to {_MOST_CLASSES - 1:,}")
    annotation: Annotation = {"category_id": int(category)}
    values = numbers[1:]
    if keypoints and len(values) in (4 + 2 * keypoints, 4 + 3 * keypoints):
        values, points = values[:4], values[4:].reshape(keypoints, -1)
        marked = points[:, 2] if points.shape[1] == 3 else 2 * (points > 0).any(1) * (points >= 0).all(1)
        _check_fractions(points[marked > 0, :2])
        annotation["keypoints"] = np.column_stack([points[:, :2], marked]).ravel().tolist()
    if len(values) != 4 and (keypoints or len(values) < 6 or len(values) % 2):
        more = f"and {keypoints} keypoints" if keypoints else "or a polygon"
        raise ValueError(f"{len(words)} numbers are not a class with a box's centre and size, {more}")
    _check_fractions(values)
    if len(values) > 4:
        annotation["segmentation"] = [values.tolist()]
        corner, size = values.reshape(-1, 2).min(0), np.ptp(values.reshape(-1, 2), 0)
    else:
        corner, size = values[:2] - values[2:] / 2, values[2:]
    if size.min() < 0:
        raise ValueError("the box has a negative size")
    return annotation | {"bbox": [*corner.tolist(), *size.tolist()]}


def _check_fractions(values: np.ndarray) -> None:
    if (outside := values[~(np.abs(values - 0.5) <= 0.5 + _SLACK)]).size:
        raise ValueError(f"{outside[0]:g} is not a share of the picture's side, from 0 to 1")
