"""A picture made in tiles is the one that the network makes of the whole."""

import numpy as np
import pytest
from PIL import Image

import weldnn
from tests.pictures.models import identity, noise
from weldnn import Builder, InputError, ModelError
from weldnn.vision import Enhancer, Preprocessing


def espcn(size=(None, None), channels=3, padding="same"):
    """Three convolutions, and a pixel shuffle by 2 as a transposed one."""
    b, random = Builder(), np.random.default_rng(0)
    y = b.input("x", (None, channels, *size)) - 0.5
    for inputs, window in (channels, 5), (4, 3), (4, 3):
        weights = random.normal(size=(4, inputs, window, window)) / window / 2
        y = b.map("tanh", b.conv(y, weights, random.normal(size=4) / 9, padding=padding))
    return b.build({"y": b.conv_transpose(y, random.normal(size=(4, channels, 2, 2)) / 3, stride=2) + 0.5})


def whole(graph, picture):
    with weldnn.load(graph, device="cpu") as net:
        return (net.run(picture.transpose(2, 0, 1)[None] / 255)["y"][0].transpose(1, 2, 0) * 255).clip(0, 255)


def assert_same(found, expected):
    assert found.dtype == np.uint8 and expected.std() > 10
    np.testing.assert_allclose(found, expected, rtol=0, atol=0.51)


@pytest.mark.parametrize("padding", ["same", "valid"])
def test_tiles_of_a_fixed_size(fast_device, padding):
    pictures = [noise(*size, 3) for size in ((24, 20), (25, 61), (70, 33))]
    with Enhancer(espcn((24, 20), padding=padding), batch=4, device=fast_device) as enhancer:
        for picture, found in zip(pictures, enhancer(pictures), strict=True):
            assert_same(found, whole(espcn(padding=padding), picture))


def test_a_model_of_a_free_size_takes_small_pictures_as_they_are(cpu_or_gpu):
    picture = noise(9, 23, 3)
    with Enhancer(espcn(), preprocessing=Preprocessing(size=16), batch=2, device=cpu_or_gpu) as enhancer:
        assert_same(enhancer(picture), whole(espcn(), picture))


def test_no_size_need_be_given():
    picture = noise(12, 1100, 3)
    with Enhancer(espcn(), device="cpu") as enhancer:
        assert_same(enhancer(picture), whole(espcn(), picture))


def test_a_network_with_skips_gets_sizes_that_it_can_halve():
    b, picture = Builder(), noise(13, 21, 3)
    x = b.input("x", (1, 3, None, None))
    with Enhancer(b.build({"y": x + b.resize(b.average_pool(x, 4), scales=(4, 4)) * 0}), device="cpu") as enhancer:
        np.testing.assert_array_equal(enhancer(picture), picture)


def test_a_model_of_the_luma_keeps_the_colours(fast_device):
    grey, tint = noise(30, 41, 1) // 2 + 64, np.array([20, -14, 20])
    picture = (grey + tint).astype(np.uint8)
    expected = whole(espcn(channels=1), luma := picture @ [[0.299], [0.587], [0.114]]) + (picture - luma)[0, 0]
    with Enhancer(espcn((16, 16), 1), device=fast_device) as enhancer:
        found = enhancer(picture)
    inside = ((expected > 25) & (expected < 230)).all(2)
    assert_same(found[inside], expected[inside])


def test_the_inputs_normalisation_and_order_are_undone():
    picture, settings = noise(40, 9, 3), Preprocessing(mean=(104, 117, 123), std=58, bgr=True)
    with Enhancer(identity((None, 16, 24, 3)), preprocessing=settings, device="cpu") as enhancer:
        np.testing.assert_array_equal(enhancer(picture), picture)


def test_an_output_in_another_range_is_refused():
    b = Builder()
    enhancer = Enhancer(b.build({"y": b.input("x", (1, 3, 8, 8)) * 255}), device="cpu")
    with enhancer, pytest.raises(ModelError, match="give --std 1"):
        enhancer(noise(8, 8, 3))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"margin": 8}, "margin must be a whole number from 0 to 7"),
        ({"preprocessing": Preprocessing(fit="crop")}, "not resized"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(InputError, match=message):
        Enhancer(identity(), device="cpu", **options)


def test_trained_espcn_is_the_same_in_tiles_as_whole(data, fast_device):
    model, photo = (
        data / "trained/tensorflow/ESPCN_x2.pb",
        Image.open(data / "images/chelsea.png").crop((150, 50, 330, 170)),
    )
    small, results = photo.reduce(2), []
    for size in None, 32:
        with Enhancer(model, preprocessing=Preprocessing(size=size), device=fast_device) as enhancer:
            results.append(enhancer(small).astype(int))
    assert np.abs(results[0] - results[1]).max() <= 1 and (results[0] != results[1]).mean() < 1e-3
    errors = [
        np.abs(np.subtract(x, photo, dtype=int)).mean() for x in (results[1], small.resize(photo.size, Image.BILINEAR))
    ]
    assert errors[0] < errors[1]
