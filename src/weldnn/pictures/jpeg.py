"""Telling the ordinary JPEG files, which the quick decoders take, from their headers. Pillow takes all others."""

import ctypes
import struct
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from weldnn.graph.types import Array
from weldnn.pictures.pixels import MOST_PIXELS

SUFFIXES = ".jpg", ".jpeg", ".jfif"

_BASELINE, _SCAN, _EXIF, _ADOBE = 0xC0, 0xDA, 0xE1, 0xEE
_PLAIN_SEGMENTS = frozenset({0xC4, 0xDB, 0xDD, 0xFE, *range(0xE0, 0xF0)})
"""Tables, the restart interval, comments and applications' own."""
_SAMPLINGS = {b"\x11", b"\x11\x11\x11", b"\x21\x11\x11", b"\x22\x11\x11"}
"""Grey, 4:4:4, 4:2:2 and 4:2:0."""
_END, _ORIENTATION, _SHORT = b"\xff\xd9", 0x112, 3


class Jpeg(NamedTuple):
    data: bytes
    """It may hold other files too."""
    name: str
    height: int
    width: int
    orientation: int
    """As EXIF numbers it."""
    start: int
    end: int

    @property
    def encoded(self) -> memoryview:
        return memoryview(self.data)[self.start : self.end]

    @property
    def nbytes(self) -> int:
        return self.height * self.width * 3


def places_of(jpegs: Sequence[Jpeg]) -> Array:
    """Each file's address and length."""
    data, *_, starts, ends = zip(*jpegs, strict=True)
    places = np.array([starts, ends], np.uintp)
    places[1] -= places[0]
    places[0] += np.frombuffer(bytes((ctypes.c_char_p * len(data))(*data)), np.uintp)
    return places.T


def ordinary_jpeg(data: bytes, name: str) -> Jpeg | None:
    """The file, if it is whole and baseline, in one scan, and grey or YCbCr."""
    try:
        return _parsed(data, name) if data.startswith(b"\xff\xd8") else None
    except (IndexError, struct.error):
        return None


def _parsed(data: bytes, name: str) -> Jpeg | None:
    at, frame, orientation = 2, 0, 0
    while (marker := data[at + 1]) != _SCAN:
        end = at + 2 + (data[at + 2] << 8 | data[at + 3])
        if data[at] != 0xFF or (marker not in _PLAIN_SEGMENTS and (frame or marker != _BASELINE)):
            return None
        if marker == _BASELINE:
            frame = at
        elif marker == _EXIF and data.startswith(b"Exif\0\0", at + 4):
            orientation = orientation or _orientation(memoryview(data)[at + 10 : end])
        elif (marker == _EXIF and not orientation and data.find(b"tiff:Orientation", at, end) >= 0) or (
            marker == _ADOBE and data.startswith(b"Adobe", at + 4) and data[at + 15] != 1
        ):
            return None
        at = end
    bits, height, width, planes = struct.unpack_from(">BHHB", data, frame + 4)
    described = data[frame + 10 : frame + 10 + 3 * planes]
    if not frame or bits != 8 or data[at + 4] != planes or described[1::3] not in _SAMPLINGS or described[0] > 1:
        return None
    end = len(data) if data.endswith(_END) else data.find(_END, at) + 2  # Phones append a video or a second picture.
    fits = end > at and min(height, width) >= 8 and height * width <= MOST_PIXELS
    return Jpeg(data, name, height, width, orientation if 1 <= orientation <= 8 else 1, 0, end) if fits else None


def _orientation(tiff: memoryview) -> int:
    """Pillow's reader of EXIF takes longer than the GPU takes to decode a photo."""
    order = "<" if tiff[0] == ord("I") else ">"
    (first,) = struct.unpack_from(order + "I", tiff, 4)
    (count,) = struct.unpack_from(order + "H", tiff, first)
    for tag, kind, _, value, _ in struct.iter_unpack(order + "HHIHH", tiff[first + 2 : first + 2 + 12 * count]):
        if tag == _ORIENTATION:
            if kind != _SHORT:
                raise IndexError
            return value
    return 0
