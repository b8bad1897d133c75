"""A classifier's labels: a folder for each class, or files that are named as ImageNet's are."""

import os
import re
from pathlib import Path

from weldnn.errors import InputError
from weldnn.evaluation.classes import category_of
from weldnn.evaluation.truth import Category, Truth

_WORDNET_ID = re.compile(r"(?:^|_)(n\d{8})(?:_|$)(\D*$)?")


def read_classes(folder: Path, paths: list[str]) -> Truth | None:
    """None if the pictures are not sorted into classes."""
    parts = {path: Path(path).relative_to(folder).parts for path in paths}
    loose = [path for path in paths if len(parts[path]) == 1]
    if len(loose) == len(paths):
        return _by_file_name(folder, paths)
    if loose:
        raise InputError(f"{loose[0]} is in no class's folder: move it, or give --annotations none")
    # A class without pictures still has its place in the order.
    names = sorted(one.name for one in os.scandir(folder) if one.is_dir() and not re.match(r"\.|__MACOSX$", one.name))
    places = {name: place for place, name in enumerate(names)}
    pictures = {path: [{"category_id": places[parts[path][0]]}] for path in paths}
    return Truth(f"the folders in {folder}", list(map(category_of, names)), pictures)


def _by_file_name(folder: Path, paths: list[str]) -> Truth | None:
    found = {path: match for path in paths if (match := _WORDNET_ID.search(Path(path).stem))}
    if not found:
        return None
    if other := next((path for path in paths if path not in found), None):
        raise InputError(f"{other} has no WordNet id in its name, as others do: move it, or give --annotations none")
    names = {match[1]: match[2] or "" for match in found.values()}
    places = {wordnet: place for place, wordnet in enumerate(sorted(names))}
    categories = [Category(names[wordnet], wordnet=wordnet) for wordnet in places]
    pictures = {path: [{"category_id": places[match[1]]}] for path, match in found.items()}
    return Truth(f"the files' names in {folder}", categories, pictures)
