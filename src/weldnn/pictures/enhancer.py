"""`Enhancer`: networks from picture to picture, run in overlapping tiles."""

import itertools
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from weldnn.errors import InputError, ModelError
from weldnn.graph.core import Value
from weldnn.graph.ops.pointwise import Map
from weldnn.graph.ops.preprocessing import COLUMNS, SHOWN, SPANS, Preprocessing, ReadPictures, completed, luma
from weldnn.graph.trace import Tracer
from weldnn.graph.types import FLOAT32, INT64, Array, Shape
from weldnn.net.network import overlapped
from weldnn.pictures.evidence import Evidence, adds_input, gives_probabilities, last_steps
from weldnn.pictures.labelling import map_shape
from weldnn.pictures.model import Model
from weldnn.pictures.pipeline import Ending, Pipeline, opened
from weldnn.pictures.runner import Runner
from weldnn.pictures.views import Placed

_MARGIN = 32
_MULTIPLES = 1, 2, 4, 8, 16, 32, 64


class _Axis(NamedTuple):
    """A tile of n pixels gives `n * scale + excess`."""

    tile: int
    scale: int
    excess: int
    margin: int
    multiple: int
    """A smaller picture gets a smaller tile, whose size is a multiple of this."""

    def cuts(self, length: int) -> list[tuple[int, slice, slice]]:
        """Each tile's start, the part of its result that is used, and where that goes. No tile overhangs an edge
        needlessly, so the model pads there as it would for the whole picture."""
        starts = [*range(0, length - self.tile, self.tile - 2 * self.margin), max(length - self.tile, 0)]
        middles = [
            (first + self.tile + second) // 2 * self.scale + self.excess // 2
            for first, second in itertools.pairwise(starts)
        ]
        ends = itertools.pairwise([0, *middles, length * self.scale + self.excess])
        return [
            (at, slice(a - at * self.scale, z - at * self.scale), slice(a, z))
            for at, (a, z) in zip(starts, ends, strict=True)
        ]


class Enhancer(Pipeline[Array]):
    """Gives the picture that a network makes of a picture, as by upscaling or denoising: uint8 (height, width, 3).

    A picture is not resized. One that is larger than the model's input runs in tiles, of which `margin` pixels on each
    side are thrown away. The other arguments are as for `Detector`.
    """

    _fields, _most_batch, _tiles = ("picture",), 4, True

    def __init__(
        self,
        model: Any,
        weights: Any = None,
        *,
        preprocessing: Preprocessing | None = None,
        margin: int | None = None,
        batch: int | None = 1,
        **options: Any,
    ) -> None:
        source = opened(model, weights, preprocessing, options, tiles=True)
        shape = map_shape(source, source.only_output("a picture"))
        if not shape or shape.channels not in (1, 3) or min(np.divide(shape.size, source.size)) <= 0.5:
            raise ModelError(f"the output {source.describe_outputs()} is not a picture as large as the input")
        given = preprocessing or Preprocessing()
        if given.fit or given.crop:
            raise InputError("the picture is not resized, so fit and crop must be left out")
        most = (min(source.size) - 1) // 2
        margin = min(_MARGIN, min(source.size) // 4) if margin is None else margin
        if not isinstance(margin, int | np.integer) or not 0 <= margin <= most:
            raise InputError(
                f"margin must be a whole number from 0 to {most}, for tiles of {source.size}, not {margin!r}"
            )
        scales, axes = _scales(source, np.array(shape.size), shape.channels_last), []
        multiple = _multiple(source, np.array(shape.size), shape.channels_last, scales)
        for tile, scale, length in zip(source.size, scales, shape.size, strict=True):
            axes.append(axis := _Axis(tile, scale, length - tile * scale, int(margin), multiple or tile))
            if -axis.excess > 2 * margin * scale:
                raise InputError(f"the model cuts {-axis.excess} pixels off a tile, so margin must be larger")
        implied = source.implied("stretch")
        whole: Any = completed(given, source.stated.preprocessing, implied)
        fill = int(np.mean(whole.mean).round().clip(0, 255)) if given.fill is None else given.fill  # The model sees 0.
        ending, lumas = Ending(source.graph), axes if source.channels == shape.channels == 1 else None
        ending.add(partial(_picture, whole, shape.channels_last, lumas), ending.outputs.values(), "picture", "outside")
        self._sizing = partial(_tile_for, axes) if multiple else None
        given = replace(given, fit="stretch", crop=1, antialias=False, cubic=False, fill=fill)
        super().__init__(source, ending, given, implied, batch, **options)
        self._runner.tiled = partial(_start, axes)

    @staticmethod
    def _evidence(model: Model) -> Evidence:
        output, *others = model.outputs.values()
        shape = None if others or output.dtype.kind != "f" else map_shape(model, output)
        if not shape or shape.channels not in (1, 3) or (scale := min(np.divide(shape.size, model.size))) <= 0.5:
            return Evidence.UNFIT
        if model.stated.task == "enhance":
            return Evidence.METADATA
        if shape.channels < model.channels:
            return Evidence.POSSIBLE
        steps = last_steps(output)
        if scale > 1.5 or model.named("reconstruction|restored|denoised") or Map("tanh") in steps or adds_input(output):
            return Evidence.STEPS
        if gives_probabilities(output):  # A sigmoid ends masks and pictures alike.
            return Evidence.STEPS if Map("sigmoid") in steps else Evidence.POSSIBLE
        return Evidence.SHAPES

    def _results(self, outputs: dict[str, Array], table: Array) -> list[Array]:
        """Tiles."""
        if outputs["outside"].max() > 0.5:
            raise ModelError(
                "the model's picture is far outside the range of its input; if it takes and gives pixels from 0 to "
                "255, give --std 1"
            )
        return list(outputs["picture"])


def _tile_for(axes: list[_Axis], picture: Shape) -> Any:
    return tuple(min(axis.tile, -(-n // axis.multiple) * axis.multiple) for axis, n in zip(axes, picture, strict=True))


def _growth(model: Model, given: Array, channels_last: bool, step: int) -> Array | None:
    """How much larger the output is for an input that is so much larger, if the model takes that."""
    shapes = model.shapes_at(1, tuple(n + step for n in model.size))
    return (shapes[0][1:3] if channels_last else shapes[0][-2:]) - given if shapes else None


def _scales(model: Model, given: Array, channels_last: bool) -> list[int]:
    """A model may cut off a border, so two sizes show more than one."""
    growth = _growth(model, given, channels_last, _MULTIPLES[-1])
    scales = given / model.size if growth is None or not growth.all() else growth / _MULTIPLES[-1]
    if (np.abs(scales - np.rint(scales)) > 0.1).any():
        raise ModelError(f"the model enlarges by {scales[0]:.3g}, and tiles need a whole factor; give --task raw")
    return np.rint(scales).astype(int).tolist()  # type: ignore[no-any-return]


def _multiple(model: Model, given: Array, channels_last: bool, scales: list[int]) -> int:
    """The least step in which the model's size can change, or 0 if it is fixed."""
    for step in _MULTIPLES * model.free:
        if np.array_equal(_growth(model, given, channels_last, step), np.multiply(scales, step)):  # type: ignore[arg-type]
            return step
    return 0


def _picture(
    settings: Any, channels_last: bool, axes: list[_Axis] | None, b: Tracer, table: Value, size: Shape, x: Value
) -> tuple[Value, Value]:
    """The output is taken to be normalised as the input is. With `axes` it is the luma, and takes the input's colours.

    It also gives the share of each tile that is far outside the range of pixels.
    """
    x = b.cast(
        b.transpose(x, (0, 3, 1, 2)) if channels_last else b.reshape(x, (x.shape[0], -1, *x.shape[-2:])), FLOAT32
    )
    x = x * np.reshape(settings.std, (-1, 1, 1)).astype(FLOAT32) + np.reshape(settings.mean, (-1, 1, 1)).astype(FLOAT32)
    outside = b.reduce(b.cast(b.map("abs", x - 127.5) > 1000, FLOAT32), "mean", [1, 2, 3], keepdims=False)
    if axes:
        factors, shifts = np.ones(COLUMNS, INT64), np.zeros(COLUMNS, INT64)
        factors[SPANS:] = np.repeat([axis.scale for axis in axes], 2)
        shifts[SPANS::2] = [-(-axis.excess // 2) for axis in axes]
        colours = b.apply(ReadPictures((x.shape[2], x.shape[3]), False, 0, False, True), table * factors + shifts)
        x = colours + (x - luma(b, colours))
    elif x.shape[1] == 1:
        x = x * np.ones((3, 1, 1))
    elif settings.bgr:
        x = b.slice(x, 1, None, None, -1)
    x = b.map("round", b.activation(b.map("where", b.map("equal", x, x), x, 0), "clip", floor=0.0, ceiling=255.0))
    return b.transpose(b.cast(x, np.uint8), (0, 2, 3, 1)), outside


def _start(axes: list[_Axis], runner: Runner, placed: Placed) -> Callable[[], list[Any]]:
    """A tile is its picture's row of the table, moved. So a picture goes up once."""

    def finish() -> list[Any]:
        placed.wait()
        return [placed.faults.get(at) or _stitched(axes, runner, placed.table[at]) for at in range(placed.pictures)]

    return finish


def _stitched(axes: list[_Axis], runner: Runner, row: Array) -> Array:
    height, width = size = tuple(row[SHOWN:SPANS].tolist())
    sides = [n * axis.scale + axis.excess for n, axis in zip(size, axes, strict=True)]
    if min(sides) < 1:
        raise InputError(f"a picture of {width} by {height} pixels is too small for the model")
    tiles, picture = list(itertools.product(*map(_Axis.cuts, axes, size))), np.empty((*sides, 3), np.uint8)
    batch = runner.batch if len(tiles) > 1 else 1
    table = np.tile(row, (-(-len(tiles) // batch) * batch, 1))
    table[: len(tiles), SPANS:] = [(-down[0], height, -across[0], width) for down, across in tiles]
    runs = overlapped(runner.begin(rows, rows) for rows in np.split(table, len(table) // batch))
    for (down, across), tile in zip(tiles, itertools.chain.from_iterable(runs), strict=False):
        picture[down[2], across[2]] = tile[down[1], across[1]]
    return picture
