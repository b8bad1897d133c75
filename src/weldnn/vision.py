"""Pictures in; labels, boxes or masks out."""

from weldnn.graph.ops.preprocessing import Preprocessing
from weldnn.jobs.ray import on_ray
from weldnn.pictures.detector import Detections, Detector
from weldnn.pictures.labelling import Classes, Classifier, Segmenter

__all__ = ["Classes", "Classifier", "Detections", "Detector", "Preprocessing", "Segmenter", "on_ray"]
