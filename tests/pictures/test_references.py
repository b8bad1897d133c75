"""`weldnn run`, with no option, against the models' makers' own predictors. Each is skipped if it is missing."""

import importlib.util
import shutil
import warnings

import numpy as np
import pytest
from PIL import Image

from tests.cli.conftest import command, x  # noqa: F401
from tests.pictures.test_pasting import decoded

SIZE = 320


@pytest.fixture(scope="module")
def yolo():
    if not importlib.util.find_spec("ultralytics"):
        pytest.skip("Ultralytics is not installed")
    from benchmarks import seeded_yolo

    return seeded_yolo


@pytest.fixture
def photo(data):
    return data / "images/dog.jpg"


@pytest.fixture
def record(command, photo):  # noqa: F811
    def of(model, picture=photo):
        done = command("run --json --device cpu", model, picture)
        assert done.status == 0, done.err
        return done.records[0]

    return of


def column(found, key):
    return np.array([one[key] for one in found])


def matched(found, boxes, scores, classes, key="box", pixels=0.05, score=2e-4):
    """Ours, in the order of theirs."""
    assert len(found) == len(scores)
    apart = np.abs(np.reshape(boxes, (len(found), 1, -1)) - column(found, key).reshape(len(found), -1)).max(2)
    apart += (
        np.abs(np.array(scores)[:, None] - column(found, "score"))
        + (np.array(classes)[:, None] != column(found, "class")) * 99
    )
    found = [found[index] for index in apart.argmin(1)]
    assert column(found, "class").tolist() == list(classes)
    np.testing.assert_allclose(column(found, "score"), scores, rtol=0, atol=score)
    np.testing.assert_allclose(column(found, key), boxes, rtol=0, atol=pixels)
    return found


def overlaps(found, masks):
    ours = np.array([decoded(one["mask"]) for one in found], bool)
    return ((ours & masks).sum((1, 2)) + 1) / ((ours | masks).sum((1, 2)) + 1)


EXPORTS = [(f"yolo11n{task}", {"nms": nms}) for task in ("", "-pose", "-obb", "-seg") for nms in (None, True)]
EXPORTS += [(f"yolo26n{task}", {"nms": False}) for task in ("", "-pose", "-obb", "-seg")]
EXPORTS += [
    ("yolov10n", {"nms": False}),
    ("yolov8n-rtdetr", {}),
    ("yolo11n-seg", {"dynamic": True}),
    ("yolo11n", {"dynamic": True, "nms": True}),
]


@pytest.mark.parametrize(("name", "options"), EXPORTS, ids=str)
def test_ultralytics_detectors(yolo, record, photo, tmp_path, name, options):
    path = yolo.exported(yolo.seeded(name, np.array(Image.open(photo))[..., ::-1], SIZE, tmp_path), SIZE, **options)
    theirs = yolo.loaded(path).predict(photo, imgsz=SIZE, retina_masks=True, device="cpu")[0]
    boxes, key = (theirs.obb, "corners") if "obb" in name else (theirs.boxes, "box")
    places = (
        boxes.xyxyxyxy if "obb" in name else boxes.xyxy.clip(0).minimum(yolo.torch.tensor(theirs.orig_shape[::-1] * 2))
    )
    found = matched(record(path)["detections"], places.numpy(), boxes.conf.numpy(), boxes.cls.tolist(), key)
    assert len(found) > 24
    if "pose" in name:
        np.testing.assert_allclose(column(found, "keypoints"), theirs.keypoints.data, rtol=0, atol=0.05)
    if "seg" in name:  # It cuts the padding off before it enlarges them, so those at the picture's edge differ there.
        shared = overlaps(found, theirs.masks.data.numpy() > 0)
        assert shared.mean() > 0.98 and np.median(shared) > 0.995


def test_ultralytics_classifier(yolo, record, photo, tmp_path):
    path = yolo.exported(yolo.seeded("yolo11n-cls", np.array(Image.open(photo))[..., ::-1], 224, tmp_path), 224)
    theirs, found = yolo.ultralytics.YOLO(path).predict(photo, device="cpu")[0].probs, record(path)["classes"]
    assert column(found, "class").tolist() == theirs.top5
    np.testing.assert_allclose(column(found, "score"), theirs.top5conf, atol=2e-5)


def export(module, inputs, path, **names):
    torch = pytest.importorskip("torch")
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(module.eval(), inputs, path, opset_version=17, dynamo=False, **names)


def from_the_hub(name, kind, outputs, folder):
    """The trained model and its processor. The folder gets its export, of any size, and the two files."""
    transformers, hub, torch = map(pytest.importorskip, ("transformers", "huggingface_hub", "torch"))
    try:
        source = hub.snapshot_download(name, allow_patterns=["*.json", "*.safetensors"], local_files_only=True)
    except OSError:
        pytest.skip(f"{name} is not in Hugging Face's cache")
    model = getattr(transformers, kind).from_pretrained(source, attn_implementation="eager", use_kernels=False)
    free = {"pixel_values": {0: "batch_size", 1: "num_channels", 2: "height", 3: "width"}}
    names = {"input_names": ["pixel_values"], "output_names": outputs, "dynamic_axes": free}
    export(model, (torch.zeros(1, 3, 224, 224),), folder / "model.onnx", **names)
    for file in "config.json", "preprocessor_config.json":
        shutil.copy(f"{source}/{file}", folder)
    return model.requires_grad_(False), transformers.AutoImageProcessor.from_pretrained(source, backend="pil")


def test_trained_detr(record, photo, tmp_path):
    model, processor = from_the_hub(
        "facebook/detr-resnet-50", "DetrForObjectDetection", ["logits", "pred_boxes"], tmp_path
    )
    Image.open(photo).resize((1066, 800)).save(sized := tmp_path / "sized.png")
    # Pillow breaks some ties downwards. That changes 0.7% of the resized bytes by 1, and a doubtful score by 0.02.
    for path, bounds in (sized, {}), (photo, {"pixels": 1, "score": 0.03}):
        outputs = model(**processor(image := Image.open(path), return_tensors="pt"))
        (theirs,) = processor.post_process_object_detection(outputs, 0.25, [image.size[::-1]])
        boxes, classes = theirs["boxes"].numpy().clip(0, image.size * 2), theirs["labels"].tolist()
        found = matched(record(tmp_path, path)["detections"], boxes, theirs["scores"], classes, **bounds)
        assert {"dog", "bicycle"} <= set(column(found, "label"))


def test_trained_dinov2(record, photo, tmp_path):
    model, processor = from_the_hub(
        "facebook/dinov2-small", "AutoModel", ["last_hidden_state", "pooler_output"], tmp_path
    )
    theirs = model(**processor(Image.open(photo), return_tensors="pt")).pooler_output[0].numpy()
    assert np.linalg.norm(record(tmp_path)["embedding"] - theirs) < 0.002 * np.linalg.norm(theirs)


@pytest.mark.parametrize("kind", ["MaskRCNN", "KeypointRCNN"])
def test_torchvisions_detectors(record, photo, tmp_path, kind):
    torch, detection = pytest.importorskip("torch"), pytest.importorskip("torchvision").models.detection
    torch.manual_seed(0)
    backbone = torch.nn.Sequential(torch.nn.Conv2d(3, 8, 16, 16), torch.nn.Tanh())
    backbone.out_channels = 8
    anchors = detection.rpn.AnchorGenerator(((32, 64),), ((0.5, 1, 2),))
    sizes = {"min_size": 96, "max_size": 128, "rpn_post_nms_top_n_test": 40, "box_detections_per_img": 12}
    model = getattr(detection, kind)(backbone, 3, rpn_anchor_generator=anchors, **sizes).requires_grad_(False).eval()
    (image := Image.open(photo).resize((128, 96))).save(small := tmp_path / "small.png")
    pixels = torch.from_numpy(np.array(image)).permute(2, 0, 1) / 255
    export(model, ([pixels],), tmp_path / "model.onnx")
    (theirs,) = model([pixels])
    boxes, scores, classes = (theirs[key].numpy() for key in ("boxes", "scores", "labels"))
    found = matched(record(tmp_path / "model.onnx", small)["detections"], boxes, scores, classes.tolist())
    assert len(found) == 12
    if kind == "MaskRCNN":
        assert overlaps(found, theirs["masks"][:, 0].numpy() > 0.5).min() > 0.99
    else:
        np.testing.assert_allclose(column(found, "keypoints"), theirs["keypoints"], atol=0.05)
