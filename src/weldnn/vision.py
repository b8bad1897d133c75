"""Pictures in; labels, boxes, masks, vectors, maps or pictures out."""

from weldnn.graph.ops.preprocessing import Preprocessing
from weldnn.jobs.live import Frame, live
from weldnn.jobs.ray import on_ray
from weldnn.pictures.detector import Detections, Detector
from weldnn.pictures.enhancer import Enhancer
from weldnn.pictures.features import Embedder, Mapper, RawModel, RawOutputs
from weldnn.pictures.labelling import Classes, Classifier, Segmenter
from weldnn.pictures.pasting import Masks

__all__ = [
    "Classes",
    "Classifier",
    "Detections",
    "Detector",
    "Embedder",
    "Enhancer",
    "Frame",
    "Mapper",
    "Masks",
    "Preprocessing",
    "RawModel",
    "RawOutputs",
    "Segmenter",
    "live",
    "on_ray",
]
