"""`cv2.FaceDetectorYN` and `cv2.FaceRecognizerSF`."""

from typing import Any, Self

import numpy as np

from weldnn.dnn._arguments import as_array, as_number, as_size
from weldnn.dnn._blobs import as_picture, blobFromImage
from weldnn.dnn._errors import opencv, public
from weldnn.dnn._net import Net, Partial
from weldnn.dnn._nms import NMSBoxes
from weldnn.dnn._readers import readNet
from weldnn.errors import InputError, ModelError
from weldnn.graph.types import Array

_STRIDES = 8, 16, 32
_PARTS = {"cls": 1, "obj": 1, "bbox": 4, "kps": 10}
_ALIGNED_SIZE = 112, 112
_ALIGNED = 38.2946 + 51.6963j, 73.5318 + 51.5014j, 56.0252 + 71.7366j, 41.5493 + 92.3655j, 70.7299 + 92.2041j
"""Where ArcFace's models expect the eyes, the nose and the corners of the mouth."""


class _FaceModel(Partial):
    @classmethod
    @public
    def create(cls, *arguments: Any, **named: Any) -> Self:
        """Starts with `model, config`, or with `framework, bufferModel, bufferConfig`."""
        from_buffers = "bufferModel" in named or any(map(_is_buffer, arguments[1:2]))
        names = ("framework", "bufferModel", "bufferConfig") if from_buffers else ("model", "config")
        files = dict(zip(names, arguments, strict=False)) | {name: named.pop(name) for name in names if name in named}
        return cls(readNet(**files), *arguments[len(names) :], **named)

    def __init__(self, net: Net, backend_id: int = 0, target_id: int | None = None) -> None:
        self._net = net
        net.setPreferableBackend(backend_id)
        if target_id is not None:
            net.setPreferableTarget(target_id)


def _is_buffer(argument: Any) -> bool:
    return isinstance(argument, np.ndarray | bytes | bytearray | memoryview) and len(argument) > 0


class FaceDetectorYN(_FaceModel):
    """YuNet. `create` makes one."""

    def __init__(
        self,
        net: Net,
        input_size: Any,
        score_threshold: float = 0.9,
        nms_threshold: float = 0.3,
        top_k: int = 5000,
        backend_id: int = 0,
        target_id: int | None = None,
    ) -> None:
        super().__init__(net, backend_id, target_id)
        self.setInputSize(input_size)
        self.setScoreThreshold(score_threshold)
        self.setNMSThreshold(nms_threshold)
        self.setTopK(top_k)

    @public
    def setInputSize(self, input_size: Any) -> None:
        self._size = as_size(input_size, "input_size")

    def getInputSize(self) -> tuple[int, int]:
        return self._size

    @public
    def setScoreThreshold(self, score_threshold: float) -> None:
        self._least = np.float32(as_number(score_threshold, "score_threshold"))

    def getScoreThreshold(self) -> float:
        return float(self._least)

    @public
    def setNMSThreshold(self, nms_threshold: float) -> None:
        self._overlap = np.float32(as_number(nms_threshold, "nms_threshold"))

    def getNMSThreshold(self) -> float:
        return float(self._overlap)

    @public
    def setTopK(self, top_k: int) -> None:
        self._most = int(as_number(top_k, "top_k"))

    def getTopK(self) -> int:
        return self._most

    @public
    def detect(self, image: Any, faces: Any = None) -> tuple[int, Array | None]:
        """1, and None or a row for each face: x, y, width, height, five landmarks and the score."""
        if image is None or not as_array(image, "the image").size:
            return 0, None
        picture = as_picture(image)
        if picture.shape[1::-1] != self._size:
            raise InputError(f"the image's size is {picture.shape[1::-1]}, not {self._size}: call setInputSize")
        picture = np.pad(picture, [(0, -n % _STRIDES[-1]) for n in picture.shape[:2]] + [(0, 0)])
        self._net.setInput(blobFromImage(picture))
        names = [f"{part}_{stride}" for stride in _STRIDES for part in _PARTS]
        outputs = dict(zip(names, self._net.forward(names), strict=True))
        found = np.concatenate([self._decoded(outputs, stride, picture.shape) for stride in _STRIDES])
        if len(found) > 1:
            kept = NMSBoxes(
                found[:, :4].astype(int), found[:, -1], float(self._least), float(self._overlap), top_k=self._most
            )
            found = found[list(kept)]
        return 1, found if len(found) else None

    def _decoded(self, outputs: dict[str, Array], stride: int, shape: tuple[int, ...]) -> Array:
        grid, parts = (shape[0] // stride, shape[1] // stride), []
        for part, numbers in _PARTS.items():
            if (output := outputs[name := f"{part}_{stride}"]).size != grid[0] * grid[1] * numbers:
                raise ModelError(f"output {name!r} of shape {output.shape} is not YuNet's for {grid} cells")
            parts.append(output.reshape(*grid, numbers))
        scores = np.sqrt(parts[0].clip(0, 1) * parts[1].clip(0, 1))
        found = np.nonzero(scores[..., 0] >= self._least)
        cells, boxes, points = np.stack(found[::-1], 1).astype(np.float32), parts[2][found], parts[3][found]
        sizes = np.exp(boxes[:, 2:]) * stride
        corners = (cells + boxes[:, :2]) * stride - sizes / 2
        return np.hstack([corners, sizes, (points + np.tile(cells, 5)) * stride, scores[found]])


class FaceRecognizerSF(_FaceModel):
    """SFace. `create` makes one."""

    FR_COSINE, FR_NORM_L2 = 0, 1

    @public
    def alignCrop(self, src_img: Any, face_box: Any, aligned_img: Any = None) -> Array:
        """The face of a row of `FaceDetectorYN`, turned, scaled and moved to bring its landmarks nearest the usual."""
        row = as_array(face_box, "face_box").astype(float).ravel()
        if row.size < 14 or not np.isfinite(points := row[4:14].view(complex)).all() or len(set(points)) == 1:
            raise InputError("face_box must be a row of FaceDetectorYN's: a box, and then five landmarks")
        turn, shift = np.polyfit(points, _ALIGNED, 1)
        matrix = np.array([[turn.real, -turn.imag, shift.real], [turn.imag, turn.real, shift.imag]])
        return opencv("aligning a face").warpAffine(as_picture(src_img), matrix, _ALIGNED_SIZE)

    @public
    def feature(self, aligned_img: Any, face_feature: Any = None) -> Array:
        self._net.setInput(blobFromImage(aligned_img, 1, _ALIGNED_SIZE, swapRB=True))
        return self._net.forward()

    @public
    def match(self, face_feature1: Any, face_feature2: Any, dis_type: int = FR_COSINE) -> float:
        """The cosine between two features, or their distance at length 1."""
        a, b = (as_array(x, "a feature").astype(float).ravel() for x in (face_feature1, face_feature2))
        if a.size != b.size or dis_type not in (self.FR_COSINE, self.FR_NORM_L2):
            raise InputError("match takes two features of one length, and FR_COSINE or FR_NORM_L2")
        a, b = (x / (np.linalg.norm(x) or 1) for x in (a, b))
        return float(a @ b if dis_type == self.FR_COSINE else np.linalg.norm(a - b))
