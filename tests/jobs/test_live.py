"""Cameras and streams, in Python and in the command."""

import itertools
import json
import os
import shutil
import signal
import ssl
import subprocess
import sys
import threading
import time
import traceback
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from tests.conftest import ROOT
from tests.jobs.servers import PASSWORD, HttpServer, RtspServer, number_of
from tests.pictures.models import colour_classifier, write_video
from weldnn import InputError
from weldnn.jobs import live as feeds
from weldnn.urls import without_secrets
from weldnn.vision import Classifier, live, on_ray

av = pytest.importorskip("av")


@pytest.fixture(autouse=True)
def short_waits(monkeypatch):
    monkeypatch.setattr(feeds, "_WAITS", (0.01, 0.01))
    monkeypatch.setenv("no_proxy", "127.0.0.1")


@pytest.fixture
def http():
    with HttpServer() as server:
        yield server


@pytest.fixture(params=["mjpeg", "ts", "camera"])
def stream(request):
    """A server, and the address of its stream."""
    if request.param == "camera" and not shutil.which("mediamtx"):
        pytest.skip("no RTSP server: put mediamtx on the PATH")
    with (RtspServer if request.param == "camera" else HttpServer)() as server:
        yield server, server.url(request.param)


def take(frames, count):
    return list(itertools.islice(frames, count))


def test_a_slow_reader_gets_the_newest_frame_and_the_rest_are_counted(stream):
    frames = live(stream[1])
    first = next(frames)
    time.sleep(0.5)
    while (last := next(frames)).number < 10:
        time.sleep(0.2)
        first = last
    assert last.number - first.number > 1 and last.dropped - first.dropped == last.number - first.number - 1
    assert number_of(last.pixels) - number_of(first.pixels) == last.number - first.number
    assert first.time < last.time <= time.time() and np.abs(last.pixels[24:] - np.array([250, 0, 0])).max() < 8
    frames.close()
    for thread in threading.enumerate():
        if thread.name == "weldnn-live":
            thread.join(10)
            assert not thread.is_alive()


def test_a_stream_goes_on_after_its_servers_restart(stream, monkeypatch):
    monkeypatch.setattr(feeds, "_WAITS", [0.1] * 200)
    server, url = stream
    before = next(frames := live(url))
    with pytest.warns(RuntimeWarning) as caught:
        server.stop()
        while not caught:
            time.sleep(0.01)
        server.start()
        after = take(frames, 3)[-1]
    assert "opening it again, try 1 of 200" in str(caught[0].message) and "open again" in str(caught[-1].message)
    assert after.number > before.number and not any(PASSWORD in str(one.message) for one in caught)


@pytest.mark.parametrize(("fault", "limit"), [("silent", "_SILENCE"), ("damaged", "_UNDECODED")])
def test_a_stream_that_stays_broken_is_given_up(http, monkeypatch, fault, limit):
    monkeypatch.setattr(feeds, limit, 0.5)
    monkeypatch.setattr(feeds, "_WAITS", [0.01])
    next(frames := live(http.url()))
    setattr(http, fault, True)
    with pytest.warns(RuntimeWarning, match="try 1 of 1"), pytest.raises(InputError, match="gave up after 1 tries"):
        list(frames)


@pytest.mark.filterwarnings("error")
def test_damaged_frames_are_passed_over(http):
    next(frames := live(http.url()))
    http.damaged = True
    time.sleep(0.2)
    http.damaged = False
    assert len(take(frames, 3)) == 3


def test_frames_that_come_in_segments_are_spread_out_with_a_bounded_delay(monkeypatch):
    now, player, waits = 100.0, feeds._Player(), []
    monkeypatch.setattr(feeds, "time", SimpleNamespace(monotonic=lambda: now))
    for moment, stall in (7, 0), (8, 0), (9, 7), (10, 0), (11, 7), (12, 0), (500, 0), (501, 0):
        now += stall
        waits.append(player.until(moment))
        now += max(0, waits[-1])
    assert waits == [0, 1, -6, 1, -6, -5, 0, 1]


def test_a_wrong_password_fails_at_once_and_is_not_repeated(stream):
    server, url = stream
    wrong = url.replace(PASSWORD, "mistaken")
    with pytest.raises(InputError, match=f"127.0.0.1:{server.port}/.*cannot read the stream: .*401") as caught:
        next(live(wrong))
    assert "mistaken" not in "".join(traceback.format_exception(caught.value)) and not caught.value.__context__


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("rtsp://admin:p@ss:w d@camera:554/main", "rtsp://camera:554/main"),
        ("rtsp://admin:a/b?c#d@camera/main", "rtsp://camera/main"),
        ("HTTP://token@camera", "HTTP://camera"),
        ("http://camera:80/cgi?user=a&pwd=p@ss&channel=1", "http://camera:80/cgi?user=a&pwd=***&channel=1"),
        ("http://camera?Password=x", "http://camera?Password=***"),
        ("rtsp://camera/user=a_password=x_channel=1.sdp", "rtsp://camera/user=a_password=***"),
        ("error: rtsp:/admin:x@camera/a: No such file", "error: rtsp:/camera/a: No such file"),
        ("http://camera/@garden/a@2x.jpg", "http://camera/@garden/a@2x.jpg"),
        ("photos/me:1@home.jpg", "photos/me:1@home.jpg"),
    ],
)
def test_secrets_are_left_out(url, shown):
    assert without_secrets(url) == shown


def test_a_url_where_none_belongs_is_refused_without_its_password(run, command, http):
    url = http.url()
    for done in (
        run("colours.onnx photos", url),
        run("colours.onnx x.npy", url),
        run("colours.onnx --ray", url),
        run("colours.onnx", url, http.url(password="hunter22")),
        run("colours.onnx", url.replace("http", "ftp")),
        run("colours.onnx", http.url(password="hunter2/x")),
        run(f"{url} photos"),
        command("eval colours.onnx", url),
    ):
        assert done.refused("127.0.0.1") and PASSWORD not in done.err
    with Classifier(colour_classifier(), device="cpu") as classifier:
        for call in classifier, lambda url: on_ray(lambda: classifier, [url]):
            with pytest.raises(InputError, match=r"^http://127.0.0.1:\d+/mjpeg is a URL"):
                call(url)
    assert not http.requests


def test_a_recording_loses_no_frame_and_ends(run, http, cpu_or_gpu):
    write_video("clip.mp4", np.eye(3)[[0, 1, 2, 1]] * 200, movflags="faststart")
    done = run("colours.onnx --json", http.url("clip.mp4"), http.url("photos/red.png"), device=cpu_or_gpu)
    assert done.status == 0 and "5 pictures, 0 dropped, 0 faults" in done.err
    clip = [(r["frame"], r["time"], r["classes"][0]["class"]) for r in done.records if r["input"].endswith(".mp4")]
    assert clip == [(0, 0, 0), (1, 0.1, 1), (2, 0.2, 2), (3, 0.3, 1)]


def test_one_streams_fault_leaves_the_others_and_the_results_whole(run, http):
    parquet = pytest.importorskip("pyarrow.parquet")
    done = run("colours.onnx --results found.parquet", http.url("gone"), http.url("photos/red.png"))
    rows = {row["input"].rpartition("/")[2]: row for row in parquet.read_table("found.parquet").to_pylist()}
    assert done.status == 1 and "404" in rows["gone"]["error"] and rows["red.png"]["dropped"] == 0


def test_a_local_playlist_does_not_reach_the_network(run, http):
    for name in "list.mp4", "list.m3u8":
        Path(name).write_text(f"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{http.url('a.ts')}\n#EXT-X-ENDLIST\n")
        assert run(f"colours.onnx {name}").status == 1
    assert not http.requests


def test_a_servers_certificate_is_checked(tmp_path, monkeypatch):
    if not shutil.which("openssl"):
        pytest.skip("no openssl to make a certificate with")
    key, certificate, tls = tmp_path / "key.pem", tmp_path / "camera.pem", ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    words = "req -x509 -nodes -newkey rsa:2048 -subj /CN=127.0.0.1 -addext subjectAltName=IP:127.0.0.1"
    subprocess.run(["openssl", *words.split(), "-keyout", key, "-out", certificate], check=True, capture_output=True)
    tls.load_cert_chain(certificate, key)
    with HttpServer(tls) as server:
        with pytest.raises(InputError, match="SSL_CERT_FILE"):
            next(live(server.url()))
        assert not server.requests
        monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
        assert next(live(server.url())).pixels.shape == (48, 128, 3)


def test_a_number_is_a_camera_unless_a_file_has_that_name(run, monkeypatch):
    """FFmpeg's own generator stands in for the device."""
    real, opened = av.open, []

    def camera(name, format, **_):
        opened.append((name, av.ContainerFormat(format).name))
        if len(opened) > 1:
            raise FileNotFoundError(2, "No such file or directory")
        return real("color=0x00fa00:64x48:d=0.2,format=yuyv422,realtime", format="lavfi")

    monkeypatch.setattr(av, "open", camera)
    *frames, fault = run("colours.onnx 2 --json").records
    assert {(r["input"], r["classes"][0]["class"]) for r in frames} == {("/dev/video2", 1)}
    assert "gave up" in fault["error"] and opened[0][0] == "/dev/video2" and "v4l2" in opened[0][1]
    with pytest.raises(InputError, match="/dev/video0: cannot read the camera: No such file"):
        next(live(0))
    os.rename("photos", "2")
    assert len(run("colours.onnx 2 --json").records) == 3


@pytest.mark.usefixtures("run")
def test_records_come_at_once_and_outlast_a_kill_and_ctrl_c_leaves_whole_files(http):
    def until(ending, count):
        words = f"-m weldnn run colours.onnx {http.url()} -d cpu --json -o out --results found.jsonl --resume"
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        environment = os.environ | {"PYTHONPATH": str(ROOT / "src")}
        with subprocess.Popen([sys.executable, *words.split()], env=environment, **pipes) as process:
            lines = [process.stdout.readline() for _ in range(count)]
            process.send_signal(ending)
            lines, err = [*lines, *process.stdout], process.stderr.read()
        assert PASSWORD not in "".join([*lines, err])
        return process.returncode, list(map(json.loads, lines)), err

    _, earlier, _ = until(signal.SIGKILL, 3)
    assert not any(PASSWORD in file.read_text() for file in Path("found.jsonl.partial").iterdir())
    status, records, err = until(signal.SIGINT, 5)
    assert status == 0 and f"{len(records)} pictures, {records[-1]['dropped']} dropped, after" in err
    kept = list(map(json.loads, Path("found.jsonl").read_text().splitlines()))
    assert kept[:2] == earlier[:2] and kept[-len(records) :] == records and not Path("found.jsonl.partial").exists()
    assert os.listdir("out") == [f"127.0.0.1-{http.port}-mjpeg.mp4"]
    with av.open(records[0]["saved"]) as container:
        times = np.array([frame.time for frame in container.decode(video=0)])
    assert times - times[0] == pytest.approx([record["time"] - records[0]["time"] for record in records], abs=2e-3)
