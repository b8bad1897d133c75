"""Putting this package in onnxruntime's place."""

import importlib
import importlib.metadata
import importlib.util
import os
import sys
from collections.abc import Iterable
from pathlib import Path
from types import ModuleType
from typing import Any

from weldnn.devices.opening import find_gpu
from weldnn.graph.options import Options
from weldnn.onnxruntime import _providers
from weldnn.onnxruntime._errors import STATE

VERSION = "1.32.0"
"""The release of onnxruntime whose interface this follows."""


def patch(device: str | None = None, precision: str | None = None) -> None:
    """Makes `import onnxruntime` mean weldnn's for the whole process, whether onnxruntime is installed or not.

    `device` and `precision` are as in `weldnn.load`. If given, they hold for every session, whatever its providers.
    """
    Options(precision or "fp32")
    if device not in (None, "auto"):
        find_gpu(device)
    _providers.FORCED.update(device=device, precision=precision)
    ours = sys.modules[__package__]
    if not importlib.util.find_spec("onnxruntime"):
        for name in "onnxruntime", "onnxruntime.capi", STATE:
            sys.modules[name] = sys.modules[f"weldnn.{name}"]
    elif (theirs := importlib.import_module("onnxruntime")) is not ours:
        _replace(theirs, {name: getattr(ours, name) for name in ours.__all__ if name not in ("patch", "capi")})
    if _Installed not in sys.meta_path:  # type: ignore[comparison-overlap]
        sys.meta_path.append(_Installed)  # type: ignore[arg-type]


def _replace(theirs: ModuleType, members: dict[str, Any]) -> None:
    """Also where a module has done `from onnxruntime import ...` already, which would silently run on onnxruntime."""
    originals = {name: vars(theirs)[name] for name in members.keys() & vars(theirs)}
    for module_name, module in list(sys.modules.items()):
        if isinstance(module, ModuleType) and not module_name.startswith("onnxruntime."):
            names = object.__getattribute__(module, "__dict__")  # A lazy module stays asleep.
            names.update({name: members[name] for name, original in originals.items() if names.get(name) is original})
    vars(theirs).update(members)


class _Installed(importlib.metadata.Distribution):
    """Answers programs that look for onnxruntime's distributions by name, and would install a missing one with pip."""

    def __init__(self, name: str) -> None:
        self._name = name

    @classmethod
    def find_spec(cls, *arguments: object) -> None:
        return None

    @classmethod
    def find_distributions(cls, context: Any = None) -> Iterable["_Installed"]:
        name = str(getattr(context, "name", "")).lower().replace("_", "-")
        return [cls(name)] if name in ("onnxruntime", "onnxruntime-gpu") else []

    def read_text(self, filename: str) -> str | None:
        return f"Name: {self._name}\nVersion: {VERSION}\n" if filename == "METADATA" else None

    def locate_file(self, path: str | os.PathLike[str]) -> Path:
        return Path(__file__).parent / path
