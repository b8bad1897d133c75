"""Results as plain records, for JSON Lines and Parquet."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from weldnn.graph.types import Array
from weldnn.pictures.detector import Detections
from weldnn.pictures.labelling import Classes

Record = dict[str, Any]


def text(value: object) -> str:
    """A file's name may hold bytes that are not UTF-8, which neither JSON nor Parquet can."""
    return str(value).encode(errors="backslashreplace").decode()


def describe(result: Detections | Classes | Array, labels: Sequence[str]) -> Record:
    if isinstance(result, np.ndarray):
        classes, counts = np.unique(result, return_counts=True)
        found = [
            {"class": one, "label": labels[one] if 0 <= one < len(labels) else str(one), "pixels": count}
            for one, count in zip(classes.tolist(), counts.tolist(), strict=True)
        ]
        return {"segments": sorted(found, key=lambda entry: -entry["pixels"])}
    found = [
        {"class": one, "label": label, "score": score}
        for one, label, score in zip(result.classes.tolist(), result.labels, _rounded(result.scores, 5), strict=True)
    ]
    if isinstance(result, Classes):
        return {"classes": found}
    found = [entry | {"box": box} for entry, box in zip(found, _rounded(result.boxes, 2), strict=True)]
    return {"candidates": result.candidates, "detections": found}


def _rounded(values: Array, digits: int) -> Any:
    """JSON has no NaN, so that becomes None."""
    return np.where(np.isfinite(values), values.astype(np.float64).round(digits).astype(object), None).tolist()  # type: ignore[call-overload]


def table(records: list[Record]) -> Any:
    """An Arrow table, with the same columns whatever the records hold."""
    import pyarrow as pa

    named = [("class", pa.int32()), ("label", pa.string())]
    scored = [*named, ("score", pa.float64())]
    columns = {
        "input": pa.string(),
        "frame": pa.int64(),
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
