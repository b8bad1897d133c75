"""Cameras and network streams. A thread decodes each as it comes, and only its newest frame waits to be taken."""

import contextlib
import errno
import functools
import math
import os
import re
import threading
import time
import warnings
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from weldnn.errors import InputError
from weldnn.graph.types import Array
from weldnn.jobs import video
from weldnn.urls import is_url, without_secrets

_SCHEMES = "rtsp", "rtsps", "http", "https"
_WAITS = 0.5, 1, 2, 4, 8, 15
"""The seconds before each try to open a broken stream again."""
_SILENCE, _UNDECODED = 5, 30
"""A stream is broken after so many seconds without a byte, or without a frame. Key frames can be far apart."""
_STALL, _MOST_STALLED = 0.2, 10
_MOST_FOR_ONE_THREAD = 1920 * 1088
"""Pixels. Each further thread of a decoder delays its frames by one."""


@dataclass(frozen=True, eq=False)
class Frame:
    pixels: Array
    """uint8 RGB of shape (height, width, 3)."""
    number: int
    """From 0, counting those that were dropped."""
    time: float
    """When it arrived, as `time.time()` gives it. Of a recording, the seconds into it."""
    dropped: int
    """How many frames so far were replaced by a newer one before they were taken."""


def live(source: int | str | os.PathLike[str]) -> Generator[Frame, None, None]:
    """The newest frame of a camera (0, "/dev/video0") or a stream ("rtsp://...", "http://..."), each time one is asked.

    A broken stream is opened again a few times, each with a warning, and is then an `InputError`.
    """

    def frames(feed: Feed) -> Generator[Frame, None, None]:
        with contextlib.closing(newest([feed], lambda: False)) as turns:
            for ((_, frame),) in turns:
                if isinstance(frame, InputError):
                    raise frame
                yield frame

    return frames(Feed(str(source)))


def is_live(name: str) -> bool:
    """A number is a camera's, unless a file or folder has that name."""
    return is_url(name) or (_is_camera(name) and not (name.isdecimal() and os.path.lexists(name)))


def _is_camera(name: str) -> bool:
    """udev's rules give cameras other names, as links."""
    device = os.path.realpath(name) if name.startswith("/dev/") else name
    return bool(re.fullmatch(r"[0-9]{1,3}|/dev/(video\d+|v4l/.+)", device))


def newest(
    feeds: Sequence["Feed"], stopped: Callable[[], bool]
) -> Generator[list[tuple["Feed", Frame | InputError]], None, None]:
    """At each turn, what the feeds have that is new. A feed's fault is its last."""
    changed, running = threading.Condition(), list(feeds)
    try:
        for feed in feeds:
            feed.start(changed)
        while running and not stopped():
            with changed:
                changed.wait_for(lambda: any(feed.has_news for feed in running), 0.1)
            turn = []
            for feed in [feed for feed in running if feed.has_news]:
                if not isinstance(new := feed.take(), Frame):
                    running.remove(feed)
                if new:
                    turn.append((feed, new))
            if turn:
                yield turn
    finally:
        for feed in feeds:
            feed.stop()
        for feed in feeds:
            feed.join()


class Feed:
    """Only `_address` holds the password, and only FFmpeg sees that. Its errors repeat it, so none is passed on."""

    reader: video.Reader
    """Of the frame that was taken last."""

    def __init__(self, source: str) -> None:
        self._camera = not is_url(source)
        self._address = f"/dev/video{int(source)}" if source.isdecimal() else source
        self.name = without_secrets(self._address)
        scheme, _, rest = source.partition("://")
        if not (_is_camera(source) if self._camera else scheme.lower() in _SCHEMES):
            raise InputError(f"{self.name} is neither a camera nor a stream by {', '.join(_SCHEMES)}")
        if not self._camera:
            self._address = f"{scheme.lower()}://{rest}"
            if re.match(r"[^/?#@\[]*:(?!\d+[/?])[^/?#@]*[/?#].*@", rest):  # Its start would be taken for the host.
                raise InputError(f"{self.name}: in a password, write / as %2F, ? as %3F and # as %23")
        self._av = video.pyav(self.name)
        self._waiting: tuple[video.Reader, Callable[[], Array], int, float] | None = None
        self._count = self._taken = 0
        self._end: list[BaseException | None] = []
        self._stopping, self._thread = threading.Event(), threading.Thread(target=self._work, daemon=True)

    def start(self, changed: threading.Condition) -> None:
        self._changed, self._thread.name = changed, "weldnn-live"
        self._thread.start()

    @property
    def has_news(self) -> bool:
        return bool(self._waiting or self._end)

    def take(self) -> Frame | InputError | None:
        """None is a recording's end."""
        with self._changed:
            waiting, self._waiting = self._waiting, None
            self._changed.notify_all()
        if not waiting:
            if isinstance(end := self._end[0], InputError | None):
                return end
            raise end
        self.reader, pixels, number, moment = waiting
        self._taken += 1
        try:
            return Frame(np.ascontiguousarray(pixels()), number, moment, number + 1 - self._taken)
        except InputError as error:
            self.stop()
            return error

    def stop(self) -> None:
        self._stopping.set()
        if self._thread.is_alive():
            with self._changed:
                self._changed.notify_all()

    def join(self) -> None:
        """Long enough for a camera to be free again. A thread that waits for a silent server ends by itself."""
        if self._thread.is_alive():
            self._thread.join(0.5)

    def _work(self) -> None:
        end = None
        try:
            self._follow()
        except BaseException as error:
            end = error
        with self._changed:
            self._end.append(end)
            self._changed.notify_all()

    def _follow(self) -> None:
        tries = 0
        while True:
            before = self._count
            if not (reason := self._connect(reopened=bool(tries))) or self._stopping.is_set():
                return
            if not self._count:
                raise InputError(f"{self.name}: cannot read the {'camera' if self._camera else 'stream'}: {reason}")
            tries = 1 if self._count > before else tries + 1
            broke = f"{self.name}: broken after frame {self._count - 1}: {reason}"
            if tries > len(_WAITS):
                raise InputError(f"{broke}; gave up after {len(_WAITS)} tries to open it again")
            warnings.warn(f"{broke}; opening it again, try {tries} of {len(_WAITS)}", RuntimeWarning, stacklevel=1)
            if self._stopping.wait(_WAITS[tries - 1]):
                return

    def _connect(self, reopened: bool) -> str:
        """Passes on one connection's frames. Gives why it broke, or nothing if it is not to be opened again."""
        # The options are for all protocols, so each leaves some unused.
        warnings.filterwarnings("ignore", "The demuxer did not use", module=__name__)
        try:
            container = self._av.open(self._address, **self._opening())
        except UnicodeDecodeError:
            return "its metadata is not UTF-8, which this release of PyAV cannot read"
        except (self._av.FFmpegError, OSError) as error:
            if error.errno == errno.EIO and self._address.startswith(("https", "rtsps")):
                return "TLS fails; if the server's certificate is its own, name that file in SSL_CERT_FILE"
            return error.strerror or "it does not open"
        with container:
            if not container.streams.video:
                return "it holds no video"
            reader = video.Reader(self.name)
            is_photo = container.format.name.endswith(("_pipe", "image2")) and container.size > 0
            if self._camera or not (container.duration or is_photo):
                return self._pass_on(container, reader, reopened)
            for frame, moment in reader.frames_of(container):  # A recording can wait, so none of it is dropped.
                self._offer(reader, functools.partial(reader.rgb, frame), moment)
                with self._changed:
                    self._changed.wait_for(lambda: not self._waiting or self._stopping.is_set())
                if self._stopping.is_set():
                    break
        return ""

    def _opening(self) -> dict[str, Any]:
        options = {"analyzeduration": "100000", "fpsprobesize": "0", "fflags": "-genpts"}  # Each would add delay.
        if self._camera:
            return {"format": "v4l2", "container_options": options}
        import ssl

        # PyAV's own timeout takes the interpreter's lock at every read, and so falls behind a busy caller.
        options |= dict.fromkeys(("timeout", "rw_timeout"), str(round(_SILENCE * 1e6)))
        options |= {"protocol_whitelist": "http,https,httpproxy,tcp,tls,rtp,udp,crypto", "rtsp_flags": "prefer_tcp"}
        options |= {"allowed_media_types": "video", "live_start_index": "-1", "tls_verify": "1"}
        if authorities := ssl.get_default_verify_paths().cafile:
            options["ca_file"] = authorities
        return {"container_options": options}

    def _pass_on(self, container: Any, reader: video.Reader, reopened: bool) -> str:
        """A camera's packets lie in its own memory, so none may outlive this call."""
        stream, first, player = container.streams.video[0], self._count, _Player()
        if not (codec := stream.codec_context):
            return "its codec is not known"
        if codec.width * codec.height > _MOST_FOR_ONE_THREAD:
            codec.thread_type, codec.thread_count = "AUTO", 4
        try:
            last = time.monotonic()
            for packet in container.demux(stream):
                frames = []
                with contextlib.suppress(self._av.InvalidDataError):  # The next key frame mends it.
                    frames = packet.decode()
                for frame in frames:
                    if self._count == first:
                        reader.display = video.display_of(stream, frame, self.name)
                        if reopened:
                            warnings.warn(f"{self.name}: open again from frame {first}", RuntimeWarning, stacklevel=1)
                    if container.format.name == "hls" and frame.time is not None:
                        self._stopping.wait(player.until(frame.time))
                    pixels = reader.rgb(frame).copy().view if self._camera else functools.partial(reader.rgb, frame)
                    self._offer(reader, pixels, time.time())
                    last = time.monotonic()
                if self._stopping.is_set():
                    return ""
                if time.monotonic() > last + _UNDECODED:
                    return "its frames cannot be decoded"
        except (self._av.FFmpegError, OSError) as error:
            return error.strerror or "it cannot be read"
        return "it ended" if self._count > first else "it gave no frame"

    def _offer(self, reader: video.Reader, pixels: Callable[[], Array], moment: float) -> None:
        """Only a frame that is taken is converted."""
        with self._changed:
            self._waiting, self._count = (reader, pixels, self._count, moment), self._count + 1
            self._changed.notify_all()


class _Player:
    """HLS gives seconds of video at once. Passed on as they come, most of its frames would be dropped."""

    def __init__(self) -> None:
        self._began, self._stalled = math.inf, 0.0

    def until(self, moment: float) -> float:
        """The seconds until the frame of this time is due. As in a player, a stall puts off the rest, up to a limit."""
        wait = self._began + moment - time.monotonic()
        if abs(wait) > _MOST_STALLED:  # The first frame, or a jump in the times.
            self._began = time.monotonic() - moment
            return 0
        if wait < -_STALL and self._stalled - wait < _MOST_STALLED:
            self._began, self._stalled = self._began - wait, self._stalled - wait
        return wait
