"""Results as plain records, for JSON Lines and Parquet."""

import itertools
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import orjson

from weldnn.graph.types import Array
from weldnn.pictures.features import RawOutputs
from weldnn.pictures.labelling import Classes

Record = dict[str, Any]

FIELDS = "keypoints", "corners", "mask", "embedding", "map", "picture", "outputs"
"""Those that a table has only if the model gives them."""


def text(value: object) -> str:
    """A file's name may hold bytes that are not UTF-8, which neither JSON nor Parquet can."""
    return str(value).encode(errors="backslashreplace").decode()


def describe(results: Sequence[Any], labels: Sequence[str]) -> list[Record]:
    """Results of one kind. Many are rounded at once, which costs little more than one."""
    if not results or isinstance(results[0], np.ndarray):
        return [_of_array(array, labels) for array in results]
    if isinstance(results[0], RawOutputs):
        return list(map(_of_raw, results))
    classes = np.concatenate([result.classes for result in results]).tolist()
    scores = _rounded(np.concatenate([result.scores for result in results]), 5)
    names = itertools.chain.from_iterable(result.labels for result in results)
    found = [{"class": c, "label": n, "score": s} for c, n, s in zip(classes, names, scores, strict=True)]
    parts = itertools.pairwise(itertools.accumulate((len(result.labels) for result in results), initial=0))
    if isinstance(results[0], Classes):
        return [{"classes": found[start:end]} for start, end in parts]
    for entry, box in zip(found, _rounded(np.concatenate([result.boxes for result in results]), 2), strict=True):
        entry["box"] = box
    for name in "keypoints", "corners":
        if getattr(results[0], name) is not None:
            for entry, points in zip(
                found, _rounded(np.concatenate([getattr(r, name) for r in results]), 3), strict=True
            ):
                entry[name] = points
    if results[0].masks is not None:
        masks = (result.masks.run_lengths(index) for result in results for index in range(len(result)))
        for entry, mask in zip(found, masks, strict=True):
            entry["mask"] = mask
    return [{"candidates": r.candidates, "detections": found[a:b]} for r, (a, b) in zip(results, parts, strict=True)]


def kind_of(array: Array) -> str:
    """The key of its record."""
    if array.dtype.kind == "f":
        return "embedding" if array.ndim == 1 else "map"
    return "picture" if array.ndim == 3 else "segments"


def _of_array(array: Array, labels: Sequence[str]) -> Record:
    match kind := kind_of(array):
        case "embedding":
            return {kind: _in_full(array)}
        case "map":
            least, mean, greatest = _in_full(np.array([array.min(), array.mean(), array.max()]))
            return {kind: {"shape": list(array.shape), "min": least, "mean": mean, "max": greatest}}
        case "picture":
            return {kind: {"width": array.shape[1], "height": array.shape[0]}}
    return {kind: _segments(array, labels)}


def _of_raw(result: RawOutputs) -> Record:
    outputs = [{"name": name, "shape": list(y.shape), "values": _in_full(y)} for name, y in result.outputs.items()]
    return {"outputs": outputs, "scale": list(result.scale), "offset": list(result.offset)}


def _in_full(values: Array) -> Any:
    """Flat, with the fewest digits that give each number back, and None for what is not finite."""
    flat = values.ravel() if values.dtype.kind in "iu" else values.ravel().astype(np.float32)
    return orjson.loads(orjson.dumps(flat, option=orjson.OPT_SERIALIZE_NUMPY))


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


def table(records: list[Record], fields: Collection[str] = ()) -> Any:
    """An Arrow table, with the same columns whatever the records hold. It has these of the `FIELDS`."""
    import pyarrow as pa

    named = [("class", pa.int32()), ("label", pa.string())]
    scored = [*named, ("score", pa.float64())]
    numbers, sizes = pa.list_(pa.float64()), pa.list_(pa.int64())
    shapes = {"keypoints": pa.list_(numbers), "corners": pa.list_(numbers)}
    shapes["mask"] = pa.struct({"size": sizes, "counts": sizes})
    detection = [*scored, ("box", numbers), *((name, kind) for name, kind in shapes.items() if name in fields)]
    optional = {
        "embedding": pa.list_(pa.float32()),
        "map": pa.struct({"shape": sizes, "min": pa.float64(), "mean": pa.float64(), "max": pa.float64()}),
        "picture": pa.struct({"width": pa.int32(), "height": pa.int32()}),
        "outputs": pa.list_(pa.struct({"name": pa.string(), "shape": sizes, "values": numbers})),
    }
    columns = {
        "input": pa.string(),
        "frame": pa.int64(),
        "time": pa.float64(),
        "dropped": pa.int64(),
        "width": pa.int32(),
        "height": pa.int32(),
        "device": pa.string(),
        "candidates": pa.int32(),
        "detections": pa.list_(pa.struct(detection)),
        "classes": pa.list_(pa.struct(scored)),
        "segments": pa.list_(pa.struct([*named, ("pixels", pa.int64())])),
        **{name: kind for name, kind in optional.items() if name in fields},
        **dict.fromkeys(("scale", "offset") * ("outputs" in fields), numbers),
        "saved": pa.string(),
        "error": pa.string(),
    }
    return pa.Table.from_pylist(records, pa.schema(columns))
