"""Where a network's weights come from. Layers take them in the order of a .weights file."""

import math
import struct
from dataclasses import dataclass

import numpy as np

from weldnn.errors import ModelError
from weldnn.formats.source import Source
from weldnn.graph.core import Value
from weldnn.graph.types import FLOAT32, Array, Shape


@dataclass(frozen=True)
class Request:
    """One array of one layer."""

    layer: str
    """The layer's name and place, for errors."""
    role: str
    """kernel, bias, scale, mean, variance or mix."""
    shape: Shape
    x: Value
    """The layer's input."""
    into_shortcut: bool = False


class Weights:
    """No weights: zeros that take no memory, which are enough to follow the shapes."""

    present = False
    transposed = False
    """Whether dense layers are stored as (inputs, outputs)."""

    def take(self, request: Request) -> Array:
        return np.broadcast_to(FLOAT32.type(0), request.shape)

    def finish(self) -> None:
        """Called after the last layer."""


class WeightsFile(Weights):
    present = True

    def __init__(self, source: Source, definition: str) -> None:
        self._source, self._definition, self._fault = source, definition, ""
        if len(source.data) < 16:
            raise ModelError(f"{source.name}: {len(source.data)} bytes are too few for the header of Darknet weights")
        major, minor, revision = struct.unpack_from("<3i", source.data)
        if not all(0 <= n < 1 << 16 for n in (major, minor, revision)):
            raise ModelError(f"{source.name}: this does not start with the header of Darknet weights")
        self.transposed = major > 1000 or minor > 1000
        self._offset = 20 if major * 10 + minor >= 2 and not self.transposed else 16

    def take(self, request: Request) -> Array:
        data, count = self._source.data, math.prod(request.shape)
        if self._offset + 4 * count > len(data):
            raise ModelError(
                f"{self._source.name}: the file ends after {len(data)} bytes, in the {request.role} of "
                f"{request.layer}; it is cut short, or meant for another cfg"
            )
        array = np.frombuffer(data, "<f4", count, self._offset).reshape(request.shape)
        self._offset += 4 * count
        if not np.isfinite(array).all():
            self._fault = self._fault or f"the {request.role} of {request.layer} holds NaN or infinity"
        elif request.role == "variance" and array.min() < 0:
            self._fault = self._fault or f"the variance of {request.layer} is negative"
        return array

    def finish(self) -> None:
        """Faulty values are reported last, because a wrong length explains them better."""
        if surplus := len(self._source.data) - self._offset:
            raise ModelError(
                f"{self._source.name}: {surplus} bytes are left over after the last layer of {self._definition}; "
                "the file is meant for another cfg"
            )
        if self._fault:
            raise ModelError(f"{self._source.name}: {self._fault}; the file is damaged, or meant for another cfg")
