"""Reading and writing video, with PyAV."""

import contextlib
from collections.abc import Iterator
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np

from weldnn.errors import InputError
from weldnn.graph.types import Array

SUFFIXES = ".3gp .avi .flv .m2ts .m4v .mkv .mov .mp4 .mpeg .mpg .mts .ogv .ts .webm .wmv".split()  # noqa: SIM905
_TICK = Fraction(1, 90_000)


def _av(path: Path) -> Any:
    try:
        import av
    except ImportError:
        raise InputError(f"{path}: video needs PyAV: pip install 'av>=15'") from None
    return av


class Reader:
    """A video's frames, upright, each with its time in seconds. A fault is raised after the frames before it."""

    def __init__(self, path: Path) -> None:
        self.path, self.rate = path, Fraction(25)

    def __iter__(self) -> Iterator[tuple[Array, float]]:
        av, count = _av(self.path), 0
        try:
            # A playlist under a video's name must not reach the network.
            with av.open(str(self.path.absolute()), container_options={"protocol_whitelist": "file"}) as container:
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
                        yield np.rot90(frame.to_ndarray(format="rgb24"), round(frame.rotation / 90)), time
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
    """H.264 in MP4, with the frames at their own times. The file is made at the first frame."""

    def __init__(self, path: Path, source: Reader) -> None:
        self._path, self._source, self._av = path, source, _av(source.path)
        self._container: Any = None
        self._start, self._last = 0.0, -1

    def write(self, pixels: Array, time: float) -> None:
        with self._reporting():
            if self._container is None:
                self._open(pixels.shape[0], pixels.shape[1], time)
            frame = self._av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels), format="rgb24")
            self._last = max(self._last + 1, round((time - self._start) / _TICK))
            frame.pts, frame.time_base = self._last, _TICK
            self._container.mux(self._stream.encode(frame))

    def close(self) -> None:
        if self._container is not None:
            with self._reporting(), self._container:
                self._container.mux(self._stream.encode())

    def _open(self, height: int, width: int, time: float) -> None:
        container = self._av.open(str(self._path.absolute()), "w", format="mp4")
        self._stream = stream = container.add_stream("h264", self._source.rate, options={"preset": "veryfast"})
        stream.height, stream.width, stream.codec_context.time_base = height, width, _TICK
        stream.pix_fmt = "yuv444p" if height % 2 or width % 2 else "yuv420p"
        self._container, self._start = container, time

    @contextlib.contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            yield
        except self._av.FFmpegError as error:
            raise InputError(f"{self._source.path}: cannot write the annotated video: {error.strerror}") from None
