"""Putting this module in the place of OpenCV's."""

import importlib
from collections.abc import Callable
from typing import Any, NoReturn

from weldnn.dnn._errors import not_offered
from weldnn.errors import WeldnnError

_NETWORK_PREFIXES = "readNet", "Net_", "Text"
"""OpenCV's other ways to make or change a network, which would run on the CPU or be ignored without a word."""


def _refusal(name: str) -> Callable[..., NoReturn]:
    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        raise not_offered(name)

    return refuse


def patch() -> None:
    """Makes `cv2.dnn`, `cv2.dnn_DetectionModel` and its kin mean weldnn's, in OpenCV 4 or 5, for the whole process."""
    try:
        cv2 = importlib.import_module("cv2")
    except ImportError as error:
        raise WeldnnError(f"patch() needs OpenCV ({error}); without it, use weldnn.dnn in place of cv2.dnn") from None
    ours = importlib.import_module("weldnn.dnn")
    # The module is changed in place, so that an earlier `from cv2 import dnn` sees it too.
    for module, prefix in (cv2.dnn, ""), (cv2, "dnn_"):
        for name in dir(module):
            if name.startswith(tuple(prefix + start for start in _NETWORK_PREFIXES)):
                setattr(module, name, _refusal(name))
    for name in set(ours.__all__) - {"patch"}:
        member = getattr(ours, name)
        setattr(cv2.dnn, name, member)
        if isinstance(member, type) or hasattr(cv2, f"dnn_{name}"):
            setattr(cv2, f"dnn_{name}", member)
