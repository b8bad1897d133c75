"""A network together with its preprocessing and the reading of its output."""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from weldnn.dnn._arguments import as_number, as_scalar, as_size, vector
from weldnn.dnn._blobs import Image2BlobParams, as_picture, blobFromImageWithParams
from weldnn.dnn._constants import DNN_PMODE_CROP_CENTER, DNN_PMODE_NULL
from weldnn.dnn._errors import public
from weldnn.dnn._net import Net, Partial
from weldnn.dnn._nms import NMSBoxesBatched
from weldnn.dnn._readers import readNet
from weldnn.errors import InputError, ModelError
from weldnn.graph.types import Array

_IMAGE_INFO = "im_info"
"""Faster R-CNN's second input: the blob's height, width and scale."""


class Model(Partial):
    @public
    def __init__(self, model: Any = None, config: Any = None, *, network: Net | None = None) -> None:
        """From a `Net`, or from files as `readNet` takes them. The input size starts as the one they declare."""
        self._net = network or (model if isinstance(model, Net) else readNet(model, config))
        self._outputs = self._net.getUnconnectedOutLayersNames()
        self._inputs = self._net._catalog.outline.specs
        declared = next((spec.declared for spec in self._inputs.values() if len(spec.declared or ()) == 4), None)
        self._params = Image2BlobParams(size=declared and declared[:1:-1])

    @public
    def setInputSize(self, size: Any = None, height: int | None = None, *, width: int | None = None) -> Self:
        self._params.size = as_size(size if height is None else (size if width is None else width, height))
        return self

    def setInputMean(self, mean: Any) -> Self:
        self._params.mean = mean
        return self

    @public
    def setInputScale(self, scale: Any) -> Self:
        """One number for all channels, or one for each."""
        first, *others = as_scalar(scale, "scale")
        self._params.scalefactor = (first, *others) if any(others) else [first] * 4
        return self

    def setInputCrop(self, crop: bool) -> Self:
        self._params.paddingmode = DNN_PMODE_CROP_CENTER if crop else DNN_PMODE_NULL
        return self

    def setInputSwapRB(self, swapRB: bool) -> Self:
        self._params.swapRB = swapRB
        return self

    def setInputParams(
        self, scale: float = 1.0, size: Any = None, mean: Any = None, swapRB: bool = False, crop: bool = False
    ) -> None:
        """Without a size, the present one stays."""
        self.setInputScale(scale).setInputMean(mean).setInputSwapRB(swapRB).setInputCrop(crop)
        if size is not None:
            self.setInputSize(size)

    def setOutputNames(self, outNames: Sequence[str]) -> Self:
        self._outputs = tuple(outNames)
        return self

    def setPreferableBackend(self, backendId: int) -> Self:
        self._net.setPreferableBackend(backendId)
        return self

    def setPreferableTarget(self, targetId: int) -> Self:
        self._net.setPreferableTarget(targetId)
        return self

    def enableWinograd(self, useWinograd: bool) -> Self:
        self._net.enableWinograd(useWinograd)
        return self

    @public
    def predict(self, frame: Any, outs: Any = None) -> tuple[Array, ...]:
        width, height = self._params.size
        if not width:
            raise InputError("the model declares no input size: call setInputSize")
        first = next((name for name in self._inputs if name != _IMAGE_INFO), "")
        self._net.setInput(blobFromImageWithParams(frame, self._params), first)
        if _IMAGE_INFO in self._inputs:
            self._net.setInput([[height, width, 1.6]], _IMAGE_INFO)  # OpenCV's fixed scale.
        return self._net.forward(self._outputs)

    def _only_output(self, frame: Any) -> Array:
        if len(self._outputs) != 1:
            raise ModelError(f"{type(self).__name__} needs one output: choose among {self._outputs} by setOutputNames")
        return self.predict(frame)[0]


class ClassificationModel(Model):
    _softmax = False

    def setEnableSoftmaxPostProcessing(self, enable: bool) -> Self:
        self._softmax = bool(enable)
        return self

    def getEnableSoftmaxPostProcessing(self) -> bool:
        return self._softmax

    @public
    def classify(self, frame: Any) -> tuple[int, float]:
        """The best class and its score."""
        scores = self._only_output(frame).ravel()
        best = int(scores.argmax())
        return best, float(1 / np.exp(scores - scores[best]).sum() if self._softmax else scores[best])


class SegmentationModel(Model):
    @public
    def segment(self, frame: Any, mask: Any = None) -> Array:
        """The best class of each pixel of the first output."""
        scores = self.predict(frame)[0]
        if scores.ndim != 4 or scores.shape[1] > 256:
            raise ModelError(f"segment needs an output of up to 256 planes of scores, not of shape {scores.shape}")
        return scores[0].argmax(0).astype(np.uint8)


class KeypointsModel(Model):
    @public
    def estimate(self, frame: Any, thresh: float = 0.5) -> Any:
        """The peak of each heat map but the last, in the frame's pixels, or (-1, -1) where it is not above `thresh`."""
        output = self._only_output(frame)
        if output.ndim == 3 and output.shape[2] >= 2:  # The network gives the points themselves.
            return vector(output[0, :, :2], np.float32)
        if output.ndim != 4:
            raise ModelError(f"estimate needs an output of heat maps or of points, not of shape {output.shape}")
        height, width = output.shape[2:]
        maps = output[0, :-1].reshape(-1, height * width)
        scale = np.array(as_picture(frame).shape[1::-1], np.float32) / np.array((width, height), np.float32)
        points = np.stack(np.divmod(maps.argmax(1), width)[::-1], 1).astype(np.float32) * scale
        return vector(np.where(maps.max(1, keepdims=True) > as_number(thresh, "thresh"), points, -1), np.float32)


class DetectionModel(Model):
    def __init__(self, model: Any = None, config: Any = None, *, network: Net | None = None) -> None:
        super().__init__(model, config, network=network)
        self._across_classes = False
        if self._net._catalog.format == "darknet":
            self._net._catalog.stop_suppressing()

    def setNmsAcrossClasses(self, value: bool) -> Self:
        self._across_classes = bool(value)
        return self

    def getNmsAcrossClasses(self) -> bool:
        return self._across_classes

    @public
    def detect(self, frame: Any, confThreshold: float = 0.5, nmsThreshold: float = 0.0) -> tuple[Any, Any, Any]:
        """Classes, confidences and (x, y, width, height) boxes. Only YOLO's are suppressed, and not at threshold 0."""
        kind = self._net._catalog.layers[-1].type
        if kind not in ("Region", "DetectionOutput"):
            raise ModelError(f"detect needs a last layer of type Region (YOLO) or DetectionOutput (SSD), not {kind}")
        least = np.float32(as_number(confThreshold, "confThreshold"))
        outputs = self.predict(frame)
        size = np.array(self._params.size if _IMAGE_INFO in self._inputs else as_picture(frame).shape[1::-1])
        classes, scores, boxes = (_yolo_boxes if kind == "Region" else _ssd_boxes)(outputs, least, size)
        boxes[:, :2] = boxes[:, :2].clip(0, size - 1)
        boxes[:, 2:] = boxes[:, 2:].clip(1, size - boxes[:, :2])
        if kind == "Region" and nmsThreshold:
            groups = np.zeros_like(classes) if self._across_classes else classes
            kept = np.asarray(NMSBoxesBatched(boxes, scores, groups, confThreshold, nmsThreshold), np.intp)
            kept = kept[np.argsort(groups[kept], kind="stable")]
            classes, scores, boxes = classes[kept], scores[kept], boxes[kept]
        return vector(classes, np.int32), vector(scores, np.float32), vector(boxes, np.int32)


def _pixels(coordinates: Array, size: Array | None = None) -> Array:
    """Rows of two points or of a point and a size, scaled if a size is given, and rounded towards zero."""
    scaled = coordinates if size is None else coordinates * np.tile(size, 2).astype(np.float32)
    return np.nan_to_num(scaled).clip(-(2**30), 2**30).astype(np.int64)


def _yolo_boxes(outputs: Sequence[Array], least: np.float32, size: Array) -> tuple[Array, Array, Array]:
    if any(output.ndim != 2 or output.shape[1] <= 5 or output.shape[1] != outputs[0].shape[1] for output in outputs):
        raise ModelError(f"detect needs rows of boxes with class scores, not {[output.shape for output in outputs]}")
    rows = np.concatenate([output[(output[:, 5:] >= least).any(1)] for output in outputs])
    boxes = _pixels(rows[:, :4], size)
    boxes[:, :2] -= boxes[:, 2:] // 2
    return rows[:, 5:].argmax(1), rows[:, 5:].max(1), boxes


def _ssd_boxes(outputs: Sequence[Array], least: np.float32, size: Array) -> tuple[Array, Array, Array]:
    if any(output.shape[-1:] != (7,) for output in outputs):
        raise ModelError(f"detect needs rows of 7 numbers, not {[output.shape for output in outputs]}")
    rows = np.concatenate([output.reshape(-1, 7) for output in outputs])
    rows = rows[rows[:, 2] >= least]
    corners = _pixels(rows[:, 3:])
    # Faster R-CNN gives pixels and SSD fractions, which OpenCV tells apart by how small the box would be.
    fractions = (corners[:, 2:] - corners[:, :2] < 2).any(1, keepdims=True)
    boxes = np.where(fractions, _pixels(rows[:, 3:], size), corners)
    boxes[:, 2:] -= boxes[:, :2] - 1
    return rows[:, 1], rows[:, 2], boxes
