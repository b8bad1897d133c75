"""Which task a model is for."""

import math
from typing import Any

from weldnn.errors import ModelError
from weldnn.pictures.detector import Detector, layout_of
from weldnn.pictures.labelling import Classifier, Segmenter, classifies, segments
from weldnn.pictures.model import Model

TASKS: dict[str, Any] = {"detect": Detector, "classify": Classifier, "segment": Segmenter}


def task_of(model: Model) -> str:
    if layout_of(model):
        return "detect"
    output, *others = model.outputs.values()
    if not others and classifies(output):
        return "classify"
    # A coarser map is more likely a detector's raw head.
    if not others and segments(output) and math.prod(sorted(output.shape)[-2:]) * 64 >= math.prod(model.size):
        return "segment"
    raise ModelError(
        f"cannot tell what the outputs {model.describe_outputs()} mean: "
        "give --task, --layout or --tensor, or run the model on .npy files"
    )
