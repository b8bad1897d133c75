"""Architectures exported from PyTorch as the tests run, and two trained ones from Hugging Face."""

import os
from pathlib import Path

import numpy as np
import pytest

import weldnn
from tests.formats.onnx.models import agrees, assert_close, normal, run_onnxruntime
from weldnn import formats
from weldnn.compiler import planner
from weldnn.graph.options import Options
from weldnn.graph.trace import specialize
from weldnn.kernels.common.call import Target

if not os.environ.get("WELDNN_TEST_EXPORTS"):
    pytest.skip("exporting takes minutes: set WELDNN_TEST_EXPORTS=1", allow_module_level=True)

from tests.formats.onnx.architectures import ARCHITECTURES, EXPORTERS, Fields, export, seeded, torch

TOLERANCES = {"fp32": 1e-4, "fp16": 2e-2}
ATTENTIONS = {"vit": 2, "vit_torchvision": 2, "swin": 4, "swin_torchvision": 4, "dinov2": 2, "detr": 2}
"""The first of DETR's three in its decoder does not depend on the picture, so it folds."""


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    """Gives an export's path and input. If WELDNN_TEST_EXPORTS names a folder, exports are kept there for reuse."""
    folder = Path(os.environ["WELDNN_TEST_EXPORTS"])
    folder = folder if folder.is_dir() else tmp_path_factory.mktemp("exports")

    def find(name, exporter):
        path = folder / f"{name}-{exporter}.onnx"
        if not path.exists():
            export(*seeded(name), path, exporter)
        return path, {"x": normal(*ARCHITECTURES[name][1])}

    return find


@pytest.mark.parametrize("name", ARCHITECTURES)
@pytest.mark.parametrize("precision", TOLERANCES)
def test_exports_agree_with_onnxruntime(name, precision, device, exported):
    """One test has both exporters, since they share most kernels."""
    if device == "cpu" and precision != "fp32":
        pytest.skip("the cpu device computes in float32")
    for exporter in EXPORTERS:
        path, feeds = exported(name, exporter)
        with weldnn.load(path, device=device, precision=precision) as net:
            assert_close(list(net.run(feeds).values()), run_onnxruntime(path, feeds), TOLERANCES[precision])


@pytest.mark.parametrize("exporter", EXPORTERS)
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_each_attention_is_one_launch(name, exporter, exported):
    path, feeds = exported(name, exporter)
    lowered = planner.lower(specialize(formats.read(path), {"x": feeds["x"].shape}), Options("fp16"), Target())
    launches = planner.assemble(lowered, planner.untuned(lowered, Target())).plan.launches
    assert [launch.kernel.name for launch in launches].count("attention") == ATTENTIONS.get(name, 0)


OTHER_SHAPES = {
    "convnext": (3, 3, 96, 32),
    "shufflenet_v2": (1, 3, 47, 81),
    "unet": (1, 3, 20, 28),
    "vit": (3, 3, 64, 64),
    "dinov2": (1, 3, 84, 28),
    "detr": (3, 3, 50, 70),
    "yolo_v8_head": (1, 3, 40, 24),
}


@pytest.mark.parametrize("exporter", EXPORTERS)
@pytest.mark.parametrize("name", OTHER_SHAPES)
def test_an_export_with_free_sizes_takes_others(name, exporter, tmp_path):
    (module, x), feeds = seeded(name), {"x": normal(*OTHER_SHAPES[name])}
    free = [axis for axis, size in enumerate(x.shape) if size != feeds["x"].shape[axis]]
    path = export(module, x, tmp_path / "model.onnx", exporter, free=free)
    for device in "cpu", "interpret":
        agrees(path, feeds, device, TOLERANCES["fp32"])


@pytest.mark.parametrize("name", ["faster_rcnn", "mask_rcnn", "ssdlite"])
def test_torchvisions_detectors_work_whole(name, fast_device, data, tmp_path):
    pytest.importorskip("torchvision")
    from benchmarks import exports, media

    path = exports.export(name, tmp_path, photo := data / "images" / "dog.jpg")
    with weldnn.load(path, device=fast_device) as net:
        for x in media.frames(photo, exports.MODELS[name][1], 2):
            expected = run_onnxruntime(path, {"x": x})
            assert len(expected[0])
            assert_close(list(net.run(x).values()), expected, 1e-3)


@pytest.fixture
def photo(data):
    """Opens a sample photo at a size, normalised as for ImageNet."""
    if not os.environ.get("WELDNN_TEST_DOWNLOADS"):
        pytest.skip("it downloads weights from Hugging Face: set WELDNN_TEST_DOWNLOADS=1")
    from PIL import Image

    def read(name, size):
        pixels = np.asarray(Image.open(data / "images" / name).convert("RGB").resize(size)) / 255
        return torch.tensor((pixels - (0.485, 0.456, 0.406)) / (0.229, 0.224, 0.225)).permute(2, 0, 1)[None].float()

    return read


def run_exported(module, x, path, device):
    with weldnn.load(export(module, x, path, "torchscript"), device=device) as net:
        return list(net.run(x.numpy()).values())


def test_trained_resnet(photo, fast_device, tmp_path):
    module = pytest.importorskip("timm").create_model("hf-hub:timm/resnet50.a1_in1k", pretrained=True).eval()
    x = photo("chelsea.png", (224, 224))
    (scores,) = run_exported(module, x, tmp_path / "model.onnx", fast_device)
    assert_close([scores], [module(x).detach().numpy()], 1e-4)
    assert scores.argmax() in range(281, 286)  # The house cats.


def test_trained_detr(photo, fast_device, tmp_path):
    model = pytest.importorskip("transformers").DetrForObjectDetection.from_pretrained("facebook/detr-resnet-50")
    module, x = Fields(model, "logits", "pred_boxes").eval(), photo("dog.jpg", (640, 480))
    logits, boxes = run_exported(module, x, tmp_path / "model.onnx", fast_device)
    with torch.no_grad():
        assert_close([logits, boxes], [y.numpy() for y in module(x)], 1e-3)
    scores = torch.tensor(logits[0]).softmax(-1)[:, :-1]
    assert {model.config.id2label[int(row.argmax())] for row in scores if row.max() > 0.9} >= {"dog", "bicycle"}
