"""A data set's labels, whatever format they came in."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

from weldnn.errors import InputError

Annotation = dict[str, Any]
"""As in COCO's JSON, but its `category_id` is a place in `Truth.categories`. A picture's class has no other key."""


class Category(NamedTuple):
    name: str = ""
    number: int | None = None
    wordnet: str = ""

    def __str__(self) -> str:
        return repr(self.name or self.wordnet) if self.name or self.wordnet else str(self.number)


@dataclass
class Truth:
    source: str
    """Where the labels are from, for messages."""
    categories: list[Category]
    """In the order that a training run would number them."""
    pictures: dict[str, list[Annotation]]
    """By path."""
    sizes: dict[str, tuple[int, int]] = field(default_factory=dict)
    """The width and height that a picture had when it was labelled, if they are stated."""
    in_fractions: bool = False
    """Whether the coordinates are shares of the picture's sides."""
    numbers: Literal["names", "ids", "classes"] = "names"
    """What the categories' numbers are. An id need not be a model's class: COCO's 80 classes have ids up to 90."""


def read_text(path: str | Path) -> str:
    try:
        return Path(path).read_text(encoding="utf-8-sig")
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise InputError(f"{path}: labels must be UTF-8 text") from None
