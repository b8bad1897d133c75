"""Reading and writing video, with PyAV."""

import contextlib
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from fractions import Fraction
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from weldnn.errors import InputError
from weldnn.graph.types import Array
from weldnn.pictures.sources import GpuFrame
from weldnn.pictures.views import View, from_luma_and_chroma

SUFFIXES = ".3gp .avi .flv .m2ts .m4v .mkv .mov .mp4 .mpeg .mpg .mts .ogv .ts .webm .wmv".split()  # noqa: SIM905
_TICK = Fraction(1, 90_000)
_GPU_THREADS = 1

# Colour is described by the numbers of ITU-T H.273.
_BT709, _UNSPECIFIED, _BT601 = 1, 2, 6
_LUMA_SHARES = {_BT709: (0.2126, 0.0722), 5: (0.299, 0.114), _BT601: (0.299, 0.114), 9: (0.2627, 0.0593)}
"""Of red and blue, for each matrix that the GPU converts."""
_HDR_TRANSFERS = 16, 18
_LIMITED_RANGE, _FULL_RANGE = 1, 2


def pyav(path: str | Path) -> Any:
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


def _suits_gpu(codec: Any) -> bool:
    plain = codec and codec.pix_fmt in ("yuv420p", "yuvj420p") and not codec.width % 2 and not codec.height % 2
    return bool(plain) and codec.colorspace in (_UNSPECIFIED, *_LUMA_SHARES) and bool(codec.codec.hardware_configs)


@cache
def _colours(matrix: int, full_range: bool) -> tuple[int, ...]:
    return from_luma_and_chroma(*_LUMA_SHARES[matrix], full_range)


class Reader:
    """A video's frames, each with its time in seconds. A fault is raised after the frames before it."""

    display: Display
    """Known from the first frame on."""

    def __init__(self, path: str | Path, gpu: Any = None) -> None:
        """A GPU decodes the video if it can, and its frames then stay there."""
        self.path, self.rate, self._gpu = path, Fraction(25), gpu
        self._converter: Any = None

    def __iter__(self) -> Iterator[tuple[Array | GpuFrame, float]]:
        """RGB arrays or frames on the GPU, as a player shows them."""
        for frame, time in self.frames():
            yield GpuFrame(self._view(frame), frame) if frame.format.name == "cuda" else self.rgb(frame), time

    def rgb(self, frame: Any) -> Array:
        av = pyav(self.path)
        self._converter = self._converter or av.video.reformatter.VideoReformatter()
        height, width = self.display.stretched(frame.height, frame.width)
        if frame.colorspace == _UNSPECIFIED:
            frame.colorspace = self.display.matrix
        try:
            rgb = self._converter.reformat(frame, width, height, "rgb24")
        except av.FFmpegError as error:
            raise InputError(f"{self.path}: cannot convert the video's frames to RGB: {error.strerror}") from None
        return self.display.upright(rgb.to_ndarray())

    def frames(self) -> Iterator[tuple[Any, float]]:
        """PyAV's frames, as they are stored."""
        av = pyav(self.path)
        try:
            container = self._open(av)
        except (av.FFmpegError, OSError) as error:
            raise InputError(f"{self.path}: cannot read the video: {error.strerror}") from None
        with container:
            if not container.streams.video:
                raise InputError(f"{self.path}: the file holds no video")
            yield from self.frames_of(container)

    def frames_of(self, container: Any) -> Iterator[tuple[Any, float]]:
        av, count = pyav(self.path), 0
        try:
            stream = container.streams.video[0]
            if not (codec := stream.codec_context):
                raise InputError(f"{self.path}: cannot read the video: its codec is not known")
            codec.thread_type = "AUTO"
            if self._gpu:  # Each thread takes one of the decoder's few surfaces.
                codec.thread_count = _GPU_THREADS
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

    def _open(self, av: Any) -> Any:
        # A playlist under a video's name must not reach the network.
        opened = partial(av.open, str(Path(self.path).absolute()), container_options={"protocol_whitelist": "file"})
        container, gpu, self._gpu = opened(), self._gpu, None
        if not gpu or not container.streams.video or not _suits_gpu(container.streams.video[0].codec_context):
            return container
        options = {
            "primary_ctx": "0",
            "current_ctx": "1",
        }  # FFmpeg refuses a primary context in use.
        try:
            with gpu:
                on_gpu = opened(hwaccel=av.codec.hwaccel.HWAccel("cuda", options=options, is_hw_owned=True))
        except av.FFmpegError as error:
            warnings.warn(f"videos are decoded on the CPU: {error.strerror}", RuntimeWarning, stacklevel=1)
            return container
        container.close()
        self._gpu = gpu
        return on_gpu

    def _view(self, frame: Any) -> View:
        """Of NV12: a plane of luma, and one of both chromas at half the size."""
        shown, size = self.display, (frame.height, frame.width)
        if frame.sw_format.name != "nv12" or frame.height % 2 or frame.width % 2 or shown.matrix not in _LUMA_SHARES:
            raise InputError(f"{self.path}: the video changes its format; --decoder cpu reads it")
        (luma, down), (chroma, chroma_down) = ((plane.buffer_ptr, plane.line_size) for plane in frame.planes)
        planes = luma, down, 1, chroma, chroma_down, 2, chroma + 1, chroma_down, 2
        view = View(planes, 1, size, _colours(shown.matrix, shown.full_range), shown.stretched(*size))
        return view.turned(shown.transpose, shown.flip_rows, shown.flip_columns)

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

    def __init__(self, path: Path, source: Reader, endless: bool = False) -> None:
        """An endless video is written in fragments, since the index of a whole one grows in memory."""
        self._path, self._source, self._av = path, source, pyav(source.path)
        self._options = {"movflags": "frag_keyframe+delay_moov"} if endless else {}
        self._container: Any = None
        self._start, self._last = 0.0, -1
        self._converter = self._av.video.reformatter.VideoReformatter()

    def write(self, pixels: Array, time: float) -> None:
        with self._reporting():
            if self._container is None:
                self._open(pixels.shape[0], pixels.shape[1], time)
            rgb, stream = self._av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels), format="rgb24"), self._stream
            codec = stream.codec_context
            frame = self._converter.reformat(
                rgb, codec.width, codec.height, codec.pix_fmt, dst_colorspace="itu709", dst_color_range="MPEG"
            )
            self._last = max(self._last + 1, round((time - self._start) / _TICK))
            frame.pts, frame.time_base = self._last, _TICK
            self._container.mux(stream.encode(frame))

    def close(self) -> None:
        if self._container is not None:
            with self._reporting(), self._container:
                self._container.mux(self._stream.encode())

    def _open(self, height: int, width: int, time: float) -> None:
        container = self._av.open(str(self._path.absolute()), "w", format="mp4", container_options=self._options)
        self._stream = container.add_stream("h264", self._source.rate, options={"preset": "veryfast"})
        codec = self._stream.codec_context
        codec.height, codec.width, codec.time_base = height, width, _TICK
        codec.pix_fmt = "yuv444p" if height % 2 or width % 2 else "yuv420p"
        codec.colorspace, codec.color_range, shown = _BT709, _LIMITED_RANGE, self._source.display
        # The pixels keep the source's primaries and transfer.
        codec.color_primaries = _BT709 if shown.primaries == _UNSPECIFIED else shown.primaries
        codec.color_trc = _BT709 if shown.transfer == _UNSPECIFIED else shown.transfer
        self._container, self._start = container, time

    @contextlib.contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            yield
        except self._av.FFmpegError as error:
            raise InputError(f"{self._source.path}: cannot write the annotated video: {error.strerror}") from None
