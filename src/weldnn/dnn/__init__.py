"""OpenCV 4's `cv2.dnn` on weldnn. Use it in that module's place, or call `patch()` and leave a script as it is."""

from weldnn.dnn import _constants, _errors
from weldnn.dnn._blobs import (
    Image2BlobParams,
    blobFromImage,
    blobFromImages,
    blobFromImagesWithParams,
    blobFromImageWithParams,
    imagesFromBlob,
)
from weldnn.dnn._constants import *  # noqa: F403
from weldnn.dnn._custom import registerLayer, unregisterLayer
from weldnn.dnn._faces import FaceDetectorYN, FaceRecognizerSF
from weldnn.dnn._models import ClassificationModel, DetectionModel, KeypointsModel, Model, SegmentationModel
from weldnn.dnn._net import Layer, Net
from weldnn.dnn._nms import NMSBoxes, NMSBoxesBatched
from weldnn.dnn._patch import patch
from weldnn.dnn._readers import (
    readNet,
    readNetFromCaffe,
    readNetFromDarknet,
    readNetFromONNX,
    readNetFromTensorflow,
    readNetFromTFLite,
)
from weldnn.dnn._superres import DnnSuperResImpl
from weldnn.dnn._targets import getAvailableTargets
from weldnn.dnn._text_detection import TextDetectionModel, TextDetectionModel_DB, TextDetectionModel_EAST
from weldnn.dnn._text_recognition import TextRecognitionModel

__all__ = [
    "ClassificationModel",
    "DetectionModel",
    "DnnSuperResImpl",
    "FaceDetectorYN",
    "FaceRecognizerSF",
    "Image2BlobParams",
    "KeypointsModel",
    "Layer",
    "Model",
    "NMSBoxes",
    "NMSBoxesBatched",
    "Net",
    "SegmentationModel",
    "TextDetectionModel",
    "TextDetectionModel_DB",
    "TextDetectionModel_EAST",
    "TextRecognitionModel",
    "blobFromImage",
    "blobFromImageWithParams",
    "blobFromImages",
    "blobFromImagesWithParams",
    "getAvailableTargets",
    "imagesFromBlob",
    "patch",
    "readNet",
    "readNetFromCaffe",
    "readNetFromDarknet",
    "readNetFromONNX",
    "readNetFromTFLite",
    "readNetFromTensorflow",
    "registerLayer",
    "unregisterLayer",
]
__all__ += [name for name in vars(_constants) if name.startswith("DNN_")]


def __getattr__(name: str) -> object:
    raise AttributeError(name) if name.startswith("_") else _errors.not_offered(name)
