"""Pictures to input blobs, and back."""

from dataclasses import InitVar, dataclass, field
from typing import Any

import numpy as np

from weldnn.dnn._arguments import Size, as_array, as_number, as_scalar, as_size, vector
from weldnn.dnn._constants import (
    DNN_LAYOUT_NCHW,
    DNN_LAYOUT_NHWC,
    DNN_PMODE_CROP_CENTER,
    DNN_PMODE_LETTERBOX,
    DNN_PMODE_NULL,
)
from weldnn.dnn._errors import public
from weldnn.dnn._resize import resize
from weldnn.errors import InputError
from weldnn.graph.types import Array

_CV_8U, _CV_32F = 0, 5
_CONVERSIONS = {"scalefactor": as_scalar, "size": as_size, "mean": as_scalar, "borderValue": as_scalar}


@dataclass(slots=True)
class Image2BlobParams:
    """A blob is (pixel - mean) * scalefactor, with both given for the channels in their order after `swapRB`."""

    scalefactor: Any = (1.0,) * 4
    size: Any = None
    mean: Any = None
    swapRB: bool = False
    ddepth: int = _CV_32F
    datalayout: int = DNN_LAYOUT_NCHW
    mode: InitVar[int] = DNN_PMODE_NULL
    borderValue: Any = None
    paddingmode: int = field(init=False)

    def __post_init__(self, mode: int) -> None:
        self.paddingmode = mode

    @public
    def __setattr__(self, name: str, value: Any) -> None:
        object.__setattr__(self, name, _CONVERSIONS[name](value, name) if name in _CONVERSIONS else value)

    @public
    def blobRectToImageRect(self, rBlob: Any, size: Any) -> tuple[int, ...]:
        return tuple(self.blobRectsToImageRects([rBlob], size)[0].tolist())

    @public
    def blobRectsToImageRects(self, rBlob: Any, size: Any) -> Any:
        """Takes (x, y, width, height) boxes in the blob to a picture of this size."""
        boxes, size = as_array(rBlob, "rBlob").astype(np.float32), as_size(size)
        if (boxes.size and boxes.shape[1:] != (4,)) or size == (0, 0):
            raise InputError("rBlob must hold boxes of 4 numbers, and size must be the picture's")
        boxes, target = boxes.reshape(-1, 4), self.size if any(self.size) else size
        if self.paddingmode == DNN_PMODE_NULL:
            return vector(boxes * np.array(size * 2, np.float32) / np.array(target * 2, np.float32), np.int32)
        factor, inner = _fit(size, target, self.paddingmode)
        if self.paddingmode == DNN_PMODE_CROP_CENTER:
            boxes[:, :2] += (np.array(size, np.float32) * factor - target) / 2
        else:
            boxes[:, :2] -= np.subtract(target, inner) // 2
        return vector(boxes / factor, np.int32)


def _fit(size: Size, target: Size, mode: int) -> tuple[np.float32, Size]:
    """The factor by which a picture covers the target or fits into it, and its size then. Floats are OpenCV's."""
    if mode not in (DNN_PMODE_CROP_CENTER, DNN_PMODE_LETTERBOX):
        raise InputError(f"paddingmode {mode!r} is none of DNN_PMODE_NULL, DNN_PMODE_CROP_CENTER, DNN_PMODE_LETTERBOX")
    factors = np.array(target, np.float32) / np.array(size, np.float32)
    if mode == DNN_PMODE_CROP_CENTER:
        factor = factors.max()
        return factor, (round(size[0] * float(factor)), round(size[1] * float(factor)))
    factor = factors.min()
    return factor, (max(1, int(size[0] * factor)), max(1, int(size[1] * factor)))


def _fitted(picture: Array, target: Size, param: Image2BlobParams) -> Array:
    size = picture.shape[1], picture.shape[0]
    if size == target or param.paddingmode == DNN_PMODE_NULL:
        return resize(picture, target)
    factor, inner = _fit(size, target, param.paddingmode)
    left, top = abs(inner[0] - target[0]) // 2, abs(inner[1] - target[1]) // 2
    if param.paddingmode == DNN_PMODE_CROP_CENTER:
        return resize(picture, inner, float(factor))[top : top + target[1], left : left + target[0]]
    border = np.array(param.borderValue[: picture.shape[2]])
    if picture.dtype.kind in "iu":
        border = np.rint(border).clip(np.iinfo(picture.dtype).min, np.iinfo(picture.dtype).max)
    boxed = np.full((target[1], target[0], picture.shape[2]), border.astype(picture.dtype))
    boxed[top : top + inner[1], left : left + inner[0]] = resize(picture, inner)
    return boxed


def as_picture(image: Any) -> Array:
    """As (height, width, channels)."""
    picture = as_array(image, "the image")
    picture = picture[..., None] if picture.ndim == 2 else picture
    if picture.ndim != 3 or picture.shape[2] not in (1, 3, 4) or not picture.size:
        raise InputError(f"an image is height x width with 1, 3 or 4 channels and not empty, unlike {picture.shape}")
    return picture


@public
def blobFromImagesWithParams(images: Any, param: Any = None, blob: Any = None) -> Array:
    """Always gives a new array. OpenCV's other order of arguments, with `blob` before `param`, works too."""
    param = blob if isinstance(blob, Image2BlobParams) else Image2BlobParams() if param is None else param
    if not isinstance(param, Image2BlobParams):
        raise InputError(f"param must be an Image2BlobParams, not {type(param).__name__}")
    if param.ddepth not in (_CV_8U, _CV_32F):
        raise InputError(f"ddepth must be CV_32F ({_CV_32F}) or CV_8U ({_CV_8U}), not {param.ddepth!r}")
    if param.datalayout not in (DNN_LAYOUT_NCHW, DNN_LAYOUT_NHWC):
        raise InputError(f"datalayout must be DNN_LAYOUT_NCHW or DNN_LAYOUT_NHWC, not {param.datalayout!r}")
    pictures = [as_picture(image) for image in images] if np.iterable(images) else []
    if len({picture.shape[2] for picture in pictures}) != 1:
        raise InputError("images must be one or more pictures with the same number of channels")
    height, width, channels = pictures[0].shape
    width, height = param.size if any(param.size) else (width, height)
    mean, scale = (np.array(term[:channels], np.float32)[:, None, None] for term in (param.mean, param.scalefactor))
    shifts, scales = mean.any(), (scale != 1).any()
    if param.ddepth == _CV_8U and (shifts or scales or any(picture.dtype != np.uint8 for picture in pictures)):
        raise InputError("a CV_8U blob takes uint8 images, and neither a mean nor a scalefactor")

    planar = param.datalayout == DNN_LAYOUT_NCHW
    shape = (channels, height, width) if planar else (height, width, channels)
    result = np.empty((len(pictures), *shape), np.float32 if param.ddepth == _CV_32F else np.uint8)
    order = (2, 1, 0, 3) if param.swapRB and channels > 1 else (0, 1, 2, 3)
    for picture, planes in zip(pictures, result if planar else result.transpose(0, 3, 1, 2), strict=True):
        fitted = _fitted(picture, (width, height), param)
        for plane, channel in zip(planes, order, strict=False):
            plane[...] = fitted[..., channel]
        if shifts:
            planes -= mean
        if scales:
            planes *= scale
    return result


def blobFromImageWithParams(image: Any, param: Any = None, blob: Any = None) -> Array:
    return blobFromImagesWithParams([image], param, blob)


@public
def blobFromImages(
    images: Any,
    scalefactor: float | None = 1.0,
    size: Any = None,
    mean: Any = None,
    swapRB: bool = False,
    crop: bool = False,
    ddepth: int = _CV_32F,
) -> Array:
    """(pixel - mean) * scalefactor as (pictures, channels, height, width). `crop` keeps the aspect ratio."""
    scale = [1.0 if scalefactor is None else as_number(scalefactor, "scalefactor")] * 4
    mode = DNN_PMODE_CROP_CENTER if crop else DNN_PMODE_NULL
    return blobFromImagesWithParams(images, Image2BlobParams(scale, size, mean, swapRB, ddepth, mode=mode))


def blobFromImage(
    image: Any,
    scalefactor: float | None = 1.0,
    size: Any = None,
    mean: Any = None,
    swapRB: bool = False,
    crop: bool = False,
    ddepth: int = _CV_32F,
) -> Array:
    return blobFromImages([image], scalefactor, size, mean, swapRB, crop, ddepth)


@public
def imagesFromBlob(blob_: Any, images_: Any = None) -> tuple[Array, ...]:
    blob = as_array(blob_, "blob_")
    if blob.ndim != 4:
        raise InputError(f"blob_ must be (pictures, channels, height, width), not {blob.shape}")
    return tuple((planes[0] if len(planes) == 1 else planes.transpose(1, 2, 0)).copy() for planes in blob)
