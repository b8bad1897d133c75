"""Pictures in; labels, boxes or masks out."""

from weldnn.graph.ops.preprocessing import Preprocessing
from weldnn.jobs.live import Frame, live
from weldnn.jobs.ray import on_ray
from weldnn.pictures.detector import Detections, Detector
from weldnn.pictures.labelling import Classes, Classifier, Segmenter

__all__ = ["Classes", "Classifier", "Detections", "Detector", "Frame", "Preprocessing", "Segmenter", "live", "on_ray"]
