"""Which of a model's classes each of a data set's stands for."""

import re
import unicodedata
import warnings
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from weldnn.errors import InputError
from weldnn.evaluation.truth import Category, Truth

RULES = "name", "number", "order"


class Matching(NamedTuple):
    rule: str
    classes: dict[int, int]
    """The model's class for a place in the data set's categories."""
    doubt: str = ""
    """What the user must be told, if the rule was neither given nor certain."""


def category_of(text: str) -> Category:
    """From a name, a number, or a WordNet id with or without a name after it."""
    if text.isascii() and text.isdecimal():
        return Category(text, int(text))
    if match := re.fullmatch(r"(n\d{8})(?:[\W_]+(.*))?", text):
        return Category(match[2] or "", wordnet=match[1])
    return Category(text)


def match_classes(truth: Truth, labels: Sequence[str], rule: str | None) -> Matching:
    """Names settle it if they can. Otherwise one rule must be left that fits and that no name speaks against.

    There are no labels if the model does not show how many classes it has.
    """
    categories = truth.categories
    used = sorted({one["category_id"] for annotations in truth.pictures.values() for one in annotations})
    named = any(label not in (str(index), "background") for index, label in enumerate(labels))
    namesakes = _namesakes(categories, labels if named else ())
    readings: dict[str, dict[int, Any]] = {
        "name": {place: found[0][0] for place, found in namesakes.items() if len(found[0]) == 1},
        "number": {p: c.number for p, c in enumerate(categories) if c.number in range(len(labels) or 1 << 31)},
        "order": {},
    }
    if (background := len(labels) and len(labels) - len(categories)) in (0, 1):
        readings["order"] = {place: place + background for place in range(len(categories))}
    lacking = {name: [place for place in used if place not in reading] for name, reading in readings.items()}

    def fault(name: str) -> str:
        some = _some(categories[place] for place in lacking[name])
        if name == "order":
            return f"it has {len(categories)} classes, and the model {len(labels)}"
        if name == "number":
            return f"the model's classes are {f'0 to {len(labels) - 1}' if labels else 'numbers'}, and not {some}"
        return f"no one label of the model is {some}" if named else "the model's classes have no names"

    if rule:
        if lacking[rule] and (rule != "name" or lacking[rule] == used):
            raise InputError(f"{truth.source}: --match {rule} does not fit: {fault(rule)}")
        if lacking[rule]:
            warnings.warn(f"{truth.source}: {fault(rule)}, so those are left out", RuntimeWarning, stacklevel=1)
        return Matching(rule, readings[rule])
    if not lacking["name"]:
        return Matching("name", readings["name"])

    def is_contradicted(reading: dict[int, int]) -> bool:
        return any(reading.get(place) not in (None, *best, *others) for place, (best, others) in namesakes.items())

    fitting = [name for name in ("number", "order") if not lacking[name] and not is_contradicted(readings[name])]
    comparable = named and any(one.name and not one.name.isdecimal() and not one.wordnet for one in categories)
    likely = {name: readings[name] for name in fitting if not comparable or 2 * len(namesakes) > len(categories)}
    if truth.numbers == "ids" and labels and not namesakes and len(labels) - 1 not in readings["number"].values():
        likely.pop("number", None)
    if truth.numbers == "classes":  # They leave no number for a background.
        likely.pop("number" if labels and _plain(labels[0]) == "background" else "order", None)
    if len({tuple(reading[place] for place in used) for reading in likely.values()}) != 1:
        ways = [f"--match {name}" for name in ["name"] * (lacking["name"] != used) + fitting]
        raise InputError(
            f"{truth.source}: cannot tell which of the model's classes these are: {fault('name')}. Give "
            f"{', '.join(['--labels with the same names', *ways])}, or --annotations none to compare with fp32 alone"
        )
    rule, classes = next(iter(likely.items()))
    pairs = (f"{categories[place]} is {_shown(classes[place], labels, named)}" for place in lacking["name"][-3:])
    agreeing = f"{len(namesakes)} of {len(categories)} names agree, and " if namesakes else ""
    return Matching(rule, classes, f"assuming --match {rule}: {agreeing}{', '.join(pairs)}")


def _namesakes(categories: list[Category], labels: Sequence[str]) -> dict[int, tuple[list[int], list[int]]]:
    """For each category that has any, the classes that fit its name best, and all that fit."""
    wholes, synonyms = defaultdict[str, list[int]](list), defaultdict[str, list[int]](list)
    for index, label in enumerate(map(category_of, labels)):
        for key in {label.wordnet, _plain(label.name)} - {""}:
            wholes[key].append(index)
        for key in set(map(_plain, label.name.split(","))) - {""}:
            synonyms[key].append(index)
    found = {}
    for place, category in enumerate(categories):
        name = _plain(category.name)
        # ImageNet has both "cardigan" and "Cardigan, Cardigan Welsh corgi", so a whole label is no better than a part.
        fitting = sorted({*wholes[name], *synonyms[name]})
        exact = [index for index in fitting if category.name in map(str.strip, labels[index].split(","))]
        if best := wholes[category.wordnet] or exact or fitting:
            found[place] = best, fitting
    return found


def _plain(name: str) -> str:
    return re.sub(r"[\s_-]+", "", unicodedata.normalize("NFKC", name).casefold())


def _shown(index: int, labels: Sequence[str], named: bool) -> str:
    return repr(labels[index]) if named else f"class {index}"


def _some(categories: Iterable[Category]) -> str:
    names = list(map(str, categories))
    return ", ".join(names[:4]) + (f" or {len(names) - 4} more" if len(names) > 4 else "")
