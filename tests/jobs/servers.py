"""Real servers of live video on loopback. Each frame shows its number, so a reader can tell how old it is."""

import base64
import contextlib
import io
import json
import socket
import subprocess
import tempfile
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
from PIL import Image

USER, PASSWORD = "admin", "hunter2"
RATE, BITS = 30, 16


def numbered(number):
    """A white stripe for each bit that is set, over a red band."""
    picture = np.full((48, 8 * BITS, 3), (250, 0, 0), np.uint8)
    picture[:8] = np.repeat(255 * (number >> np.arange(BITS) & 1), 8)[:, None]
    return picture


def number_of(picture):
    return int((picture[4, 4::8, 1] > 127) @ (1 << np.arange(BITS)))


class Server:
    """Frame n is due n / RATE seconds after `began`, whether the server is up or not."""

    def __init__(self):
        self.began, self.port = time.time(), 0

    def age(self, picture):
        return time.time() - self.began - number_of(picture) / RATE

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *exception):
        self.stop()

    def _numbers(self, down):
        number = int((time.time() - self.began) * RATE)
        while not down.wait(self.began + (number := number + 1) / RATE - time.time()):
            yield number

    def _encode(self, container, down):
        import av

        with container:
            stream = container.add_stream("h264", RATE, options={"tune": "zerolatency", "g": "10", "threads": "1"})
            stream.codec_context.height, stream.codec_context.width, first = 48, 8 * BITS, None
            for number in self._numbers(down):
                frame, first = av.VideoFrame.from_ndarray(numbered(number), format="rgb24"), first or number
                frame.pts = number - first
                container.mux(stream.encode(frame))


class HttpServer(Server):
    """Motion JPEG at /mjpeg, H.264 in MPEG-TS at /ts, and the working folder's files. It wants the password."""

    def __init__(self, tls=None):
        super().__init__()
        self.tls, self.requests, self.silent, self.damaged = tls, [], False, False

    def url(self, path="mjpeg", password=PASSWORD):
        return f"http{'s' if self.tls else ''}://{USER}:{password}@127.0.0.1:{self.port}/{path}"

    def start(self):
        server, down = self, threading.Event()

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                server.requests.append(self.path)
                with contextlib.suppress(OSError):
                    server._answer(self, down)

            def log_message(self, *_):
                pass

        self._down, self._http = down, ThreadingHTTPServer(("127.0.0.1", self.port), Handler)
        if self.tls:
            self._http.socket = self.tls.wrap_socket(self._http.socket, server_side=True)
        self.port = self._http.server_port
        threading.Thread(target=self._http.serve_forever, args=[0.02], daemon=True).start()

    def stop(self):
        self._http.shutdown()
        self._http.server_close()
        self._down.set()

    def _answer(self, request, down):
        def head(status, **headers):
            request.send_response(status)
            for name, value in headers.items():
                request.send_header(name.replace("_", "-"), value)
            request.end_headers()

        path = request.path[1:].partition("?")[0]
        if request.headers["Authorization"] != f"Basic {base64.b64encode(f'{USER}:{PASSWORD}'.encode()).decode()}":
            head(401, WWW_Authenticate='Basic realm="camera"', Content_Length="0")
        elif path == "mjpeg":
            head(200, Content_Type="multipart/x-mixed-replace; boundary=frame")
            for number in self._numbers(down):
                Image.fromarray(numbered(number)).save(file := io.BytesIO(), "JPEG")
                jpeg = file.getvalue()[: 40 if self.damaged else None]
                part = b"--frame\r\nContent-Type: image/jpeg\r\nContent-Length: %d\r\n\r\n%s\r\n" % (len(jpeg), jpeg)
                request.wfile.write(b"" if self.silent else part)
        elif path == "ts":
            import av

            head(200, Content_Type="video/mp2t")
            with contextlib.suppress(av.FFmpegError):  # The reader has gone.
                self._encode(av.open(request.wfile, "w", "mpegts", options={"flush_packets": "1"}), down)
        elif Path(path).is_file():
            head(200, Content_Length=str(len(content := Path(path).read_bytes())))
            request.wfile.write(content)
        else:
            head(404, Content_Length="0")


class RtspServer(Server):
    """MediaMTX, with a thread that publishes H.264 to it."""

    def url(self, path="camera", password=PASSWORD):
        return f"rtsp://{USER}:{password}@127.0.0.1:{self.port}/{path}"

    def settings(self):
        user = {"user": USER, "pass": PASSWORD, "permissions": [{"action": "publish"}, {"action": "read"}]}
        settings = {"rtspAddress": f"127.0.0.1:{self.port}", "rtspTransports": ["tcp"], "paths": {"camera": {}}}
        return settings | {"authInternalUsers": [user]} | dict.fromkeys(("rtmp", "hls", "webrtc", "srt"), False)

    def start(self):
        import av

        with socket.socket() as free:
            free.bind(("127.0.0.1", 0))
            self.port = self.port or free.getsockname()[1]
        self._folder, self._down = tempfile.TemporaryDirectory(), threading.Event()
        Path(self._folder.name, "mediamtx.yml").write_text(json.dumps(self.settings()))
        self._process = subprocess.Popen(["mediamtx"], cwd=self._folder.name, stdout=subprocess.PIPE, text=True)
        self._await("[RTSP]")
        container = av.open(self.url(), "w", "rtsp", options={"rtsp_transport": "tcp"})
        self._publisher = threading.Thread(target=self._encode, args=[container, self._down], daemon=True)
        self._publisher.start()
        self._await("is publishing")

    def stop(self):
        self._down.set()
        self._publisher.join()
        self._process.kill()
        self._process.communicate()
        self._folder.cleanup()

    def _await(self, words):
        assert any(words in line for line in self._process.stdout), "MediaMTX has ended"
