"""Results as plain records, for JSON Lines and Parquet."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from weldnn.graph.types import Array
from weldnn.pictures.labelling import Classes

Record = dict[str, Any]


def text(value: object) -> str:
    """A file's name may hold bytes that are not UTF-8, which neither JSON nor Parquet can."""
    return str(value).encode(errors="backslashreplace").decode()


def describe(results: Sequence[Any], labels: Sequence[str]) -> list[Record]:
    """Results of one kind. Many are rounded at once, which costs little more than one."""
    if not results or isinstance(results[0], np.ndarray):
        return [{"segments": _segments(mask, labels)} for mask in results]
    classes = np.concatenate([result.classes for result in results]).tolist()
    scores = _rounded(np.concatenate([result.scores for result in results]), 5)
    names = itertools.chain.from_iterable(result.labels for result in results)
    found = [{"class": c, "label": n, "score": s} for c, n, s in zip(classes, names, scores, strict=True)]
    parts = itertools.pairwise(itertools.accumulate((len(result.labels) for result in results), initial=0))
    if isinstance(results[0], Classes):
        return [{"classes": found[start:end]} for start, end in parts]
    for entry, box in zip(found, _rounded(np.concatenate([result.boxes for result in results]), 2), strict=True):
        entry["box"] = box
    return [{"candidates": r.candidates, "detections": found[a:b]} for r, (a, b) in zip(results, parts, strict=True)]


def _segments(mask: Array, labels: Sequence[str]) -> list[Record]:
    classes, counts = np.unique(mask, return_counts=True)
    found = [
        {"class": one, "label": labels[one] if 0 <= one < len(labels) else str(one), "pixels": count}
        for one, count in zip(classes.tolist(), counts.tolist(), strict=True)
    ]
    return sorted(found, key=lambda entry: -entry["pixels"])


def _rounded(values: Array, digits: int) -> Any:
    """JSON has no NaN, so that becomes None."""
    rounded, finite = values.astype(np.float64).round(digits), np.isfinite(values)
    return (rounded if finite.all() else np.where(finite, rounded.astype(object), None)).tolist()  # type: ignore[call-overload]


def table(records: list[Record]) -> Any:
    """An Arrow table, with the same columns whatever the records hold."""
    import pyarrow as pa

    named = [("class", pa.int32()), ("label", pa.string())]
    scored = [*named, ("score", pa.float64())]
    columns = {
        "input": pa.string(),
        "frame": pa.int64(),
        "time": pa.float64(),
        "dropped": pa.int64(),
        "width": pa.int32(),
        "height": pa.int32(),
        "device": pa.string(),
        "candidates": pa.int32(),
        "detections": pa.list_(pa.struct([*scored, ("box", pa.list_(pa.float64()))])),
        "classes": pa.list_(pa.struct(scored)),
        "segments": pa.list_(pa.struct([*named, ("pixels", pa.int64())])),
        "saved": pa.string(),
        "error": pa.string(),
    }
    return pa.Table.from_pylist(records, pa.schema(columns))
