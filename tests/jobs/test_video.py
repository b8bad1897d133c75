"""`weldnn run` on videos."""

import os
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.pictures.models import write_video
from weldnn.jobs.drawing import _palette

CLASSES = np.random.default_rng(0).integers(0, 3, 21)
COLOURS = np.eye(3)[CLASSES] * 200


def read(path):
    with pytest.importorskip("av").open(path) as container:
        return [(frame.time, frame.to_ndarray(format="rgb24").astype(int)) for frame in container.decode(video=0)]


def classes(records):
    return [record["classes"][0]["class"] for record in records if "frame" in record]


@pytest.mark.parametrize(("name", "size"), [("clip.mp4", (96, 128)), ("clip.mkv", (95, 127))])
def test_a_video_is_annotated_frame_for_frame(run, fast_device, name, size):
    write_video(name, COLOURS, size, times=[i + i // 5 * 3 for i in range(len(COLOURS))])
    done = run(f"colours.onnx {name} --top 1 --json -o out", device=fast_device)
    assert done.status == 0 and classes(done.records) == CLASSES.tolist()
    assert [record["frame"] for record in done.records] == list(range(len(CLASSES)))
    (saved,) = {record["saved"] for record in done.records}
    for (time, frame), (own_time, own), found in zip(read(saved), read(name), CLASSES, strict=True):
        assert time == pytest.approx(own_time, abs=1e-3) and frame.shape == own.shape
        assert np.abs(frame[32:] - own[32:]).mean() < 5
        tag = np.median(frame[:12, :24], (0, 1))
        assert np.abs(_palette()[:3] - tag).sum(1).argmin() == found and tag.min() > 40


def test_a_phones_video_is_turned_upright(run):
    if not hasattr(pytest.importorskip("av.video.stream").VideoStream, "set_display_rotation"):
        pytest.skip("this PyAV cannot write a rotation")
    write_video("clip.mp4", COLOURS[:2], (96, 128), rotation=-90)
    assert run("colours.onnx clip.mp4 --top 1 -o out").status == 0
    frame = read("out/clip.mp4")[0][1]
    assert frame.shape == (128, 96, 3) and frame[32:, -6:].std((0, 1)).min() > 15 > frame[32:, :6].std((0, 1)).max()


@pytest.mark.parametrize(
    ("name", "options"),
    [("clip.mp4", {"movflags": "faststart"}), ("clip.mkv", {}), ("clip.avi", {"codec": "mpeg4"})],
)
def test_a_cut_off_video_gives_its_frames_and_then_an_error(run, name, options):
    write_video(name, COLOURS, **options)
    assert run(f"colours.onnx {name}").status == 0
    os.truncate(name, os.path.getsize(name) * 3 // 4)
    done = run(f"colours.onnx {name} photos/red.png --json -o out")
    *frames, fault, photo = done.records
    assert done.status == 1 and f"{name}: the video is cut off or damaged; {len(frames)} frames" in fault["error"]
    assert 5 < len(frames) < len(CLASSES) and classes(frames)[:5] == CLASSES[:5].tolist()
    assert len(read(frames[0]["saved"])) == len(frames) and photo["classes"][0]["class"] == 0


def test_a_file_that_is_no_video_is_reported(run):
    write_video("cut.mp4", COLOURS)
    os.truncate("cut.mp4", 2000)
    Path("empty.mov").touch()
    done = run("colours.onnx cut.mp4 empty.mov missing.mp4 photos/red.png --json -o out")
    assert done.status == 1 and os.listdir("out") == ["red.png"]
    assert ["cannot read the video" in record.get("error", "") for record in done.records] == [True] * 3 + [False]


def test_without_pyav_photos_still_run(run, monkeypatch):
    monkeypatch.setitem(sys.modules, "av", None)
    done = run("colours.onnx clip.mp4 photos/red.png --json -o out")
    assert done.status == 1 and "pip install 'av>=" in done.err and "classes" in done.records[1]
