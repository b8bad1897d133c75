"""Whatever a caller holds a picture in, to uint8 RGB pixels of shape (height, width, 3)."""

import contextlib
import io
import os
from typing import Any

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from weldnn.errors import InputError
from weldnn.graph.types import Array

Picture = Array | Image.Image | str | os.PathLike[str]


def pixels(picture: Any) -> Array:
    if isinstance(picture, np.ndarray):
        return _of_array(picture)
    if isinstance(picture, Image.Image):
        return _decoded(picture, getattr(picture, "filename", "") or "the picture")
    if isinstance(picture, str | os.PathLike):
        return _decoded(picture, os.fspath(picture))
    raise InputError(f"a picture is a uint8 array, a PIL image or a path, not {type(picture).__name__}")


def _of_array(array: Array) -> Array:
    if array.dtype not in (np.uint8, np.uint16):
        raise InputError(f"a picture's array holds uint8 or uint16 pixels as they are in a file, not {array.dtype}")
    if array.ndim < 2 or array.shape[2:] not in ((), (1,), (3,), (4,)) or not array.size:
        raise InputError(f"a picture's shape is (height, width) or (height, width, 1, 3 or 4), not {array.shape}")
    if array.dtype == np.uint16:
        array = _bytes(array / np.float32(257))
    if array.shape[2:] == (4,):
        return _of_image(Image.fromarray(array))
    return array if array.shape[2:] == (3,) else array.reshape(*array.shape[:2], 1).repeat(3, 2)


def _decoded(source: Any, name: str) -> Array:
    try:
        with contextlib.nullcontext(source) if isinstance(source, Image.Image) else Image.open(source) as image:
            return _of_image(image)
    except UnidentifiedImageError:
        reason = "this is not a picture in a known format" if os.path.getsize(name) else "the file is empty"
    except Exception as error:  # Each of Pillow's decoders has errors of its own.
        reason = getattr(error, "strerror", None) or f"cannot decode the picture: {error}"
    raise InputError(f"{name}: {reason}")


def _of_image(image: Image.Image) -> Array:
    sixteen_bits = image.mode.startswith("I;16") or (image.mode == "I" and image.format in ("PNG", "PPM"))
    image.load()
    if image.getexif():
        image = ImageOps.exif_transpose(image) or image
    if image.mode[0] in "IF":  # Pillow would clip these to 255, and leave a white picture.
        values = np.asarray(image, np.float32)
        if image.mode == "F":
            return _of_array(_bytes(values * 255 if np.nanmax(values) <= 1 else values))
        return _of_array(_bytes(values / 257 if sixteen_bits or values.max() > 255 else values))
    if image.mode == "CMYK" and (profile := image.info.get("icc_profile")):
        from PIL import ImageCms

        with contextlib.suppress(ImageCms.PyCMSError):  # Viewers also ignore a damaged profile.
            srgb = ImageCms.createProfile("sRGB")
            image = ImageCms.profileToProfile(image, io.BytesIO(profile), srgb, outputMode="RGB") or image  # type: ignore[arg-type]
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return _of_array(np.asarray(image if image.mode == "RGB" else image.convert("RGB")))


def _bytes(values: Array) -> Array:
    return np.nan_to_num(values).clip(0, 255).round().astype(np.uint8)
