"""weldnn's own frozen dataclasses as JSON, and back. Nothing else can be made from a file."""

import dataclasses
import importlib
import re
from collections.abc import Callable
from typing import Any

import numpy as np

from weldnn.engine.file import Reader, Writer
from weldnn.errors import ModelError
from weldnn.graph.types import DType

Fields = dict[str, Any]

MIGRATIONS: dict[str, Callable[[Fields], tuple[str, Fields]]] = {}
"""For each saved name whose class has since moved, or changed its name or fields: what it is today.

A function also gets today's fields if the name is still in use. A new field with a default needs no entry.
"""

_NAME = re.compile(r"(graph|formats|vision|plan)(\.[a-z_]\w*)*\.\w+")


def name_of(kind: type) -> str:
    return f"{kind.__module__.removeprefix('weldnn.')}.{kind.__qualname__}"


def class_named(name: str) -> type | None:
    if not _NAME.fullmatch(name) or "__" in name:
        return None
    module, _, attribute = name.rpartition(".")
    try:
        kind = getattr(importlib.import_module(f"weldnn.{module}"), attribute, None)
    except ModuleNotFoundError:
        return None
    frozen = isinstance(kind, type) and dataclasses.is_dataclass(kind) and kind.__dataclass_params__.frozen  # type: ignore[attr-defined]
    return kind if frozen and kind and name_of(kind) == name else None


def saved_fields(record: Any) -> list[dataclasses.Field[Any]]:
    return [field for field in dataclasses.fields(record) if field.metadata.get("saved", True)]


def migrated(name: str, fields: Fields) -> tuple[str, Fields]:
    return MIGRATIONS[name](fields) if name in MIGRATIONS else (name, fields)


def encode(value: Any, writer: Writer) -> Any:
    match value:
        case np.generic():  # Before float, which np.float64 is too.
            return {"scalar": encode(np.asarray(value), writer)}
        case None | bool() | int() | float() | str():
            return value
        case tuple():
            return [encode(item, writer) for item in value]
        case frozenset():
            return {"set": sorted(value)}
        case bytes():
            return {"bytes": writer.add(value)}
        case np.dtype() if value.kind not in "OSU":
            return {"dtype": value.name}
        case np.ndarray():
            native = value.astype(value.dtype.newbyteorder("="), copy=False)
            return encode(value.dtype, writer) | {"shape": value.shape, "array": writer.add(native)}
    name = name_of(type(value))
    if not dataclasses.is_dataclass(value) or class_named(name) is not type(value):
        raise ModelError(f"the model cannot be saved, as it holds a {type(value).__name__} that is not weldnn's own")
    fields = {field.name: encode(getattr(value, field.name), writer) for field in saved_fields(value)}
    return {"class": name, "fields": fields}


class Decoder:
    def __init__(self, reader: Reader) -> None:
        self._reader = reader
        self._classes: dict[str, type | None] = {}

    def __call__(self, data: Any) -> Any:
        if isinstance(data, list):
            return tuple(map(self, data))
        if not isinstance(data, dict):
            return data
        if "class" in data:
            name, fields = migrated(data["class"], {key: self(value) for key, value in data["fields"].items()})
            kind = self._classes[name] = self._classes.get(name) or class_named(name)
            if not kind:
                raise ValueError(f"it holds a {name!r}, which this weldnn does not have; a later one may")
            return kind(**fields)
        if "array" in data:
            return self._reader.read(data["array"]).view(_dtype(data["dtype"])).reshape(data["shape"])
        if "dtype" in data:
            return _dtype(data["dtype"])
        if "scalar" in data:
            return self(data["scalar"])[()]
        if "bytes" in data:
            return self._reader.read(data["bytes"]).tobytes()
        return frozenset(data["set"])


def _dtype(name: str) -> DType:
    if name not in np.sctypeDict:
        import ml_dtypes  # noqa: F401  It teaches NumPy the name.
    if (dtype := np.dtype(name)).hasobject:
        raise ValueError("it holds an array of objects")
    return dtype
