"""Published networks: trained ones on photos, and definitions with seeded random weights."""

import numpy as np
import pytest
from PIL import Image

import weldnn
from tests.formats.caffe.models import assert_close, caffemodel, noise, opencv_net, run_opencv
from weldnn.formats import caffe
from weldnn.formats.source import Source
from weldnn.graph.evaluate import evaluate
from weldnn.graph.trace import specialize


def trained_files(data, name):
    return [data / "trained" / "caffe" / f"{name}.{extension}" for extension in ("prototxt", "caffemodel")]


@pytest.fixture(params=["fp32", "fp16"])
def precision(request, fast_device):
    if (fast_device, request.param) == ("cpu", "fp16"):
        pytest.skip("the cpu device has no half precision")
    return request.param


@pytest.fixture
def trained(data, fast_device, precision):
    return lambda name: weldnn.load(*trained_files(data, name), device=fast_device, precision=precision)


def photo(data, name, size=None, mode="RGB"):
    """(1, channels, height, width), resized without antialiasing as OpenCV does."""
    image = Image.open(data / "images" / name).convert(mode)
    if size:
        scale = (image.width / size[1], 0, 0, 0, image.height / size[0], 0)
        image = image.transform(size[::-1], Image.Transform.AFFINE, scale, Image.Resampling.BILINEAR)
    return np.atleast_3d(np.asarray(image, np.float32)).transpose(2, 0, 1)[None]


def test_yoloface_has_the_heads_of_its_darknet_version(data, trained, precision):
    x = photo(data, "astronaut.png", (288, 352)) / 255
    heads = trained("yoloface-500k-v2").run(x)
    shapes = {"layer71-conv": (1, 18, 9, 11), "layer83-conv": (1, 18, 18, 22), "layer95-conv": (1, 18, 36, 44)}
    assert {name: head.shape for name, head in heads.items()} == shapes
    assert 1 / (1 + np.exp(-max(head[0, 4::6].max() for head in heads.values()))) > 0.9995
    files = [data / "trained" / "darknet" / f"yoloface-500k-v2.{extension}" for extension in ("cfg", "weights")]
    darknet = weldnn.load(*files, device="cpu", outputs=["conv_70", "conv_82", "conv_94"]).run(x)
    for head, expected in zip(heads.values(), darknet.values(), strict=True):
        assert_close(head, expected, 1e-3 if precision == "fp32" else 2e-2)


def test_ultraface_finds_the_face(data, trained, precision):
    results = trained("ultraface-RFB-320").run((photo(data, "astronaut.png", (240, 320)) - 127) / 128)
    assert {name: array.shape for name, array in results.items()} == {"boxes": (1, 4420, 4), "scores": (1, 4420, 2)}
    faces = results["scores"][0, :, 1]
    assert faces[3737] > 0.9999
    # The face's neighbouring priors also score 1.0000, so half precision may rank them first.
    assert faces.argmax() == 3737 or precision == "fp16"
    assert np.median(faces) < 0.1


@pytest.mark.parametrize(
    ("stage", "side", "expected"), [(1, 12, (0.9965, 0.0045)), (2, 24, (0.9990, 0.0042)), (3, 48, (1.0, 0.0037))]
)
def test_mtcnn_tells_a_face_from_a_suit(data, trained, stage, side, expected):
    cv2 = pytest.importorskip("cv2")
    image = np.asarray(Image.open(data / "images" / "astronaut.png").convert("RGB"))
    crops = [
        cv2.resize(image[top : top + 115, 168:283], (side, side), interpolation=cv2.INTER_AREA) for top in (65, 300)
    ]
    x = (np.stack(crops).transpose(0, 3, 2, 1) - 127.5) / 128
    assert trained(f"mtcnn-det{stage}").run(x)["prob1"][:, 1].ravel() == pytest.approx(expected, abs=2e-4)


def test_wechat_detector_finds_the_qr_code(data, trained):
    height, width = photo(data, "chelsea_qr.png").shape[2:]
    rows = trained("wechat-qr-detect").run(photo(data, "chelsea_qr.png", (384, 384), "L") / 255)["detection_output"]
    assert rows.shape == (1, 1, 100, 7)
    (found,) = rows[rows[..., 2] > 0.5]
    assert found[:3] == pytest.approx([0, 1, 1], abs=1e-3)
    assert found[3:] * [width, height, width, height] == pytest.approx([263, 115, 389, 238], abs=1)


def test_wechat_super_resolution_enlarges(data, trained):
    x = photo(data, "chelsea_qr.png", (224, 224), "L") / 255
    y = trained("wechat-qr-sr").run(x)["fc"]
    assert y.shape == (1, 1, 447, 447)
    assert y.mean() == pytest.approx(0.4861, abs=3e-3)
    bicubic = np.asarray(Image.fromarray(x[0, 0]).resize((447, 447), Image.Resampling.BICUBIC))
    assert np.corrcoef(y.ravel(), bicubic.ravel())[0, 1] == pytest.approx(0.930, abs=5e-3)


@pytest.mark.parametrize(
    ("name", "shape"),
    [
        ("ultraface-RFB-320", (1, 3, 240, 320)),
        ("mtcnn-det1", (2, 3, 37, 50)),
        ("mtcnn-det3", (3, 3, 48, 48)),
        ("wechat-qr-detect", (2, 1, 200, 264)),
        ("wechat-qr-sr", (1, 1, 31, 45)),
    ],
)
def test_trained_layers_are_opencvs_at_any_size(data, name, shape):
    files = trained_files(data, name)
    reference = opencv_net(*(file.read_bytes() for file in files))
    layers = caffe.layers(*map(Source.open, files))
    assert [layer.name for layer in layers] == list(reference.getLayerNames())
    for layer in layers:
        theirs = reference.getLayer(layer.name)
        assert layer.type == theirs.type
        assert [blob.shape for blob in layer.blobs] == [blob.shape for blob in theirs.blobs]
        np.testing.assert_equal(layer.blobs, list(theirs.blobs))
    x = photo(data, "chelsea_qr.png", shape[2:])[:, : shape[1]] / 255 + noise(*shape) / 50
    results = weldnn.load(*files, device="cpu", outputs=[layer.outputs[0] for layer in layers]).run(x)
    expected = run_opencv(reference, {"": x}, [layer.name for layer in layers])
    for result, theirs in zip(results.values(), expected, strict=True):
        assert_close(result, theirs)


# A shape to run, and the layers to compare: raw heads, and what follows them.
DEFINITIONS = {
    "alexnet": ((2, 3, 227, 227), ["fc8", "prob"]),
    "c3d_ucf101": ((1, 3, 16, 112, 112), ["fc8", "prob"]),
    "fcn8s": ((1, 3, 40, 56), ["score"]),
    "googlenet": ((1, 3, 224, 224), ["loss3/classifier", "prob"]),
    "hardnet": ((2, 1, 32, 32), ["conv7_BN", "final"]),
    "inception_resnet_v2": ((1, 3, 139, 171), ["classifier", "prob"]),
    "mobilenet_ssd": ((2, 3, 300, 300), ["mbox_loc", "mbox_conf", "mbox_priorbox"]),
    "resnet50": ((1, 3, 224, 224), ["fc1000", "prob"]),
    "squeezenet_v1.1": ((2, 3, 227, 227), ["pool10", "prob"]),
}


def definition_of(data, name):
    return Source.open(data / "definitions" / "caffe" / f"{name}.prototxt")


@pytest.mark.parametrize("name", DEFINITIONS)
def test_random_weights_stay_near_unit_size_and_agree_with_opencv(data, name):
    source, (shape, heads) = definition_of(data, name), DEFINITIONS[name]
    graph, x, sizes = caffe.read(source, "random"), noise(*shape), []

    def measure(value, array):
        if value.name and value.dtype.kind == "f":
            sizes.append(np.abs(array).max())
        return array

    results = evaluate(specialize(graph.select(heads), {"data": shape}), {"data": x}, observe=measure)
    assert max(sizes) < 300
    assert 0.1 < results[heads[0]].std() < 10
    if name == "c3d_ucf101":  # OpenCV has no NdConvolution.
        return
    text, blobs = source.data, {layer.name: layer.blobs for layer in caffe.layers(source, "random") if layer.blobs}
    if name == "hardnet":  # OpenCV has no Reduction, which only scales each descriptor to length 1.
        text, heads = text[: text.rindex(b"layer", 0, text.index(b'"conv7red"'))], heads[:1]
        descriptors = results["conv7_BN"].reshape(2, 128)
        assert_close(results["final"], descriptors / np.linalg.norm(descriptors, axis=1, keepdims=True))
    for head, expected in zip(heads, run_opencv(opencv_net(text, caffemodel(blobs)), {"data": x}, heads), strict=True):
        assert_close(results[head], expected, 1e-3)


@pytest.mark.parametrize("name", DEFINITIONS)
def test_gpu_agrees_with_cpu(data, cuda, name):
    shape, heads = DEFINITIONS[name]
    graph, x = caffe.read(definition_of(data, name), "random"), noise(*shape)
    outputs = list(dict.fromkeys([*heads, *graph.outputs]))
    results, expected = (weldnn.load(graph, device=d, outputs=outputs, shapes=shape).run(x) for d in (cuda, "cpu"))
    for output in outputs:
        if output == "detection_out":  # Rounding may swap rows whose scores are all but equal.
            results[output], expected[output] = (np.sort(rows[output][..., 2]) for rows in (results, expected))
        assert_close(results[output], expected[output], 1e-3)
