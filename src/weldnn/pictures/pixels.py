"""Whatever a caller holds a picture in, to uint8 RGB pixels of shape (height, width, 3)."""

import contextlib
import io
import os
import struct
import warnings
from typing import IO, Any

import numpy as np
from PIL import ExifTags, Image, ImageOps

from weldnn.errors import InputError
from weldnn.graph.types import Array
from weldnn.urls import is_url, without_secrets

Encoded = bytes | bytearray | memoryview
Picture = Array | Image.Image | str | os.PathLike[str] | Encoded

MOST_PIXELS = 300_000_000
"""Of a file. A phone's largest photos have 200 million."""

PHOTOS = (
    *(".jpg", ".jpeg", ".png", ".bmp", ".tif", ".tiff", ".webp", ".avif", ".gif", ".heic", ".heif", ".hif", ".jfif"),
    *(".jp2", ".pbm", ".pgm", ".pnm", ".ppm", ".tga"),
)
"""The files that are taken from a folder."""

_HEIF_BRANDS = b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"hevm", b"hevs", b"mif1", b"msf1"


def pixels(picture: Any, name: str | None = None) -> Array:
    """`name` is what errors call an image or a file's bytes."""
    if isinstance(picture, np.ndarray):
        return _of_array(picture)
    if isinstance(picture, Image.Image | Encoded):
        return _decoded(picture, name or getattr(picture, "filename", "") or "the picture")
    if isinstance(picture, str) and is_url(picture):
        raise InputError(f"{without_secrets(picture)} is a URL: weldnn.vision.live gives a stream's frames")
    if isinstance(picture, str | os.PathLike):
        return _decoded(picture, name or os.fspath(picture))
    raise InputError(f"a picture is a uint8 array, a PIL image, a path or a file's bytes, not {type(picture).__name__}")


def _of_array(array: Array) -> Array:
    if array.dtype not in (np.uint8, np.uint16):
        raise InputError(f"a picture's array holds uint8 or uint16 pixels as they are in a file, not {array.dtype}")
    if array.ndim < 2 or array.shape[2:] not in ((), (1,), (3,), (4,)) or not array.size:
        raise InputError(f"a picture's shape is (height, width) or (height, width, 1, 3 or 4), not {array.shape}")
    if array.dtype == np.uint16:
        array = _bytes(array / np.float32(257))
    if array.shape[2:] == (4,):
        return _of_image(Image.fromarray(array), "the picture")
    return array if array.shape[2:] == (3,) else array.reshape(*array.shape[:2], 1).repeat(3, 2)


def _decoded(source: Any, name: str) -> Array:
    try:
        if isinstance(source, Image.Image):
            return _of_image(source, name)
        with io.BytesIO(source) if isinstance(source, Encoded) else open(source, "rb") as file:
            return _of_image(_opened(file if file.seekable() else io.BytesIO(file.read())), name)
    except InputError as error:
        reason = str(error)
    except Exception as error:  # Each of Pillow's decoders has errors of its own.
        reason = getattr(error, "strerror", None) or f"cannot decode the picture: {str(error).strip()}"
    raise InputError(f"{name}: {reason}")


def _opened(file: IO[bytes]) -> Image.Image:
    """`Image.open` with our limit on the size. Pillow's own is lower, and can only be set for the whole process."""
    image = _identified(file)
    if image.width * image.height > MOST_PIXELS:
        raise InputError(f"{image.width} x {image.height} pixels are over the limit of {MOST_PIXELS:,}")
    if image.format == "TIFF":  # Its reader checks Pillow's limit again if it has to allocate.
        tags = image.getexif()
        image.im = Image.new(image.mode, (tags[ExifTags.Base.ImageWidth], tags[ExifTags.Base.ImageLength]), None).im
    return image


def _identified(file: IO[bytes]) -> Image.Image:
    if not (start := file.read(16)):
        raise InputError("the file is empty")
    for register in Image.preinit, Image.init:  # The common formats, then all.
        register()
        for reader, accepts in list(Image.OPEN.values()):
            with contextlib.suppress(SyntaxError, IndexError, TypeError, struct.error):  # It is of another format.
                if accepts is None or ((answer := accepts(start)) and not isinstance(answer, str)):
                    file.seek(0)
                    return reader(file, "")
    if start[4:8] != b"ftyp" or start[8:12] not in _HEIF_BRANDS:
        raise InputError("this is not a picture in a known format")
    try:
        from pillow_heif import HeifImageFile
    except ImportError:
        raise InputError("HEIC needs pillow-heif: pip install 'pillow-heif>=1.1'") from None
    file.seek(0)
    return HeifImageFile(file)


def _of_image(image: Image.Image, name: str) -> Array:
    sixteen_bits = image.mode.startswith("I;16") or (image.mode == "I" and image.format in ("PNG", "PPM"))
    image.load()
    if image.getexif().get(ExifTags.Base.Orientation, 1) != 1:
        image = ImageOps.exif_transpose(image) or image
    if image.mode[0] in "IF":  # Pillow would clip these to 255, and leave a white picture.
        values = np.asarray(image)
        return _of_array(values.astype(np.uint16) if sixteen_bits else _of_numbers(values, name))
    if image.mode == "CMYK" and (profile := image.info.get("icc_profile")):
        from PIL import ImageCms

        with contextlib.suppress(ImageCms.PyCMSError):  # Viewers also ignore a damaged profile.
            srgb = ImageCms.createProfile("sRGB")
            image = ImageCms.profileToProfile(image, io.BytesIO(profile), srgb, outputMode="RGB") or image  # type: ignore[arg-type]
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return _of_array(np.asarray(image if image.mode == "RGB" else image.convert("RGB")))


def _of_numbers(values: Array, name: str) -> Array:
    """Floats and wide integers, of which a file does not say what is black and what is white."""
    low, high = values.min(), values.max()
    if not 0 <= low <= high <= 255:
        held = "NaN" if np.isnan(high) else f"values from {low:g} to {high:g}"
        raise InputError(f"it holds {held}, and does not say what is black and white: scale it to 8 or 16 bits")
    if values.dtype.kind == "f" and high <= 1:
        return _bytes(values * 255)
    if (values % 1).any():
        message = f"{name}: its floats from {low:g} to {high:g} are taken on a scale of 0 to 255"
        warnings.warn(message, RuntimeWarning, stacklevel=1)
    return _bytes(values)


def _bytes(values: Array) -> Array:
    return values.round().astype(np.uint8)
