"""The README's example, and a second trained ResNet that is small enough to take anywhere."""

import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import weldnn
from examples import classify

ROOT = Path(__file__).parents[2]
CATS = {281, 282, 285}
"""ImageNet's tabby, tiger cat and Egyptian cat."""


def from_hub(model, *names):
    hub = pytest.importorskip("huggingface_hub")
    try:
        return [hub.hf_hub_download(model, name) for name in names]
    except Exception as error:
        pytest.skip(f"{model} cannot be had from Hugging Face: {error}")


@pytest.fixture(scope="module")
def cat(request):
    try:
        return classify.open_photo(None)
    except ImportError:
        return classify.open_photo(request.getfixturevalue("data") / "images" / "chelsea.png")


def test_the_example_names_the_cat_without_pytorch():
    pytest.importorskip("skimage")
    pytest.importorskip("safetensors")
    from_hub(classify.MODEL, "config.json", "model.safetensors")
    script = "import sys; sys.modules['torch'] = None; from examples import classify; classify.main([])"
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT / "src"), *sys.path])}
    done = subprocess.run([sys.executable, "-c", script], cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    _, best, *_, device, seconds = done.stdout.splitlines()
    assert re.fullmatch(r" *\d+\.\d%  (tabby, tabby|tiger|Egyptian) cat", best)
    assert device in ("Device: cpu", "Device: cuda")
    assert re.match(r"Time: [\d.]+ ms", seconds)


@pytest.mark.parametrize("content", [None, b"", b"not a photo"])
def test_a_bad_photo_gets_one_message(tmp_path, content):
    path = tmp_path / "photo.jpg"
    if content is not None:
        path.write_bytes(content)
    with pytest.raises(SystemExit, match=r"photo\.jpg: cannot read the photo"):
        classify.main([str(path)])


def test_photos_come_out_upright_and_in_rgb(tmp_path):
    grey = np.arange(0, 240, 10, np.uint8).reshape(4, 6)
    turned = Image.Exif()
    turned[0x0112] = 6
    Image.fromarray(np.rot90(grey)).save(tmp_path / "turned.png", exif=turned)
    Image.fromarray(grey.astype(np.uint16) * 257).save(tmp_path / "deep.png")
    Image.fromarray(grey).convert("RGBA").save(tmp_path / "alpha.png")
    Image.fromarray(grey).convert("P").save(tmp_path / "palette.png")
    for path in tmp_path.iterdir():
        np.testing.assert_array_equal(classify.open_photo(path), np.dstack([grey] * 3), err_msg=path.name)


@pytest.fixture(scope="module")
def resnet18():
    """timm's ResNet-18. Where there is no network, WELDNN_TEST_RESNET18 names its file, in any float type."""
    import ml_dtypes  # noqa: F401  (It teaches NumPy bfloat16.)

    load_file = pytest.importorskip("safetensors.numpy").load_file
    path = os.environ.get("WELDNN_TEST_RESNET18") or from_hub("timm/resnet18.a1_in1k", "model.safetensors")[0]
    weights = {name: array.astype(np.float32) for name, array in load_file(path).items()}
    b = weldnn.Builder()

    def conv_norm(x, conv, norm, stride=1):
        filters = weights[f"{conv}.weight"]
        statistics = [weights[f"{norm}.{part}"] for part in ("running_mean", "running_var", "weight", "bias")]
        return b.batch_norm(b.conv(x, filters, stride=stride, padding=filters.shape[-1] // 2), *statistics)

    x = b.activation(conv_norm(b.input("x", (1, 3, 224, 224)), "conv1", "bn1", 2), "relu")
    x = b.max_pool(x, 3, stride=2, padding=1)
    for block in (f"layer{stage}.{index}" for stage in (1, 2, 3, 4) for index in (0, 1)):
        halves = f"{block}.downsample.0.weight" in weights
        shortcut = conv_norm(x, f"{block}.downsample.0", f"{block}.downsample.1", 2) if halves else x
        x = b.activation(conv_norm(x, f"{block}.conv1", f"{block}.bn1", 2 if halves else 1), "relu")
        x = b.activation(conv_norm(x, f"{block}.conv2", f"{block}.bn2") + shortcut, "relu")
    return b.build(b.softmax(b.linear(b.flatten(b.global_pool(x)), weights["fc.weight"], weights["fc.bias"])))


def probabilities(graph, photo, device, precision="fp32"):
    with weldnn.load(graph, device=device, precision=precision) as net:
        return net.run(classify.preprocess(photo))["output"][0]


def test_resnet18_names_the_cat(resnet18, cat, fast_device):
    found = probabilities(resnet18, cat, fast_device)
    assert set(np.argsort(-found)[:3]) == CATS
    assert found[list(CATS)].sum() > 0.9


def test_resnet18_names_the_cat_in_half_precision(resnet18, cat, cuda):
    found, exact = probabilities(resnet18, cat, cuda, "fp16"), probabilities(resnet18, cat, "cpu")
    assert set(np.argsort(-found)[:3]) == CATS
    np.testing.assert_allclose(found, exact, atol=0.02)
