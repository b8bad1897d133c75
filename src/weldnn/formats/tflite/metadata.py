"""Labels and normalisation, from TFLite Support's metadata and the zip archive at the file's end.

The schema's own package is large and pins old dependencies, so the few fields are read by their numbers.
"""

import ast
import io
import json
import re
import zipfile
import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np
from flatbuffers import encode, number_types, packer
from flatbuffers.table import Table

from weldnn.errors import ModelError
from weldnn.formats.source import Source
from weldnn.formats.tflite.file import Model, as_damage
from weldnn.graph.types import Array, require

MOST_PACKED = 1 << 24
"""Bytes of one file in the archive."""

_SUBGRAPHS = 3  # Of ModelMetadata.
_INPUTS, _OUTPUTS = 2, 3  # Of SubGraphMetadata.
_PROCESSING, _FILES = 4, 6  # Of TensorMetadata.
_KIND, _OPTIONS, _NORMALIZATION = 0, 1, 1  # Of ProcessUnit, and the kind that has a mean and a deviation.
_NAME, _TYPE, _LABELS = 0, 2, (2, 3)  # Of AssociatedFile, and the types that name classes.
_ULTRALYTICS = "metadata.json", "TFLITE_ULTRALYTICS_METADATA.json", "temp_meta.txt"


def described(source: Source, model: Model) -> dict[str, str]:
    """The graph's metadata: `names`, and the `mean` and `std` that make pixels of 0 to 255 the input."""
    found, labels = dict[str, str](), None
    with as_damage(source, "its metadata"):
        data = model.metadata or b""
        for graph in _tables(Table(data, encode.Get(packer.uoffset, data, 0)), _SUBGRAPHS, 1) if data else ():
            for tensor in _tables(graph, _INPUTS, min(len(model.inputs), 1)):
                found |= _normalization(tensor, model)
            files = (file for tensor in _tables(graph, _OUTPUTS) for file in _tables(tensor, _FILES))
            labels = next(filter(None, map(_name_of_labels, files)), None)
    packed = _packed(source, [*filter(None, [labels]), *_ULTRALYTICS])
    for name, text in packed.items():
        if name in _ULTRALYTICS:
            found |= _ultralytics(source, name, text)
        else:
            found["names"] = repr([line.strip() for line in text.rstrip().splitlines()])
    return found


def _field(table: Table, number: int) -> int:
    return table.Offset(4 + 2 * number)


def _byte(table: Table, number: int) -> int:
    return table.Get(number_types.Uint8Flags, table.Pos + at) if (at := _field(table, number)) else 0


def _tables(table: Table, number: int, most: int = 256) -> Iterator[Table]:
    for index in range(min(table.VectorLen(at), most) if (at := _field(table, number)) else 0):
        yield Table(table.Bytes, table.Indirect(table.Vector(at) + 4 * index))


def _name_of_labels(file: Table) -> str | None:
    is_labels = _byte(file, _TYPE) in _LABELS and _field(file, _NAME)
    return file.String(file.Pos + _field(file, _NAME)).decode(errors="replace") if is_labels else None


def _normalization(tensor: Table, model: Model) -> dict[str, str]:
    """As in TensorFlow Lite's own task library, an input of uint8 takes the pixels as they are."""
    taken = model.tensors[model.inputs[0]]
    for unit in _tables(tensor, _PROCESSING):
        if _byte(unit, _KIND) == _NORMALIZATION and _field(unit, _OPTIONS) and taken.type != "uint8":
            options = Table(unit.Bytes, unit.Indirect(unit.Pos + _field(unit, _OPTIONS)))
            mean, std = (_floats(options, number) for number in (0, 1))
            if len(taken.scale) == len(taken.zero) == 1 and taken.scale[0] and taken.type.startswith("int"):
                mean, std = mean - taken.zero * taken.scale * std, std * taken.scale
            return {"mean": repr(mean.round(6).tolist()), "std": repr(std.round(6).tolist())}
    return {}


def _floats(table: Table, number: int) -> Array:
    require(at := _field(table, number), "a normalisation lacks its mean or its deviation")
    values = table.GetVectorAsNumpy(number_types.Float32Flags, at)
    require(0 < len(values) <= 64 and np.isfinite(values).all(), "a mean or a deviation is not a few numbers")
    return values.astype(np.float64)


def _packed(source: Source, names: list[str]) -> dict[str, str]:
    """Those of the files that the archive has. A tool may have dropped the archive whole, but not a part of it."""
    try:
        with zipfile.ZipFile(io.BytesIO(source.data)) as archive:
            held = [name for name in names if name in archive.namelist()]
            if any(archive.getinfo(name).file_size > MOST_PACKED for name in held):
                raise ModelError(f"{source.name}: a file within it is over the limit of {MOST_PACKED} bytes")
            return {name: archive.read(name).decode("utf-8-sig", "replace") for name in held}
    except (zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError, ValueError, OverflowError):
        entry = rb"PK\x03\x04.{26}(%b)" % b"|".join(re.escape(name.encode()) for name in names)
        if re.search(entry, source.data, re.DOTALL):
            raise ModelError(f"{source.name}: the archive of labels at its end is cut short or damaged") from None
        return {}


def _ultralytics(source: Source, name: str, text: str) -> dict[str, str]:
    """Its exports hold the dictionary that its ONNX exports have as metadata."""
    try:
        entries: Any = json.loads(text) if name.endswith(".json") else ast.literal_eval(text.strip())
        return {str(key): str(value) for key, value in entries.items()}
    except (ValueError, SyntaxError, TypeError, AttributeError, RecursionError):
        raise ModelError(f"{source.name}: {name} within it is not a dictionary") from None
