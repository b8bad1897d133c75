"""Errors that both `except weldnn.WeldnnError` and `except cv2.error` catch."""

import functools
import importlib
import sys
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from weldnn.errors import InputError, WeldnnError, joined

P = ParamSpec("P")
R = TypeVar("R")


class NotOffered(InputError, AttributeError):
    """A part of `cv2.dnn` that is missing here. As an AttributeError it lets `hasattr` tell."""


def not_offered(name: str) -> Exception:
    return for_opencv(NotOffered(f"weldnn.dnn does not offer {name}"))


def for_opencv(error: WeldnnError) -> Exception:
    """The error as a `cv2.error` too, if the script has imported OpenCV."""
    theirs = getattr(sys.modules.get("cv2"), "error", None)
    if theirs is None or isinstance(error, theirs):
        return error
    ours: type = type(error)
    both = joined(ours, theirs)(*error.args)
    vars(both).update(msg=str(error), err=str(error), code=-2)  # OpenCV's code for an unspecified error.
    return both.with_traceback(error.__traceback__)


def public(function: Callable[P, R]) -> Callable[P, R]:
    """Marks a way in: errors leave it as OpenCV's too."""

    @functools.wraps(function)
    def entry(*args: P.args, **kwargs: P.kwargs) -> R:
        try:
            return function(*args, **kwargs)
        except WeldnnError as error:
            raise for_opencv(error) from None

    return entry


def opencv(purpose: str) -> Any:
    """For the few parts that use its functions on pictures and contours."""
    try:
        return importlib.import_module("cv2")
    except ImportError as error:
        raise WeldnnError(f"{purpose} needs OpenCV ({error}): install opencv-python-headless") from None
