"""What calibration finds. None of it depends on the input's size."""

from dataclasses import dataclass

from weldnn.graph.types import Array


@dataclass(frozen=True, eq=False)
class Grid:
    """How a tensor is stored in 8 bits: as `x * gains / scale + zero`."""

    scale: float
    zero: int = 0
    gains: Array | None = None
    """For each channel, a factor that evens out the channels' ranges. The weights that read them are divided by it."""


@dataclass(frozen=True, eq=False)
class Scales:
    """Tensors and layers go by the keys of `passes/calibrated.py`."""

    tensors: dict[str, Grid]
    layers: dict[str, Array]
    """The 8-bit products, each with what is added to its bias to undo the mean error of its rounded weights."""
    reasons: dict[str, str]
    """Why the other products are not among them."""
