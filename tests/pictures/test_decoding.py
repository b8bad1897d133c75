"""Files, bytes and GPU arrays give what their pixels give, whichever decoder takes them."""

import io

import numpy as np
import pytest
from PIL import Image

from tests.net.conftest import lib  # noqa: F401
from tests.net.libraries import CuPy, Torch, each_of
from tests.pictures.models import colour_classifier, identity, noise
from weldnn import InputError
from weldnn.net.programs import Programs
from weldnn.pictures.jpeg import ordinary_jpeg
from weldnn.pictures.pixels import pixels
from weldnn.vision import Classifier, Segmenter


def blocks(height=48, width=80, seed=0):
    """Squares of red, green and blue, so large that decoders agree on the brightest channel but at their edges."""
    classes = np.random.default_rng(seed).integers(0, 3, (height // 16, width // 16))
    return (np.eye(3, dtype=np.uint8)[classes] * 200).repeat(16, 0).repeat(16, 1)


def jpeg(picture, mode="RGB", orientation=1, **options):
    exif, file = Image.Exif(), io.BytesIO()
    exif[0x112] = orientation
    Image.fromarray(picture).convert(mode).save(file, "JPEG", quality=95, exif=exif, **options)
    return file.getvalue()


def assert_like_pillows(masks, files):
    for mask, data in zip(masks, files, strict=True):
        expected = pixels(data).argmax(2)
        assert mask.shape == expected.shape and (mask == expected).mean() > 0.9


@pytest.mark.parametrize("decoder", ["auto", "cpu"])
def test_every_orientation_and_kind_of_jpeg_in_one_batch(gpu, decoder):
    files = [jpeg(blocks(seed=turn), orientation=turn, subsampling=turn % 3) for turn in range(1, 9)]
    files[2:2] = jpeg(blocks(), progressive=True, orientation=6), jpeg(blocks(), "CMYK"), files[0] + b"a video"
    with Segmenter(identity((None, 3, 80, 80)), device=gpu, batch=4, decoder=decoder) as segmenter:
        assert_like_pillows(segmenter(files), files)


@pytest.mark.parametrize("decoder", ["auto", "cpu"])
@pytest.mark.parametrize("size", [(8, 8), (9, 13), (1, 40), (33, 5001), (401, 333)])
def test_odd_sizes_and_grey_have_pillows_colours(gpu, decoder, size):
    smooth = np.asarray(Image.fromarray(noise(2, 2, 3)).resize(size[::-1], Image.Resampling.BILINEAR))
    files = [jpeg(smooth), jpeg(smooth, "L"), jpeg(smooth, subsampling=1, restart_marker_rows=1)]
    with Classifier(colour_classifier(), device=gpu, batch=4, decoder=decoder) as classifier:
        for found, expected in zip(classifier(files), classifier(list(map(pixels, files))), strict=True):
            np.testing.assert_allclose(found.scores, expected.scores, atol=0.004)


@pytest.mark.parametrize("decoder", ["auto", "cpu"])
def test_a_cut_off_file_is_named(gpu, decoder, tmp_path):
    data = jpeg(noise(64, 64, 3))
    (path := tmp_path / "cut.jpg").write_bytes(data[: len(data) // 2])
    with Classifier(colour_classifier(), device=gpu, batch=2, decoder=decoder) as classifier:
        with pytest.raises(InputError, match=r"cut\.jpg"):
            classifier([data, path])
        assert len(classifier([data, data])) == 2


def test_only_ordinary_files_go_to_the_gpus_decoder():
    assert ordinary_jpeg(jpeg(blocks(), orientation=6), "")[2:5] == (48, 80, 6)
    for data in jpeg(blocks(), progressive=True), jpeg(blocks(), "CMYK"), jpeg(blocks(), keep_rgb=True), b"\xff\xd8":
        assert ordinary_jpeg(data, "") is None
    whole = jpeg(blocks())
    assert not any(ordinary_jpeg(whole[:length], "") for length in range(len(whole)))


def test_files_are_decoded_in_batches_and_one_that_is_refused_goes_to_pillow(stand_in):
    files = [jpeg(blocks(seed=seed)) for seed in range(4)]
    with Segmenter(identity((None, 3, 48, 80)), device="cuda", batch=2) as segmenter:
        segmenter(files)
        stand_in.nvjpeg.refuses = lambda data: data == files[2]
        assert_like_pillows(segmenter(files), files)
    assert stand_in.nvjpeg.batches == [4, 2, 1]


def test_without_a_decoder_on_the_gpu_the_cpu_decodes_and_says_so(stand_in):
    stand_in.nvjpeg.backends, files = set(), [jpeg(blocks())] * 2
    segmenter = Segmenter(identity((None, 3, 48, 80)), device="cuda", batch=2)
    with segmenter, pytest.warns(RuntimeWarning, match="decoded on the CPU"):
        assert_like_pillows(segmenter(files), files)


def test_new_sizes_plan_nothing(cpu_or_gpu, monkeypatch):
    with Segmenter(identity(), device=cpu_or_gpu, batch=2) as segmenter:
        monkeypatch.setattr(Programs, "_plan", None)
        for n in 17, 30, 41:
            assert [mask.shape for mask in segmenter([noise(n, 20, 3), jpeg(noise(9, n, 3))])] == [(n, 20), (9, n)]


@each_of(Torch, CuPy)
def test_pictures_on_the_gpu(lib, gpu):  # noqa: F811
    pictures = np.stack([blocks(seed=seed) for seed in range(3)])
    planes = lib.permute(lib.put(np.ascontiguousarray(pictures[1].transpose(2, 0, 1))), (1, 2, 0))
    with Segmenter(identity((None, 3, 48, 80)), device=gpu, batch=2) as segmenter:
        np.testing.assert_array_equal(segmenter(lib.put(pictures)), pictures.argmax(3))
        np.testing.assert_array_equal(segmenter([pictures[0], planes, lib.put(pictures[2])]), pictures.argmax(3))
        with pytest.raises(InputError, match="a picture on the GPU is uint8"):
            segmenter(lib.put(pictures[0].astype(np.float32)))


def test_a_decoder_that_takes_nothing_gives_way_to_the_cpus(stand_in, monkeypatch):
    monkeypatch.setattr("weldnn.pictures.placing._MOST_REFUSED", 1)
    stand_in.nvjpeg.refuses, files = lambda data: True, [jpeg(blocks())] * 2
    with Segmenter(identity((None, 3, 48, 80)), device="cuda", batch=2) as segmenter:
        with pytest.warns(RuntimeWarning, match="nvJPEG refuses them all"):
            assert_like_pillows(segmenter(files), files)
        stand_in.nvjpeg.refuses = None
        assert_like_pillows(segmenter(files), files)
