"""The network's input is what OpenCV or Pillow would have made."""

from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from tests.pictures.models import identity, noise
from weldnn import InputError
from weldnn.pictures.model import Model
from weldnn.pictures.pipeline import Pipeline
from weldnn.vision import Classifier, Preprocessing

MEAN, STD = (104, 117, 123), (58, 57, 56)


class Inputs(Pipeline):
    """Gives what the model gets."""

    def __init__(
        self, device, shape=(None, 3, 16, 24), dtype=np.float32, batch=1, decoder="auto", metadata=None, **settings
    ):
        model = Model(replace(identity(shape, dtype), metadata=metadata or {}), None, None, None)
        super().__init__(
            model, model.graph, Preprocessing(**settings), Preprocessing(std=1), batch, decoder, device=device
        )

    def _results(self, outputs, table):
        return list(outputs["y"][: len(table)])


def resized(picture, height, width):
    return pytest.importorskip("cv2").resize(picture.astype(np.float32), (width, height))


def assert_planes(actual, expected, tolerance=2e-3):
    np.testing.assert_allclose(actual, np.moveaxis(expected, 2, 0), rtol=0, atol=tolerance)


def test_pictures_of_any_size_are_stretched_and_normalised_in_one_batch(device):
    pictures = [noise(*size, 3) for size in ((37, 53), (16, 24), (5, 7), (1, 1))]
    with Inputs(device, mean=MEAN, std=STD, bgr=True, batch=4) as inputs:
        for picture, x in zip(pictures, inputs(pictures), strict=True):
            assert_planes(x, (resized(picture, 16, 24)[..., ::-1] - MEAN) / STD, 1e-4)


@pytest.mark.parametrize("kind", [list, np.array])
def test_changing_a_mean_afterwards_changes_nothing(kind):
    mean, picture = kind(MEAN), noise(5, 7, 3)
    with Inputs("cpu", mean=mean) as inputs:
        mean[0] = 0
        assert_planes(inputs(picture), resized(picture, 16, 24) - MEAN)


@pytest.mark.parametrize(
    ("fit", "size", "place"),
    [("letterbox", (30, 90), np.s_[4:12]), ("letterbox", (64, 37), np.s_[:, 7:16]), ("corner", (30, 90), np.s_[:8])],
)
def test_padding(device, fit, size, place):
    picture, expected = noise(*size, 3), np.full((16, 24, 3), 99.0)
    expected[place] = resized(picture, *expected[place].shape[:2])
    with Inputs(device, fit=fit, fill=99) as inputs:
        assert_planes(inputs(picture), expected)


def test_a_crop_is_of_the_centre(device):
    picture = noise(50, 100, 3)
    with Inputs(device, fit="crop", crop=0.8) as inputs:
        assert_planes(inputs(picture), resized(picture, 20, 40)[2:18, 8:32])


def test_antialiasing_is_pillows(device):
    picture = noise(50, 100, 3)
    planes = [Image.fromarray(picture[..., i].astype(np.float32)).resize((40, 20), Image.BILINEAR) for i in range(3)]
    with Inputs(device, fit="crop", crop=0.8, antialias=True) as inputs:
        assert_planes(inputs(picture), np.dstack(planes)[2:18, 8:32])


@pytest.mark.parametrize("size", [(50, 100), (7, 9)])
def test_the_cubic_filter_is_pillows(device, size):
    picture = noise(*size, 3)
    planes = [Image.fromarray(picture[..., i].astype(np.float32)).resize((24, 16), Image.BICUBIC) for i in range(3)]
    with Inputs(device, antialias=True, cubic=True) as inputs:
        assert_planes(inputs(picture), np.dstack(planes).clip(0, 255))


def test_ultralytics_models_get_opencvs_very_bytes(device):
    cv2, pictures = pytest.importorskip("cv2"), [noise(*size, 3) for size in ((37, 53), (32, 48), (5, 7), (999, 1501))]
    with Inputs(device, fit="stretch", batch=4, metadata={"task": "detect"}) as inputs:
        for picture, x in zip(pictures, inputs(pictures), strict=True):
            assert_planes(x, cv2.resize(picture, (24, 16)), 0)


@pytest.mark.parametrize("resample", [Image.BILINEAR, Image.BICUBIC])
def test_hugging_faces_models_get_pillows_bytes(device, resample):
    pictures, metadata = (
        [noise(32, 48, 3), noise(11, 17, 3)],
        {"preprocessor_config.json": f'{{"resample": {resample:d}}}'},
    )
    with Inputs(device, std=1, batch=2, metadata=metadata) as inputs:
        for picture, x in zip(pictures, inputs(pictures), strict=True):
            wrong = np.abs(np.moveaxis(x, 0, 2) - Image.fromarray(picture).resize((24, 16), resample))
            assert wrong.max() <= 1 and wrong.mean() < 0.01


@pytest.mark.parametrize(
    ("given", "mean", "std"),
    [
        (
            {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)},
            (123.675, 116.28, 103.53),
            (58.395, 57.12, 57.375),
        ),
        ({"mean": 0.5, "std": 1}, 127.5, 255),
        ({"mean": 0, "std": 0.5}, 0, 127.5),
        ({"mean": 0, "std": 1}, 0, 1),
    ],
)
def test_fractions_are_of_pixels_from_0_to_1(given, mean, std):
    picture = noise(16, 24, 3)
    with Inputs("cpu", **given) as inputs:
        assert_planes(inputs(picture), (picture - np.array(mean)) / std, 1e-4)


@pytest.mark.parametrize(("stated", "used"), [((0.5, 0.25), (127.5, 63.75)), ((127.5, 0.996), (127.5, 0.996))])
def test_metadata_may_state_the_mean_and_the_deviation(stated, used):
    with Inputs("cpu", metadata={"mean": str(stated[0]), "std": str(stated[1])}) as inputs:
        assert (inputs.preprocessing.mean, inputs.preprocessing.std) == used


@pytest.mark.parametrize("given", [{"mean": MEAN, "std": 0.017}, {"mean": 0.5, "std": 58}])
def test_a_mean_and_a_deviation_on_different_scales_are_refused(given):
    with pytest.raises(InputError, match="different scales"):
        Inputs("cpu", **given)


@pytest.mark.parametrize("metadata", [None, {"task": "detect"}])
def test_only_the_rows_that_are_read_go_up(gpu, metadata, monkeypatch):
    from weldnn.pictures import placing

    pictures, sent, upload = [noise(48, 50, 3), noise(64, 9, 3)[..., ::-1], noise(96, 30, 3)[::-1]], [], placing.upload
    monkeypatch.setattr(placing, "upload", lambda array, *more: sent.append(array.nbytes) or upload(array, *more))
    with Inputs(gpu, fit="stretch", batch=4, metadata=metadata) as inputs:
        found = inputs(pictures)
    with Inputs("cpu", fit="stretch", metadata=metadata) as inputs:
        np.testing.assert_allclose(found, inputs(pictures), atol=2e-3)
    assert sent[:3] == [16 * 50 * 3, 32 * 9 * 3, 96 * 30 * 3]


def test_a_grey_model_gets_the_luma(device):
    picture = noise(37, 53, 3)
    with Inputs(device, (None, 1, 16, 24)) as inputs:
        assert_planes(inputs(picture), resized(picture, 16, 24) @ [[0.299], [0.587], [0.114]])


def test_a_model_may_take_bytes_with_the_channels_last(device):
    picture = noise(37, 53, 3)
    with Inputs(device, (None, 16, 24, 3), np.uint8) as inputs:
        np.testing.assert_allclose(inputs(picture), resized(picture, 16, 24), rtol=0, atol=0.501)


def test_views_of_other_arrays_are_read_as_they_look(device):
    picture = noise(37, 53, 3)
    with Inputs(device) as inputs:
        for view in picture[..., ::-1], picture[::-1], np.asfortranarray(picture), noise(40, 60, 3)[3:, 7:]:
            assert_planes(inputs(view), resized(view, 16, 24))


def test_a_large_frame_arrives_whole(fast_device):
    frames = [noise(1080, 1920, 3, seed=seed) for seed in range(5)]
    with Inputs(fast_device) as inputs:
        for frame, x in zip(frames * 2, [*map(inputs, frames), *inputs.map(frames)], strict=True):
            assert_planes(x, resized(frame, 16, 24))


@pytest.mark.parametrize(
    "field", [{"size": 0}, {"size": 1.5}, {"fit": "zoom"}, {"mean": (1, 2)}, {"std": 0}, {"fill": 256}, {"crop": "x"}]
)
def test_a_bad_field_is_named(field):
    with pytest.raises(InputError, match=f"^{next(iter(field))} must be"):
        Preprocessing(**field)


def test_a_free_size_must_be_given():
    with pytest.raises(InputError, match="has a free size"):
        Classifier(identity((None, 3, None, None)), device="cpu")
