"""Pictures in; labels, boxes or masks out."""

from weldnn.vision._detector import Detections, Detector
from weldnn.vision._labelling import Classes, Classifier, Segmenter
from weldnn.vision._preprocessing import Preprocessing
from weldnn.vision._ray import on_ray

__all__ = ["Classes", "Classifier", "Detections", "Detector", "Preprocessing", "Segmenter", "on_ray"]
