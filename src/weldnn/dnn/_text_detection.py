"""Finding text with EAST and DB. The geometry of contours and rotated boxes is OpenCV's own."""

from typing import Any, Self

import numpy as np

from weldnn.dnn._arguments import as_number, vector
from weldnn.dnn._blobs import as_picture
from weldnn.dnn._errors import opencv, public
from weldnn.dnn._models import Model
from weldnn.errors import ModelError
from weldnn.graph.types import Array

Rotated = tuple[tuple[float, float], tuple[float, float], float]
"""Centre, size and degrees."""


class TextDetectionModel(Model):
    @public
    def detect(self, frame: Any) -> tuple[tuple[Array, ...], Any]:
        """Each piece of text's corners, from the bottom left one clockwise; and the confidences."""
        corners, scores = self._corners(frame)
        return tuple(np.rint(points).astype(np.int32) for points in corners), vector(scores, np.float32)

    @public
    def detectTextRectangles(self, frame: Any) -> tuple[tuple[Rotated, ...], Any]:
        boxes, scores = self._boxes(frame)
        return tuple(boxes), vector(scores, np.float32)

    def _corners(self, frame: Any) -> tuple[list[Array], list[float]]:
        boxes, scores = self._boxes(frame)
        return list(map(opencv("detecting text").boxPoints, boxes)), scores

    def _boxes(self, frame: Any) -> tuple[list[Rotated], list[float]]:
        raise ModelError("use TextDetectionModel_EAST or TextDetectionModel_DB, whichever the network is")


class TextDetectionModel_EAST(TextDetectionModel):
    _confidence, _overlap = 0.5, 0.0

    @public
    def setConfidenceThreshold(self, confThreshold: float) -> Self:
        self._confidence = as_number(confThreshold, "confThreshold")
        return self

    def getConfidenceThreshold(self) -> float:
        return float(np.float32(self._confidence))

    @public
    def setNMSThreshold(self, nmsThreshold: float) -> Self:
        self._overlap = as_number(nmsThreshold, "nmsThreshold")
        return self

    def getNMSThreshold(self) -> float:
        return float(np.float32(self._overlap))

    def _boxes(self, frame: Any) -> tuple[list[Rotated], list[float]]:
        cv2, outputs = opencv("detecting text"), sorted(self.predict(frame), key=np.size)
        shapes = [output.shape for output in outputs]
        if len(shapes[0]) != 4 or shapes != [(1, channels, *shapes[0][2:]) for channels in (1, 5)]:
            raise ModelError(f"EAST gives one plane of scores and five of geometry, not outputs of shapes {shapes}")
        rows, columns = np.nonzero(outputs[0][0, 0] >= np.float32(self._confidence))
        scores = outputs[0][0, 0, rows, columns].tolist()
        # A cell of 4 pixels gives its distances to the sides of a box, which is turned about it.
        top, right, bottom, left, angle = outputs[1][0][:, rows, columns]
        centres = 4 * (columns + 1j * rows) + np.exp(-1j * angle) * ((right - left) + 1j * (bottom - top)) / 2
        fields = np.stack([centres.real, centres.imag, left + right, top + bottom, -np.degrees(angle)], 1)
        boxes = [((x, y), (w, h), turn) for x, y, w, h, turn in fields.astype(np.float32).tolist()]
        kept = cv2.dnn.NMSBoxesRotated(boxes, scores, self._confidence, self._overlap) if boxes else ()
        scale = np.array(as_picture(frame).shape[1::-1], np.float32) / np.array(self._params.size, np.float32)
        return [_scaled(cv2, boxes[index], scale) for index in kept], [scores[index] for index in kept]


def _scaled(cv2: Any, box: Rotated, scale: Array) -> Rotated:
    """Stretched unevenly, it is the least box round its corners, in the form whose angle is nearest to its own."""
    if abs(scale[0] - scale[1]) <= 0.01:
        centre, size = (tuple((np.array(pair, np.float32) * scale).tolist()) for pair in box[:2])
        return centre, size, box[2]
    centre, size, angle = cv2.minAreaRect(cv2.boxPoints(box) * scale)
    quarters = round((box[2] - angle) / 90)
    return centre, size[::-1] if quarters % 2 else size, angle + 90 * quarters


class TextDetectionModel_DB(TextDetectionModel):
    _binary, _polygon, _unclip, _most = 0.3, 0.5, 2.0, 0

    @public
    def setBinaryThreshold(self, binaryThreshold: float) -> Self:
        self._binary = as_number(binaryThreshold, "binaryThreshold")
        return self

    def getBinaryThreshold(self) -> float:
        return float(np.float32(self._binary))

    @public
    def setPolygonThreshold(self, polygonThreshold: float) -> Self:
        self._polygon = as_number(polygonThreshold, "polygonThreshold")
        return self

    def getPolygonThreshold(self) -> float:
        return float(np.float32(self._polygon))

    @public
    def setUnclipRatio(self, unclipRatio: float) -> Self:
        self._unclip = as_number(unclipRatio, "unclipRatio")
        return self

    def getUnclipRatio(self) -> float:
        return self._unclip

    @public
    def setMaxCandidates(self, maxCandidates: int) -> Self:
        self._most = int(as_number(maxCandidates, "maxCandidates"))
        return self

    def getMaxCandidates(self) -> int:
        return self._most

    def _boxes(self, frame: Any) -> tuple[list[Rotated], list[float]]:
        corners, scores = self._corners(frame)
        return [_lying(opencv("detecting text").minAreaRect(points)) for points in corners], scores

    def _corners(self, frame: Any) -> tuple[list[Array], list[float]]:
        cv2, output = opencv("detecting text"), self._only_output(frame)
        if output.ndim < 2 or output.size != output.shape[-2] * output.shape[-1]:
            raise ModelError(f"DB gives one plane of scores, not an output of shape {output.shape}")
        plane = output.reshape(output.shape[-2:])
        scale = np.array(as_picture(frame).shape[1::-1], np.float32) / np.array(plane.shape[::-1], np.float32)
        text = (plane > np.float32(self._binary)).view(np.uint8)
        contours = cv2.findContours(text, cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE)[0]
        corners, scores = [], []
        for contour in contours[: self._most if self._most > 0 else None]:
            x, y, width, height = cv2.boundingRect(contour)
            inside = cv2.fillPoly(np.zeros((height, width), np.uint8), [contour - (x, y)], 1)
            score = plane[y : y + height, x : x + width][inside > 0].mean(dtype=float)
            box = cv2.minAreaRect((contour.astype(np.float32) * scale).astype(np.int32))
            is_large = min(box[1][1] / scale[0], box[1][0] / scale[1]) >= 3
            if score >= self._polygon and is_large and (grown := self._grown(cv2, _lying(box))) is not None:
                corners.append(grown)
                scores.append(score)
        return corners, scores

    def _grown(self, cv2: Any, box: Rotated) -> Array | None:
        """DB marks text shrunk, so each side moves out by a share of area over perimeter. OpenCV rounds them first."""
        width, height = box[1]
        points = np.rint(cv2.boxPoints(box)).astype(float)
        sides = points - np.roll(points, 1, 0)
        normals = sides[:, ::-1] * (1, -1) / np.linalg.norm(sides, axis=1, keepdims=True).clip(1e-9)
        meeting = np.stack([normals, np.roll(normals, -1, 0)], 1)
        if np.abs(np.linalg.det(meeting)).min() < 1e-6:  # Rounding has left it no area.
            return None
        margin = self._unclip * width * height / (2 * (width + height))
        return (points + np.linalg.solve(meeting, np.full(2, margin))).astype(np.float32)


def _lying(box: Rotated) -> Rotated:
    """The form of a box in which text runs along its width."""
    centre, (width, height), angle = box
    if width >= height and abs(angle) < 60:
        return box
    return centre, (height, width), angle - 90 * float(np.sign(angle))
