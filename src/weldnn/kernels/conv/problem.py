"""A convolution as its kernels see it, and the ways to run one."""

from dataclasses import dataclass, field
from typing import NamedTuple

from weldnn.graph.elements import Element
from weldnn.graph.window import Window
from weldnn.kernels.common.access import Epilogue
from weldnn.kernels.common.layout import channels_last
from weldnn.kernels.common.tensor import Tensor


@dataclass(frozen=True)
class Operand:
    """An input with its weights. Both have their channels innermost; the weights are dense."""

    x: Tensor
    w: Tensor
    window: Window
    pixel_pitch: int | None = field(init=False)
    """The stride between pixels, if the input is simply a matrix of them."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "pixel_pitch", self._pixel_pitch())

    @property
    def channels(self) -> int:
        """Of one group, with their padding."""
        return self.w.padded_to or self.w.layout.shape[1]

    @property
    def depth(self) -> int:
        return self.window.taps * self.channels

    @property
    def kilobytes(self) -> int:
        """How much of the weights can be fetched ahead."""
        return self.w.storage.nbytes >> 10 if self.w.storage.kind == "constant" else 0

    def _pixel_pitch(self) -> int | None:
        window, layout = self.window, self.x.layout
        if window.taps > 1 or max(window.strides) > 1 or any(map(any, window.pads)):
            return None
        modes = layout.modes(channels_last(len(layout.axes))[:-1])
        return None if len(modes) > 1 else modes[0].stride if modes else self.channels


@dataclass(frozen=True)
class ConvProblem:
    operands: tuple[Operand, ...]
    """Their products are summed, unless the epilogue takes them apart."""
    out: Epilogue
    groups: int
    element: Element
    flops: int
    before: Epilogue | None = None
    """What makes the one operand's pixels as they are loaded, in place of a launch that would store them."""

    @property
    def apart(self) -> bool:
        return self.out.values > 1

    @property
    def pixels(self) -> int:
        return self.out.frame.height

    @property
    def filters(self) -> int:
        """Of one group."""
        return self.out.frame.width // self.groups

    @property
    def width(self) -> int:
        """The columns of one group: its filters, and the output's padding."""
        return self.out.width // self.groups

    @property
    def stores_along_pixels(self) -> bool:
        rows = [self.out.frame.modes(tensor.layout)[0] for _, tensor in self.out.outputs]
        return any(modes and modes[-1].stride == 1 for modes in rows)


class ConvConfig(NamedTuple):
    rows: int
    columns: int
    depth: int
    warps: int
    stages: int
    split_k: int = 1
    """Programs that share one tile's depth. The last to finish adds up their parts, in a fixed order."""
    early: bool = False
    """Load the epilogue's operands before the main loop, which hides their latency and costs registers."""
    swap_ab: bool = False
    """Multiply filters by pixels. The second operand may be the wider one, so this suits few filters."""
    cached: bool = False
    """Load through the L1 cache, where the taps of neighbouring pixels find each other's data."""
    box: tuple[int, ...] = ()
    """With TMA: a tile's pictures, and its pixels along each axis."""
    persistent: int = 0
    """With TMA: this many programs loop over all the tiles."""


class WgmmaConfig(NamedTuple):
    box: tuple[int, ...]
    """A tile's pictures, and its pixels along each axis."""
    halo: int
    """Along how many axes the taps share a box: none, the last but one, or the last two."""
    columns: int
    depth: int
    blocks: int
    """Of 64 rows, for each warpgroup."""
    groups: int
    """The warpgroups that share a tile."""
    teams: int
    """Of those, which take tiles in turn."""
    stages: int
    filter_stages: int
    resident: bool = False
    """Whether the filters' stages hold them all."""
    split_k: int = 1
    """The programs of a cluster that share one tile's depth."""
    paired: bool = False
    """Whether two programs take neighbouring tiles, and share the loads of their filters."""
    together: int = 1
    """The programs that an SM must have registers for."""
    programs: int = 0
    """If given, so many programs, or pairs, loop over all the tiles."""
    claimed: int = 0
    """Bytes of shared memory that it takes at least, so that no SM gets two programs while another has none."""

    @property
    def rows(self) -> int:
        return 64 * self.blocks * self.groups

    @property
    def may_split(self) -> bool:
        """Only one team of few sums gains by it."""
        return self.teams == self.together == 1 and not self.paired and self.rows * self.columns <= 8192
