"""Labels in COCO's JSON."""

import contextlib
import json
import math
import warnings
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path, PureWindowsPath
from typing import Any

from weldnn.errors import InputError
from weldnn.evaluation.classes import category_of
from weldnn.evaluation.truth import Annotation, Truth, read_text


def read_coco(path: Path, paths: list[str]) -> Truth:
    """Of the pictures that are both in the file and among `paths`."""
    try:
        whole = json.loads(read_text(path))
    except ValueError as error:
        raise InputError(f"{path} is not JSON: {error}") from None
    for key in "images", "annotations", "categories":
        if not isinstance(whole, dict) or not isinstance(whole.get(key), list):
            raise InputError(f'{path} is not a COCO file of labels: it has no list of "{key}"')
    with _blaming(path, "a category"):
        names = {int(one["id"]): str(one["name"]) for one in whole["categories"]}
    if len(names) < len(whole["categories"]):
        raise InputError(f"{path}: two categories have the same id")
    places = {number: place for place, number in enumerate(sorted(names))}
    categories = [category_of(names[number])._replace(number=number) for number in places]
    truth = Truth(str(path), categories, {}, numbers="ids")

    by_name, by_id = defaultdict[str, list[str]](list), dict[str, str | None]()
    for one in paths:
        by_name[Path(one).name].append(one)
    for index, image in enumerate(whole["images"]):
        with _blaming(path, f"images[{index}]"):
            picture = _picture(image.get("file_name") or image["coco_url"], by_name)
            if str(image["id"]) in by_id or picture in truth.pictures:
                raise ValueError(f"an earlier image has the same id or is also {picture}")
            by_id[str(image["id"])] = picture
            if picture:
                truth.pictures[picture] = []
                if image.get("width") and image.get("height"):
                    truth.sizes[picture] = int(image["width"]), int(image["height"])
    for index, annotation in enumerate(whole["annotations"]):
        with _blaming(path, f"annotations[{index}]"):
            if (image := str(annotation["image_id"])) not in by_id:
                raise ValueError(f"no image has the id {image}")
            if (category := int(annotation["category_id"])) not in places:
                raise ValueError(f"no category has the id {category}")
            if picture := by_id[image]:
                truth.pictures[picture].append(entry := _annotation(annotation) | {"category_id": places[category]})
                if isinstance(mask := entry.get("segmentation"), dict):
                    height, width = mask["size"]
                    if truth.sizes.setdefault(picture, (width, height)) != (width, height):
                        raise ValueError(f"its mask is {width} x {height}, and its image is not")

    if not truth.pictures:
        raise InputError(f"{path}: none of its {len(by_id)} images is among the pictures, such as {paths[0]}")
    for count, what in (len(by_id), "of its images are not there"), (len(paths), "of the pictures are not in it"):
        if left := count - len(truth.pictures):
            warnings.warn(f"{path}: {left:,} {what}, and are left out", RuntimeWarning, stacklevel=1)
    return truth


def _picture(stated: str, by_name: dict[str, list[str]]) -> str | None:
    """Labelling tools write the folders that they saw, so take the file whose path ends most like it."""
    parts = PureWindowsPath(stated).parts[::-1]

    def shared(path: str) -> int:
        same = [ours == theirs for ours, theirs in zip(Path(path).parts[::-1], parts, strict=False)]
        return [*same, False].index(False)

    best, *others = sorted(by_name.get(parts[0], ()), key=shared, reverse=True) or [""]
    if others and shared(others[0]) == shared(best):
        raise ValueError(f"{stated} may be {best} or {others[0]}")
    return best or None


def _annotation(stated: dict[str, Any]) -> Annotation:
    box = _numbers(stated["bbox"])
    if len(box) != 4 or min(box[2:]) < 0:
        raise ValueError(f"bbox {stated['bbox']} is not left, top, width and height")
    annotation = {"bbox": box, "iscrowd": int(stated.get("iscrowd") or 0), "area": float(stated.get("area") or 0)}
    if isinstance(outline := stated.get("segmentation"), dict):
        annotation["segmentation"] = {"size": list(map(int, outline["size"])), "counts": (runs := outline["counts"])}
        if not isinstance(runs, str) and (min(runs) < 0 or sum(runs) != math.prod(outline["size"])):
            raise ValueError("its mask's run lengths do not add up to the mask's size")
    elif outline:
        polygons = map(_numbers, outline if isinstance(outline[0], list) else [outline])
        if areas := [polygon for polygon in polygons if len(polygon) >= 6]:
            annotation["segmentation"] = areas
    if stated.get("keypoints"):
        annotation["keypoints"] = _numbers(stated["keypoints"])
    return annotation


def _numbers(stated: Any) -> list[float]:
    if not all(map(math.isfinite, numbers := list(map(float, stated)))):
        raise ValueError("a coordinate is not finite")
    return numbers


@contextlib.contextmanager
def _blaming(path: Path, entry: str) -> Iterator[None]:
    try:
        yield
    except KeyError as error:
        raise InputError(f"{path}: {entry} has no {error}") from None
    except (ValueError, TypeError, AttributeError, IndexError, OverflowError) as error:
        raise InputError(f"{path}: {entry}: {error}") from None
