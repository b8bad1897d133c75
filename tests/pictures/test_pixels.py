"""Every kind of picture gives the pixels that a viewer shows, and every kind of label file the right names."""

import struct
import sys
import zlib

import numpy as np
import pytest
from PIL import Image

from tests.pictures.models import colour_classifier, noise
from weldnn import InputError
from weldnn.pictures.pixels import pixels
from weldnn.vision import Classifier

RGB, ALPHA = noise(6, 8, 3), noise(6, 8, 1, seed=1)
GREY = RGB[..., :1].repeat(3, 2)
DEEP = RGB[..., 0].astype(np.uint16) * 257


def on_white(colours):
    return colours * (ALPHA / 255) + (255 - ALPHA)


def paletted(**info):
    image = Image.frombytes("P", (8, 6), bytes(range(48)))
    image.putpalette(RGB.tobytes())
    image.info |= info
    return image


KINDS = {
    "rgb.png": (Image.fromarray(RGB), RGB),
    "grey.png": (Image.fromarray(RGB[..., 0]), GREY),
    "bilevel.png": (Image.fromarray(RGB[..., 0] > 99), (GREY > 99) * 255),
    "rgba.png": (Image.fromarray(np.dstack([RGB, ALPHA])), on_white(RGB)),
    "grey-alpha.png": (Image.fromarray(np.dstack([RGB[..., 0], ALPHA])), on_white(GREY)),
    "palette.gif": (paletted(), RGB),
    "palette-alpha.png": (paletted(transparency=ALPHA.tobytes()), on_white(RGB)),
    "cmyk.tif": (Image.frombytes("CMYK", (8, 6), np.dstack([255 - RGB, ALPHA * 0]).tobytes()), RGB),
    "cmyk.jpg": (Image.new("CMYK", (8, 6), (255, 0, 155, 0)), np.full(RGB.shape, (0, 255, 100))),
    "16.png": (Image.fromarray(DEEP), GREY),
    "16.tif": (Image.fromarray(DEEP), GREY),
    "16.pgm": (Image.fromarray(DEEP.astype(np.int32)), GREY),
    "16-dark.png": (Image.fromarray(DEEP // 257), GREY / 257),
    "float.tif": (Image.fromarray(RGB[..., 0] / np.float32(255)), GREY),
    "whole-floats.tif": (Image.fromarray(RGB[..., 0].astype(np.float32)), GREY),
    "32.tif": (Image.fromarray(RGB[..., 0].astype(np.int32)), GREY),
    "palette.tif": (paletted(), RGB),
    "rgb.tga": (Image.fromarray(RGB), RGB),
}


@pytest.mark.parametrize("name", KINDS)
def test_modes(tmp_path, name):
    image, expected = KINDS[name]
    image.save(tmp_path / name)
    with Image.open(tmp_path / name) as opened:
        for found in pixels(tmp_path / name), pixels(opened), pixels((tmp_path / name).read_bytes()):
            assert (found.dtype, found.shape) == (np.uint8, RGB.shape)
            np.testing.assert_allclose(found, expected, rtol=0, atol=1)


def test_sixteen_bit_colour(tmp_path):
    pytest.importorskip("cv2").imwrite(str(tmp_path / "16.png"), RGB[..., ::-1].astype(np.uint16) * 257)
    np.testing.assert_array_equal(pixels(tmp_path / "16.png"), RGB)


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif", "webp"])
def test_exif_orientation(tmp_path, suffix):
    stored, exif, path = RGB.repeat(16, 0).repeat(16, 1), Image.Exif(), tmp_path / f"photo.{suffix}"
    turned = RGB.swapaxes(0, 1)
    upright = RGB, RGB[:, ::-1], RGB[::-1, ::-1], RGB[::-1], turned, turned[:, ::-1], turned[::-1, ::-1], turned[::-1]
    for exif[0x112], expected in enumerate(upright, 1):
        Image.fromarray(stored).save(path, exif=exif, lossless=True)
        np.testing.assert_allclose(pixels(path)[8::16, 8::16].astype(int), expected, rtol=0, atol=4)


def test_heic_is_read_upright_or_its_library_is_named(tmp_path, monkeypatch):
    heif, exif, path = pytest.importorskip("pillow_heif"), Image.Exif(), tmp_path / "photo.heic"
    exif[0x112] = 6
    heif.from_pillow(Image.fromarray(RGB.repeat(16, 0).repeat(16, 1))).save(path, exif=exif.tobytes(), quality=95)
    np.testing.assert_allclose(pixels(path)[8::16, 8::16].astype(int), np.rot90(RGB, -1), rtol=0, atol=6)
    with pytest.raises(InputError, match=r"cut\.heic: cannot decode"):
        pixels(path.read_bytes()[:-200], "cut.heic")
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    monkeypatch.delitem(Image.OPEN, "HEIF", raising=False)  # imageio may have registered it.
    with pytest.raises(InputError, match=r"photo\.heic: HEIC needs pillow-heif: pip install"):
        pixels(path)


@pytest.mark.parametrize("kind", [bytes, bytearray, memoryview])
def test_a_files_bytes(tmp_path, kind):
    Image.fromarray(RGB).save(tmp_path / "a.png")
    np.testing.assert_array_equal(pixels(kind((tmp_path / "a.png").read_bytes())), RGB)
    with pytest.raises(InputError, match=r"^upload: the file is empty"):
        pixels(kind(b""), "upload")


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("name", "options"), [("a.jpg", {}), ("a.png", {}), ("a.tif", {}), ("b.tif", {"compression": "tiff_lzw"})]
)
@pytest.mark.parametrize("limit", [10, 40])
def test_pillows_limit_neither_applies_nor_changes(tmp_path, monkeypatch, name, options, limit):
    Image.fromarray(RGB).save(tmp_path / name, **options)
    expected = np.asarray(Image.open(tmp_path / name))
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", limit)
    np.testing.assert_array_equal(pixels(tmp_path / name), expected)
    assert limit == Image.MAX_IMAGE_PIXELS


@pytest.mark.parametrize(
    ("size", "message"), [((16320, 12240), "truncated"), ((20000, 15001), "20000 x 15001 pixels are over the limit")]
)
def test_the_limit_is_above_a_phones_photos(size, message):
    """The file is only a header, so one that is within the limit gets as far as its missing pixels."""
    header = b"IHDR" + struct.pack(">2I5B", *size, 1, 0, 0, 0, 0)
    with pytest.raises(InputError, match=message):
        pixels(b"\x89PNG\r\n\x1a\n\0\0\0\x0d" + header + zlib.crc32(header).to_bytes(4) + b"\0\0\0\x09IDAT")


@pytest.mark.parametrize(
    ("values", "message"),
    [
        (np.float32([280, 320.5]), "values from 280 to 320.5"),
        (np.float32([-0.5, 0.5]), "values from -0.5 to 0.5"),
        (np.float32([0, np.nan]), "NaN"),
        (np.float32([0, np.inf]), "values from 0 to inf"),
        (np.int32([0, 4095]), "values from 0 to 4095"),
        (np.int32([-1, 9]), "values from -1 to 9"),
    ],
)
def test_numbers_without_a_scale_are_refused(tmp_path, values, message):
    Image.fromarray(values[None]).save(tmp_path / "a.tif")
    with pytest.raises(InputError, match=f"a.tif: it holds {message}, "):
        pixels(tmp_path / "a.tif")


def test_a_guessed_scale_is_said():
    with pytest.warns(RuntimeWarning, match="depth: its floats from 0 to 7.25 are taken on a scale of 0 to 255"):
        assert pixels(Image.fromarray(np.float32([[0, 7.25]])), "depth")[0, :, 0].tolist() == [0, 7]


def test_arrays():
    for array, expected in (RGB[..., 0], GREY), (DEEP[..., None], GREY), (np.dstack([RGB, ALPHA]), on_white(RGB)):
        np.testing.assert_allclose(pixels(array), expected, rtol=0, atol=1)


@pytest.mark.parametrize(
    ("picture", "message"),
    [
        (RGB / 255, "not float64"),
        (RGB.transpose(2, 0, 1), r"not \(3, 6, 8\)"),
        (RGB[:0], r"not \(0, 8, 3\)"),
        (None, "not NoneType"),
        (b"\x89PNG", "the picture: this is not a picture"),
    ],
)
def test_what_is_no_picture_is_refused(picture, message):
    with Classifier(colour_classifier(), device="cpu") as classifier, pytest.raises(InputError, match=message):
        classifier(picture)


def labels_from(path, content):
    path.write_bytes(content)
    with Classifier(colour_classifier(), labels=path, device="cpu") as classifier:
        return classifier.labels


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "form",
    ["{}\n{}\n{}", "\ufeff{}\r\n{}\r\n{}\r\n", "{}\r{}\r{}", "\n{} \n\t{}\n{}\n\n\n", "{}\n\n{}\n\n{}\n"],
)
def test_label_files(tmp_path, form):
    names = "traffic light", "crème, brûlée", "猫"
    assert labels_from(tmp_path / "names", form.format(*names).encode()) == names


def test_label_files_that_may_be_misread_are_not_taken_silently(tmp_path):
    with pytest.warns(RuntimeWarning, match="names: there are 4 labels for the model's 3 classes, so the first 3"):
        assert labels_from(tmp_path / "names", b"a\nb\nc\nd\n") == ("a", "b", "c")
    with pytest.raises(InputError, match="names: labels must be UTF-8"):
        labels_from(tmp_path / "names", "a\nb\nc\n".encode("utf-16"))
