"""Errors that are weldnn's and onnxruntime's at once."""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

from weldnn.errors import InputError, WeldnnError, joined
from weldnn.onnxruntime.capi import onnxruntime_pybind11_state as state

STATE = "onnxruntime.capi.onnxruntime_pybind11_state"


def error(message: object, *kinds: type) -> Exception:
    """An error of all these classes, and of the installed onnxruntime's that have their names."""
    theirs = [getattr(sys.modules.get(STATE), kind.__name__, kind) for kind in kinds]
    return joined(*kinds, *theirs)(str(message))


def invalid(message: str) -> Exception:
    return error(message, state.InvalidArgument, InputError)


def not_offered(what: str, *kinds: type) -> Exception:
    return error(f"weldnn.onnxruntime does not offer {what}", state.NotImplemented, InputError, *kinds)


@contextlib.contextmanager
def raising(*kinds: type) -> Iterator[None]:
    """weldnn's errors leave as these too."""
    try:
        yield
    except WeldnnError as cause:
        if type(cause).__module__ != WeldnnError.__module__:
            raise
        raise error(cause, *kinds, type(cause)).with_traceback(cause.__traceback__) from None


class Partial:
    """A class with only some of its namesake's members."""

    __slots__ = ()

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        raise not_offered(f"{type(self).__name__}.{name}", AttributeError)
