"""`Detector`."""

import warnings
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from weldnn.errors import InputError, ModelError
from weldnn.graph.core import Value, suggestion
from weldnn.graph.ops.detection import TopK
from weldnn.graph.ops.heads import Paste
from weldnn.graph.ops.index import Gather
from weldnn.graph.ops.preprocessing import SHOWN, SPANS, Preprocessing
from weldnn.graph.trace import Tracer
from weldnn.graph.types import FLOAT32, INT32, Array, Shape
from weldnn.pictures.evidence import Evidence
from weldnn.pictures.heads import fitting, head_of
from weldnn.pictures.heads.base import Head, columns, filled
from weldnn.pictures.model import Labels, Model
from weldnn.pictures.pasting import LENGTHS, Masks, Placement, elements, enough, have_pixels, pasted
from weldnn.pictures.pipeline import Ending, Pipeline, opened, whole_number
from weldnn.pictures.selecting import BOX, CLASS, EXTRA, KEPT, SCORE, Selection

_MASKS = tuple(1 << n for n in range(4, 32, 2))
"""How many of a picture a plan has room for."""
_SLACK = 0.01
"""How far rounding may take a score outside 0 to 1."""


@dataclass(frozen=True, eq=False)
class Detections:
    """What was found in one picture, best first. Positions are in the picture's pixels."""

    boxes: Array
    """(n, 4): left, top, right and bottom."""
    scores: Array
    classes: Array
    labels: list[str]
    candidates: int
    """How many boxes passed the threshold, before NMS."""
    keypoints: Array | None = None
    """(n, points, 2 or 3): x, y and, if the model gives it, a score."""
    corners: Array | None = None
    """(n, 4, 2): those of an oriented box, in order round it."""
    masks: Masks | None = None

    def __len__(self) -> int:
        return len(self.scores)


class Detector(Pipeline[Detections]):
    """Finds objects, with their keypoints, corners or masks if the model gives those.

    Args:
        model, weights, options: As for `weldnn.load`.
        labels: The classes' names, or a file with one on each line.
        layout: The kind of head, as the manual lists them. By default the model shows it.
        classes: The labels or numbers of the classes to keep. By default all.
        threshold: A box needs a score above this.
        overlap: Of two boxes of a class whose intersection over union is above this, the worse is dropped. By default
            what is usual for the head.
        capacity: The most boxes of a picture that NMS takes. If there are more, it takes the best and warns.
        batch: The most pictures that run at once. With None, as many as suit the device.
        decoder: With "auto" a GPU decodes the JPEG files that it can, and with "cpu" none.
    """

    def __init__(
        self,
        model: Any,
        weights: Any = None,
        *,
        labels: Labels = None,
        preprocessing: Preprocessing | None = None,
        layout: str | None = None,
        classes: Iterable[int | str] | int | str | None = None,
        threshold: float = 0.25,
        overlap: float | None = None,
        capacity: int = 1024,
        batch: int | None = 1,
        **options: Any,
    ) -> None:
        for name, value in ("threshold", threshold), ("overlap", 0 if overlap is None else overlap):
            if not (isinstance(value, int | float | np.number) and 0 <= value <= 1):
                raise InputError(f"{name} must be from 0 to 1, not {value!r}")
        source = opened(model, weights, preprocessing, options)
        self._head = head = head_of(source, layout)
        self.layout, self._capacity = head.layout, whole_number(capacity, "capacity")
        own = None if source.stated.names else head.names or None
        self.labels = source.labels(own if labels is None else labels, head.classes, head.background)
        self._names = np.array(self.labels, object)
        self._fields = (
            ("keypoints",) * bool(head.keypoints) + ("corners",) * head.oriented + ("mask",) * bool(head.maps)
        )
        wanted = None if classes is None else self._numbers(classes)
        overlap = head.overlap if overlap is None or not (head.overlap or head.checked) else float(overlap)
        selection = Selection(head, float(threshold), overlap, self._capacity, wanted)
        ending = Ending(head.graph(source))
        maps = ending.outputs.get(head.maps)
        rows, figures = ending.add(selection, [ending.outputs[name] for name in head.reads], "rows", "figures")
        if maps:
            room = ending.add(partial(_room_for_masks, head), [rows], "room")
            ending.add(partial(_masks, head), [rows, figures, maps, *room], "rows", "figures", "words", "places")
        super().__init__(source, ending, preprocessing, source.implied("stretch", head.usual), batch, **options)

    @staticmethod
    def _evidence(model: Model) -> Evidence:
        heads = fitting(model).values()
        stated = model.stated.task == "detect" and heads
        return Evidence.METADATA if stated else max((head.evidence for head in heads), default=Evidence.UNFIT)

    def _numbers(self, classes: Any) -> tuple[int, ...]:
        numbers = list[int]()
        for one in classes if np.iterable(classes) and not isinstance(classes, str) else [classes]:
            named = [number for number, label in enumerate(self.labels) if label == one and isinstance(one, str)]
            if not named and not (str(one).isdecimal() and int(one) < (self._head.classes or 1 << 24)):
                unnamed = all(map(str.isdecimal, self.labels)) and not str(one).isdecimal()
                hint = "; without --labels, classes have only numbers" if unnamed else suggestion(one, self.labels)
                raise InputError(f"classes: the model has no class {one!r}{hint}")
            numbers += named or [int(one)]
        if not numbers:
            raise InputError("classes names no class")
        return tuple(numbers)

    def _results(self, outputs: dict[str, Array], table: Array) -> list[Detections]:
        results: list[Any] = [None] * len(table)
        sizes, head = table[:, SHOWN:SPANS].tolist(), self._head
        for index, (size, figures) in enumerate(zip(sizes, outputs["figures"].tolist(), strict=False)):
            if not size[0]:
                continue
            rows, more = outputs["rows"][index], dict[str, Any]()
            self._check(*figures)
            kept = rows[:, KEPT].nonzero()[0]
            if head.maps:
                words, places = outputs["words"], outputs["places"][index]
                kept = kept[have_pixels(words, places.take(kept, 0))] if head.prototypes else kept
                more["masks"] = Masks(size, words, places.take(kept, 0))
            rows = rows.take(kept, 0)
            if each := head.keypoints or 2 * head.oriented:
                extra = rows[:, EXTRA:].reshape(len(rows), (rows.shape[1] - EXTRA) // each, each).copy()
                more["corners" if head.oriented else "keypoints"] = extra
            boxes, scores, classes = rows[:, BOX:EXTRA].copy(), rows[:, SCORE].copy(), rows[:, CLASS].astype(INT32)
            results[index] = Detections(boxes, scores, classes, self._labels(classes), int(figures[0]), **more)
        return results

    def _labels(self, classes: Array) -> list[str]:
        if self._head.classes:
            return self._names.take(classes).tolist()
        numbers, count = classes.tolist(), len(self.labels)
        if count and max(numbers, default=0) >= count:
            warnings.warn(
                f"the model finds classes beyond its {count} labels, so they may all be wrong",
                RuntimeWarning,
                stacklevel=1,
            )
        return [self.labels[number] if 0 <= number < count else str(number) for number in numbers]

    def _check(self, candidates: float, least: float, greatest: float, *senseless: float) -> None:
        head, taken = self._head, min(candidates, self._capacity)
        decoded = self.layout == "darknet" and not head.checked  # The first YOLO's scores are linear, and may pass 1.
        if not decoded and (least < -_SLACK or greatest > 1 + _SLACK):
            raise ModelError(
                f"read as {self.layout}, the model gives a score of {greatest if greatest > 1 else least:.4g}, "
                f"which is outside 0 to 1: it may lack its sigmoid; or {head.doubt}"
            )
        # A weak model gives some such boxes too.
        if (
            head.checked
            and taken
            and max(senseless) >= (taken if head.evidence == Evidence.METADATA else taken / 2 + 0.5)
        ):
            raise ModelError(f"read as {self.layout}, the model gives boxes that make no sense: {head.doubt}")
        if greatest != greatest:
            message = (
                "some of the model's scores are NaN, so boxes may be missing; a layer may overflow in this precision"
            )
            warnings.warn(message, RuntimeWarning, stacklevel=1)
        if candidates > self._capacity:
            message = (
                f"more than {self._capacity} boxes passed the threshold, and NMS took only the best; raise capacity="
            )
            warnings.warn(message, RuntimeWarning, stacklevel=1)


def _regions(b: Tracer, head: Head, table: Value, rows: Value) -> Value:
    """A mask from prototypes ends at its box, and any other at its picture. A row that is not kept has none."""
    kept, _, box, _ = columns(b, rows, 1, 2, 4)
    if head.prototypes:
        first, second = columns(b, b.map("ceil", box), 2)
        regions = b.concat([first, second - first], 2)
    else:
        regions = b.pad(b.flatten(Placement.of(b, table).size, 2), [(0, 0), (0, 0), (2, 0)])
    return b.map("where", b.map("bit_and", kept > 0, regions > 0), regions, 0)


def _room_for_masks(head: Head, b: Tracer, table: Value, size: Shape, rows: Value) -> Value:
    most = b.reduce(b.reduce(b.slice(rows, 2, KEPT, KEPT + 1), "sum", [1]), "max")
    words = b.reduce(b.cast(elements(b, _regions(b, head, table, rows), bits=True), FLOAT32), "sum")
    return b.concat([enough(b, most - 0.5, _MASKS), enough(b, words, LENGTHS)], 0)


def _masks(
    head: Head, b: Tracer, table: Value, size: Shape, rows: Value, figures: Value, maps: Value, room: Value
) -> tuple[Value, ...]:
    """The rows that are kept come first, and get their masks."""
    masks, words = b.known(room).astype(int).tolist()
    batch, count, maps = rows.shape[0], min(_MASKS[masks], rows.shape[1]), b.cast(maps, FLOAT32)
    order = b.apply_many(TopK(1, count), [b.slice(rows, 2, KEPT, KEPT + 1)], 2)[1]
    rows, sources = columns(b, b.apply(Gather(1), rows, order), EXTRA)
    if head.prototypes:
        maps = b.transpose(maps, (0, 3, 1, 2)) if head.maps_last else maps
        maps, which = (
            b.reshape(b.matmul(sources, b.flatten(maps, 2)), (-1, *maps.shape[2:])),
            b.constant(np.arange(batch * count)),
        )
    else:
        maps = filled(b, 0, maps)[0]
        maps, which = b.reshape(maps, (-1, *maps.shape[2:])), b.map("min", sources, maps.shape[0] - 1)
    op, regions = Paste(LENGTHS[words], 0.0 if head.prototypes else 0.5), _regions(b, head, table, rows)
    return rows, figures, *pasted(b, op, maps, which, regions, Placement.of(b, table), size)
