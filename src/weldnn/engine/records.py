"""weldnn's own frozen dataclasses as JSON, and back."""

import dataclasses
from typing import Any

import numpy as np

from weldnn.engine import names
from weldnn.engine.file import Reader, Writer
from weldnn.errors import ModelError
from weldnn.graph.custom import HostLayer
from weldnn.graph.types import DType, dtype_named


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
        case HostLayer():
            raise ModelError(
                f"the model cannot be saved: its {value.type!r} layers are Python that runs on the host, and an engine "
                "holds no code; define them with weldnn.register_layer"
            )
    if not (name := names.name_of(type(value))):
        raise ModelError(f"the model cannot be saved, as it holds a {type(value).__name__} that is not weldnn's own")
    saved = (field.name for field in dataclasses.fields(value) if field.metadata.get("saved", True))
    return {"class": name, "fields": {key: encode(getattr(value, key), writer) for key in saved}}


class Decoder:
    def __init__(self, reader: Reader) -> None:
        self._reader = reader

    def __call__(self, data: Any) -> Any:
        if isinstance(data, list):
            return tuple(map(self, data))
        if not isinstance(data, dict):
            return data
        if "class" in data:
            return names.make(data["class"], {key: self(value) for key, value in data["fields"].items()})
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
    if (dtype := dtype_named(name)).hasobject:
        raise ValueError("it holds an array of objects")
    return dtype
