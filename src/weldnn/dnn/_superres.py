"""`cv2.dnn_superres`."""

from typing import Any, Self

import numpy as np

from weldnn.dnn._blobs import as_picture, blobFromImage, imagesFromBlob
from weldnn.dnn._errors import opencv, public
from weldnn.dnn._net import Net, Partial
from weldnn.dnn._readers import readNet
from weldnn.errors import InputError
from weldnn.graph.types import Array

_ON_LUMA = "espcn", "fsrcnn", "lapsrn"
_DIV2K_MEAN = 103.1545782, 111.561547, 114.35629928
"""Of blue, green and red in the pictures that EDSR was trained on."""


class DnnSuperResImpl(Partial):
    def __init__(self) -> None:
        self._net, self._algorithm, self._scale = Net(), "", 0

    @classmethod
    def create(cls) -> Self:
        return cls()

    def readModel(self, path: Any) -> None:
        self._net = readNet(path)

    def setModel(self, algo: str, scale: int) -> None:
        self._algorithm, self._scale = algo, scale

    def getAlgorithm(self) -> str:
        return self._algorithm

    def getScale(self) -> int:
        return self._scale

    @public
    def setPreferableBackend(self, backendId: int) -> None:
        self._read().setPreferableBackend(backendId)

    @public
    def setPreferableTarget(self, targetId: int) -> None:
        self._read().setPreferableTarget(targetId)

    @public
    def upsample(self, img: Any, result: Any = None) -> Array:
        """EDSR enlarges blue, green and red. The others enlarge the luma, and the chroma is resized."""
        picture = as_picture(img)
        if self._algorithm == "edsr":
            return _bytes(self._enlarged(blobFromImage(picture, mean=_DIV2K_MEAN)) + _DIV2K_MEAN)
        if self._algorithm not in _ON_LUMA:
            raise InputError(f"call setModel with edsr, {', '.join(_ON_LUMA)}; not {self._algorithm!r}")
        if picture.dtype not in (np.uint8, np.float32) or picture.shape[2] == 4:
            raise InputError(f"the image must be grey or BGR, in uint8 or float32, not {picture.dtype}{picture.shape}")
        step = np.float32(1 / 255)
        if picture.shape[2] == 1:
            return _bytes(self._enlarged(blobFromImage(picture * step)) * 255)
        cv2 = opencv("enlarging a colour picture")
        if picture.dtype == np.uint8:
            planes = cv2.cvtColor(picture, cv2.COLOR_BGR2YCrCb) * step
        else:
            planes = cv2.cvtColor(picture * step, cv2.COLOR_BGR2YCrCb)
        luma = self._enlarged(blobFromImage(planes[..., 0]))
        if luma.shape != tuple(n * self._scale for n in picture.shape[:2]):
            raise InputError(f"setModel's scale is {self._scale}, but the model makes {picture.shape[:2]} {luma.shape}")
        chroma = [cv2.resize(planes[..., channel], luma.shape[::-1]) for channel in (1, 2)]
        return cv2.cvtColor(_bytes(np.dstack([luma, *chroma]) * 255), cv2.COLOR_YCrCb2BGR)

    def _read(self) -> Net:
        if self._net.empty():
            raise InputError("there is no model: call readModel first")
        return self._net

    def _enlarged(self, blob: Array) -> Array:
        self._read().setInput(blob)
        return imagesFromBlob(self._net.forward())[0]


def _bytes(picture: Array) -> Array:
    return np.rint(picture).clip(0, 255).astype(np.uint8)
