"""Reading and writing video, with PyAV."""

import contextlib
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np

from weldnn.errors import InputError
from weldnn.graph.types import Array

SUFFIXES = ".3gp .avi .flv .m2ts .m4v .mkv .mov .mp4 .mpeg .mpg .mts .ogv .ts .webm .wmv".split()  # noqa: SIM905
_TICK = Fraction(1, 90_000)

# Colour is described by the numbers of ITU-T H.273.
_BT709, _UNSPECIFIED, _BT601 = 1, 2, 6
_HDR_TRANSFERS = 16, 18
_LIMITED_RANGE, _FULL_RANGE = 1, 2


def _av(path: str | Path) -> Any:
    try:
        import av
    except ImportError:
        raise InputError(f"{path}: video needs PyAV: pip install 'av>=17'") from None
    return av


@dataclass(frozen=True)
class Display:
    """What a stream says about showing its frames: convert the colours, stretch, transpose, then flip."""

    matrix: int
    full_range: bool
    primaries: int
    transfer: int
    aspect: Fraction
    """A stored pixel's width over its height."""
    transpose: bool
    flip_rows: bool
    """Top to bottom."""
    flip_columns: bool

    def stretched(self, height: int, width: int) -> tuple[int, int]:
        """The size with square pixels, before transposing. As in players, the height stays."""
        return height, max(1, round(width * self.aspect))

    def upright(self, pixels: Array) -> Array:
        pixels = pixels.swapaxes(0, 1) if self.transpose else pixels
        return pixels[:: -1 if self.flip_rows else 1, :: -1 if self.flip_columns else 1]


def display_of(stream: Any, frame: Any, name: str | Path) -> Display:
    """From a PyAV stream and its first frame. It reads no pixels."""
    a, b, c, d = 1, 0, 0, 1  # The point (x, y) is shown at (a x + c y, b x + d y).
    if (stated := frame.side_data.get("DISPLAYMATRIX")) is not None:
        a, b, _, c, d = np.frombuffer(stated, np.int32)[:5].tolist()
    transpose = abs(b) > abs(a)
    if min(abs(a), abs(b)) > 0.02 * max(abs(a), abs(b)):
        warnings.warn(f"{name}: its rotation is rounded to a right angle", RuntimeWarning, stacklevel=1)
    if frame.color_trc in _HDR_TRANSFERS:
        warnings.warn(f"{name}: HDR is not tone-mapped, so the model sees paler colours", RuntimeWarning, stacklevel=1)
    usual = _BT709 if frame.width >= 1280 or frame.height > 576 else _BT601  # What players take without a tag.
    jpeg = frame.format.name.startswith("yuvj")
    return Display(
        matrix=frame.colorspace if frame.colorspace != _UNSPECIFIED else _BT601 if jpeg else usual,
        full_range=jpeg or frame.color_range == _FULL_RANGE,
        primaries=frame.color_primaries,
        transfer=frame.color_trc,
        aspect=stream.sample_aspect_ratio or Fraction(1),
        transpose=transpose,
        flip_rows=(b if transpose else d) < 0,
        flip_columns=(c if transpose else a) < 0,
    )


class Reader:
    """A video's frames, each with its time in seconds. A fault is raised after the frames before it."""

    display: Display
    """Known from the first frame on."""

    def __init__(self, path: str | Path) -> None:
        self.path, self.rate = path, Fraction(25)

    def __iter__(self) -> Iterator[tuple[Array, float]]:
        """RGB arrays, as a player shows them."""
        av = _av(self.path)
        converter = av.video.reformatter.VideoReformatter()
        for frame, time in self.frames():
            height, width = self.display.stretched(frame.height, frame.width)
            if frame.colorspace == _UNSPECIFIED:
                frame.colorspace = self.display.matrix
            try:
                rgb = converter.reformat(frame, width, height, "rgb24")
            except av.FFmpegError as error:
                raise InputError(f"{self.path}: cannot convert the video's frames to RGB: {error.strerror}") from None
            yield self.display.upright(rgb.to_ndarray()), time

    def frames(self) -> Iterator[tuple[Any, float]]:
        """PyAV's frames, as they are stored."""
        av, count = _av(self.path), 0
        try:
            # A playlist under a video's name must not reach the network.
            with av.open(
                str(Path(self.path).absolute()), container_options={"protocol_whitelist": "file"}
            ) as container:
                if not container.streams.video:
                    raise InputError(f"{self.path}: the file holds no video")
                stream = container.streams.video[0]
                stream.thread_type = "AUTO"
                self.rate = stream.guessed_rate or self.rate
                damaged, packets, end = False, 0, 0.0
                for packet in container.demux(stream):
                    damaged, packets = damaged or packet.is_corrupt, packets + (packet.size > 0)
                    for frame in packet.decode():
                        time = float(count / self.rate) if frame.time is None else frame.time
                        damaged, end = damaged or frame.is_corrupt, max(end, time + self._lasts(frame))
                        if not count:
                            self.display = display_of(stream, frame, self.path)
                        yield frame, time
                        count += 1
                if damaged or not count or self._ends_early(container, stream, packets, end):
                    raise InputError(f"{self.path}: the video is cut off or damaged; {count} frames were read")
        except (av.FFmpegError, OSError) as error:
            what = f"the video is cut off or damaged; {count} frames were read" if count else "cannot read the video"
            raise InputError(f"{self.path}: {what}: {error.strerror}") from None

    def _lasts(self, frame: Any) -> float:
        return float(frame.duration * frame.time_base if frame.duration and frame.time_base else 1 / self.rate)

    def _ends_early(self, container: Any, stream: Any, packets: int, end: float) -> bool:
        """A file that is cut between two frames decodes without an error, so compare with what its header says."""
        if stream.frames:  # An AVI file also counts the frames that it drops, which shows in the times.
            return packets < stream.frames and round(end * self.rate) < stream.frames
        if stated := stream.metadata.get("DURATION"):
            with contextlib.suppress(ValueError):
                seconds = sum(float(part) * 60**i for i, part in enumerate(reversed(stated.split(":"))))
                return end < seconds - 1.5 / self.rate
        return len(container.streams) == 1 and end < (container.duration or 0) / 1e6 - 1.5 / self.rate


class Writer:
    """H.264 in MP4, with the frames at their own times and tagged colours. The file is made at the first frame."""

    def __init__(self, path: Path, source: Reader) -> None:
        self._path, self._source, self._av = path, source, _av(source.path)
        self._container: Any = None
        self._start, self._last = 0.0, -1
        self._converter = self._av.video.reformatter.VideoReformatter()

    def write(self, pixels: Array, time: float) -> None:
        with self._reporting():
            if self._container is None:
                self._open(pixels.shape[0], pixels.shape[1], time)
            rgb, stream = self._av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels), format="rgb24"), self._stream
            frame = self._converter.reformat(
                rgb, stream.width, stream.height, stream.pix_fmt, dst_colorspace="itu709", dst_color_range="MPEG"
            )
            self._last = max(self._last + 1, round((time - self._start) / _TICK))
            frame.pts, frame.time_base = self._last, _TICK
            self._container.mux(stream.encode(frame))

    def close(self) -> None:
        if self._container is not None:
            with self._reporting(), self._container:
                self._container.mux(self._stream.encode())

    def _open(self, height: int, width: int, time: float) -> None:
        container = self._av.open(str(self._path.absolute()), "w", format="mp4")
        self._stream = stream = container.add_stream("h264", self._source.rate, options={"preset": "veryfast"})
        stream.height, stream.width, stream.codec_context.time_base = height, width, _TICK
        stream.pix_fmt = "yuv444p" if height % 2 or width % 2 else "yuv420p"
        stream.colorspace, stream.color_range, shown = _BT709, _LIMITED_RANGE, self._source.display
        # The pixels keep the source's primaries and transfer.
        stream.color_primaries = _BT709 if shown.primaries == _UNSPECIFIED else shown.primaries
        stream.color_trc = _BT709 if shown.transfer == _UNSPECIFIED else shown.transfer
        self._container, self._start = container, time

    @contextlib.contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            yield
        except self._av.FFmpegError as error:
            raise InputError(f"{self._source.path}: cannot write the annotated video: {error.strerror}") from None
