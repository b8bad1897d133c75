"""`weldnn run` on videos."""

import os
import sys
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest

from tests.pictures.models import write_video
from weldnn.jobs.drawing import _palette
from weldnn.jobs.video import Reader
from weldnn.pictures.pipeline import runner_of
from weldnn.pictures.sources import GpuFrame
from weldnn.runtime.gpu import Gpu
from weldnn.vision import Classifier, Segmenter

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


PATCHES = np.array([[[200, 40, 40], [40, 200, 40], [40, 40, 200]], [[220, 220, 30], [20, 20, 20], [235, 235, 235]]])
WEIGHTS = {1: (0.2126, 0.0722), 6: (0.299, 0.114), 9: (0.2627, 0.0593)}
"""Of red and blue in the luma, by the matrix's number."""


def yuv(matrix, full):
    red, blue = WEIGHTS[matrix]
    luma = PATCHES @ [red, 1 - red - blue, blue]
    planes = np.stack([luma, (PATCHES[..., 2] - luma) / (2 - 2 * blue), (PATCHES[..., 0] - luma) / (2 - 2 * red)], 2)
    return planes + np.array([0, 128, 128]) if full else planes * [219, 224, 224] / 255 + [16, 128, 128]


def write_patches(path, matrix=6, full=False, side=32, turn=None, **tags):
    av = pytest.importorskip("av")
    planes = yuv(matrix, full).round().astype(np.uint8).repeat(side, 0).repeat(side, 1).transpose(2, 0, 1)
    with av.open(str(path), "w") as container:
        stream = container.add_stream("h264", 10, options={"crf": "1"})
        for name, value in {"height": planes.shape[1], "width": planes.shape[2], "pix_fmt": "yuv444p", **tags}.items():
            setattr(stream.codec_context, name, value)
        if turn:
            stream.set_display_rotation(*turn)
        container.mux(stream.encode(av.VideoFrame.from_ndarray(planes.copy(), format="yuv444p")) + stream.encode())


def centres(picture, rows=2, columns=3):
    height, width = len(picture) // rows, picture.shape[1] // columns
    return picture[height * 3 // 4 :: height, width // 2 :: width].astype(int)


@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize("turns", range(4))
def test_every_display_matrix_with_wide_pixels(tmp_path, turns, mirrored):
    write_patches(tmp_path / "a.mp4", turn=(90 * turns, mirrored), sample_aspect_ratio=Fraction(3, 2))
    ((picture, _),) = Reader(tmp_path / "a.mp4")
    expected = np.rot90(PATCHES, turns)[:, :: -1 if mirrored else 1]
    assert picture.shape[:2] == ((144, 64) if turns % 2 else (64, 144))
    np.testing.assert_allclose(centres(picture, *expected.shape[:2]), expected, atol=3)


@pytest.mark.parametrize(
    ("matrix", "full", "side", "tagged"),
    [(m, full, 32, True) for m in WEIGHTS for full in (False, True)] + [(6, False, 32, False), (1, False, 432, False)],
)
def test_colours_are_read_and_written_by_their_tags(run, matrix, full, side, tagged):
    write_patches("a.mp4", matrix, full, side, **{"colorspace": matrix, "color_range": 1 + full} if tagged else {})
    ((picture, _),) = Reader("a.mp4")
    np.testing.assert_allclose(centres(picture), PATCHES, atol=3)
    assert run("colours.onnx a.mp4 --top 1 -o out").status == 0
    ((frame, _),) = Reader("out/a.mp4").frames()
    assert (frame.colorspace, frame.color_range, frame.color_primaries, frame.color_trc) == (1, 1, 1, 1)
    stored = frame.to_ndarray(format="yuv444p").transpose(1, 2, 0)
    np.testing.assert_allclose(centres(stored), yuv(1, False), atol=4)


def test_hdr_is_named_and_keeps_its_tags(run):
    write_patches("a.mp4", 9, colorspace=9, color_primaries=9, color_trc=18)
    assert "a.mp4: HDR is not tone-mapped" in run("colours.onnx a.mp4 -o out").err
    with pytest.warns(RuntimeWarning, match="HDR"):
        ((frame, _),) = Reader("out/a.mp4").frames()
    assert (frame.color_primaries, frame.color_trc) == (9, 18)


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


def test_an_unknown_codec_is_reported(run):
    write_video("clip.avi", COLOURS, codec="mpeg4")
    Path("clip.avi").write_bytes(Path("clip.avi").read_bytes().replace(b"FMP4", b"ZZZZ"))
    done = run("colours.onnx clip.avi --json")
    assert done.status == 1 and "clip.avi: cannot read the video: its codec is not known" in done.records[0]["error"]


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


@pytest.mark.parametrize("decoder", ["auto", "cpu"])
def test_videos_that_are_read_at_once_keep_their_order(run, fast_device, decoder):
    lengths = [21, 3, 12, 1, 7, 20, 2, 9, 5, 16]
    for index, length in enumerate(lengths):
        write_video(f"{index}.mp4", COLOURS[-length:], (96, 128 + 16 * index))
    Path("4.mp4").write_bytes(b"no video")
    done = run(f"colours.onnx --json --batch 4 --decoder {decoder}", *sorted(Path().glob("*.mp4")), device=fast_device)
    wanted = [(f"{i}.mp4", frame) for i, n in enumerate(lengths) for frame in ([None] if i == 4 else range(n))]
    assert [(record["input"], record.get("frame")) for record in done.records] == wanted
    assert classes(done.records) == [kind for i, n in enumerate(lengths) if i != 4 for kind in CLASSES[-n:]]


@pytest.mark.parametrize(("rotation", "codec"), [(0, "h264"), (90, "h264"), (180, "hevc")])
def test_frames_stay_on_the_gpu_and_give_what_the_cpus_give(run, cuda, rotation, codec):
    write_video("clip.mp4", COLOURS, (192, 256), codec=codec, rotation=rotation)
    frames = list(Reader("clip.mp4", Gpu.get(0)))
    assert len(frames) == len(COLOURS) and all(isinstance(frame, GpuFrame) for frame, _ in frames)
    with Segmenter("brightest.onnx", device=cuda) as segmenter, Classifier("colours.onnx", device=cuda) as classifier:
        for (frame, _), (picture, _) in zip(frames[:3], Reader("clip.mp4"), strict=False):
            mask, best = (r.start(r.place([frame]))()[0] for r in map(runner_of, (segmenter, classifier)))
            assert (mask == segmenter(picture)).mean() > 0.96
            np.testing.assert_allclose(best.scores, classifier(picture).scores, atol=0.004)
