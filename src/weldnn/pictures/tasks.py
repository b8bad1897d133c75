"""Which task a model is for."""

from collections.abc import Collection
from typing import Any

from weldnn.errors import ModelError
from weldnn.pictures.detector import Detector
from weldnn.pictures.enhancer import Enhancer
from weldnn.pictures.evidence import likeliest
from weldnn.pictures.features import Embedder, Mapper, RawModel
from weldnn.pictures.labelling import Classifier, Segmenter
from weldnn.pictures.model import Model

TASKS: dict[str, Any] = {
    "detect": Detector,
    "classify": Classifier,
    "segment": Segmenter,
    "embed": Embedder,
    "map": Mapper,
    "enhance": Enhancer,
    "raw": RawModel,
}


def task_of(model: Model, allowed: Collection[str] = TASKS) -> str:
    """Between readings that are as likely, `allowed` decides: the tasks that take the options which were given."""
    readings = {name: kind._evidence(model) for name, kind in TASKS.items()}
    best = likeliest(readings)
    if len(best := [name for name in best if name in allowed] or best) == 1:
        return best[0]
    if "enhance" not in best:
        model.require_size()
    choices = best or [name for name, evidence in readings.items() if evidence]
    pick = "; --tensor picks one output" * (len(model.outputs) > 1)
    raise ModelError(
        f"cannot tell what the outputs {model.describe_outputs()} mean: give --task {' or '.join(choices)}{pick}"
    )
