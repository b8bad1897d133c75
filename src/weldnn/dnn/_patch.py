"""Putting this module in the place of OpenCV's."""

import importlib
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any, NoReturn

from weldnn.dnn import _targets
from weldnn.dnn._errors import not_offered, opencv

_NETWORK_PREFIXES = "readNet", "Net_"
"""OpenCV's other ways to make or change a network, which would run on the CPU or be ignored without a word."""
_ELSEWHERE = "DnnSuperResImpl", "FaceDetectorYN", "FaceRecognizerSF"
"""Classes that OpenCV has outside `cv2.dnn`."""


def _refusal(name: str) -> Callable[..., NoReturn]:
    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        raise not_offered(name)

    return refuse


def patch(*, count_gpus: bool = False) -> None:
    """Makes `cv2.dnn`, its kin, the face models and `cv2.dnn_superres` weldnn's, in OpenCV 4 or 5, for the process.

    With `count_gpus`, `cv2.cuda.getCudaEnabledDeviceCount()` counts weldnn's GPUs, and `cv2.cuda.setDevice` picks one.
    """
    cv2, ours = opencv("patch()"), importlib.import_module("weldnn.dnn")
    # Modules are changed in place, so that an earlier `from cv2 import dnn` sees it too.
    for module, prefix in (cv2.dnn, ""), (cv2, "dnn_"):
        for name in dir(module):
            if name.startswith(tuple(prefix + start for start in _NETWORK_PREFIXES)):
                setattr(module, name, _refusal(name))
    for name in set(ours.__all__) - {"patch", *_ELSEWHERE}:
        member = getattr(ours, name)
        setattr(cv2.dnn, name, member)
        if isinstance(member, type) or hasattr(cv2, f"dnn_{name}"):
            setattr(cv2, f"dnn_{name}", member)
    if not hasattr(cv2, "dnn_superres"):  # Only the contrib builds have it.
        cv2.dnn_superres = sys.modules["cv2.dnn_superres"] = ModuleType("cv2.dnn_superres")
    cv2.dnn_superres_DnnSuperResImpl = ours.DnnSuperResImpl
    for module, name in zip((cv2.dnn_superres, cv2, cv2), _ELSEWHERE, strict=True):
        vars(module).update({name: getattr(ours, name), f"{name}_create": getattr(ours, name).create})
    if count_gpus:
        for function in _targets.getCudaEnabledDeviceCount, _targets.getDevice, _targets.setDevice:
            setattr(cv2.cuda, function.__name__, function)
