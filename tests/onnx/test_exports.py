"""Architectures exported from PyTorch as the tests run, and two trained ones from Hugging Face."""

import os

import numpy as np
import pytest

import weldnn
from tests.onnx.models import assert_close, run_onnxruntime
from weldnn import formats
from weldnn.compiler import planner
from weldnn.compiler.backend import Options
from weldnn.graph.trace import specialize
from weldnn.kernels.call import Target

if not os.environ.get("WELDNN_TEST_EXPORTS"):
    pytest.skip("exporting takes minutes: set WELDNN_TEST_EXPORTS=1", allow_module_level=True)

from tests.onnx.architectures import ARCHITECTURES, EXPORTERS, Fields, export, seeded, torch

ATTENTIONS = {"vit": 2, "vit_torchvision": 2, "swin": 4, "swin_torchvision": 4, "dinov2": 2, "detr": 2}
"""The first of DETR's three in its decoder does not depend on the picture, so it folds."""


@pytest.mark.parametrize("exporter", EXPORTERS)
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_export_agrees_with_onnxruntime(name, exporter, fast_device, tmp_path):
    module, x = seeded(name)
    path, feeds = export(module, x, tmp_path / "model.onnx", exporter), {"x": x.numpy()}
    expected = run_onnxruntime(path, feeds)
    in_half_precision_too = fast_device == "cuda" and exporter == "dynamo"
    for precision, tolerance in [("fp32", 1e-4), ("fp16", 2e-2)][: 1 + in_half_precision_too]:
        with weldnn.load(path, device=fast_device, precision=precision) as net:
            assert_close(list(net.run(feeds).values()), expected, tolerance)

    lowered = planner.lower(specialize(formats.read(path), {"x": feeds["x"].shape}), Options("fp16"), Target())
    launches = planner.assemble(lowered, planner.untuned(lowered, Target())).plan.launches
    assert [launch.kernel.name for launch in launches].count("attention") == ATTENTIONS.get(name, 0)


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
