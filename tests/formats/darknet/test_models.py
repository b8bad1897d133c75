"""Whole networks: the trained ones on photos, and the definitions with seeded weights."""

import numpy as np
import pytest
from PIL import Image

import weldnn
from tests.formats.darknet.files import opencv4, seeded_weights
from weldnn import dnn, formats
from weldnn.formats import darknet
from weldnn.formats.source import Source
from weldnn.graph.evaluate import evaluate
from weldnn.graph.trace import specialize

CAR, DOG, CAT, BICYCLE, PERSON, SHEEP = 2, 16, 15, 1, 0, 18
KNOWN = {
    ("yolo-fastest-1.1", "dog.jpg"): [
        (CAR, 0.897, [454, 76, 685, 180]),
        (DOG, 0.654, [123, 221, 365, 515]),
        (CAT, 0.567, [113, 212, 370, 517]),
        (BICYCLE, 0.529, [243, 187, 589, 422]),
        (CAR, 0.444, [690, 117, 729, 155]),
    ],
    ("yolo-fastest-1.1", "person.jpg"): [
        (PERSON, 0.986, [182, 88, 270, 380]),
        (DOG, 0.853, [74, 260, 212, 353]),
        (SHEEP, 0.774, [420, 141, 583, 320]),
    ],
    ("yoloface-500k-v2", "astronaut.png"): [(0, 1.0, [176, 60, 266, 178])],
}
DEFINITIONS = ["yolov2", "yolov3", "yolov3-tiny", "yolov3-tiny-prn", "yolov4", "yolov4-tiny", "yolov4-csp", "resnet50"]


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize(("model", "photo"), KNOWN)
def test_trained_models_find_what_opencv_finds(data, fast_device, precision, model, photo):
    if (fast_device, precision) == ("cpu", "fp16"):
        pytest.skip("the CPU computes in float32 at every precision")
    files = [data / "trained" / "darknet" / f"{model}.{extension}" for extension in ("cfg", "weights")]
    picture = Image.open(data / "images" / photo).convert("RGB")
    with weldnn.load(*files, device=fast_device, precision=precision) as net:
        results = net.run(dnn.blobFromImage(picture, 1 / 255, net.inputs[0].declared[:1:-1]))
    rows = np.concatenate(list(results.values()), 1)[0]
    centres, sizes = rows[:, :2] * picture.size, rows[:, 2:4] * picture.size
    classes, scores = rows[:, 5:].argmax(1), rows[:, 5:].max(1)
    kept = dnn.NMSBoxesBatched(np.c_[centres - sizes / 2, sizes], scores, classes, 0.4, 0.45)

    known_classes, known_scores, known_boxes = zip(*KNOWN[model, photo], strict=True)
    assert tuple(classes[kept]) == known_classes
    np.testing.assert_allclose(scores[kept], known_scores, atol=0.003 if precision == "fp32" else 0.02)
    np.testing.assert_allclose(np.c_[centres - sizes / 2, centres + sizes / 2][kept], known_boxes, atol=2)


def heads(path):
    """The names of what each detection layer reads, or of a classifier's scores before its softmax."""
    layers = darknet.layers(Source.open(path), None)
    return [layers[i - 1].name for i, layer in enumerate(layers) if layer.type in ("Permute", "Softmax")]


def picture(*shape):
    return np.random.default_rng(0).random(shape, np.float32)


def assert_near(actual, expected, name):
    assert actual.shape == expected.shape
    assert expected.std() > 0.01, name
    assert abs(actual - expected).max() <= 1e-3 * abs(expected).max(), name


@pytest.mark.parametrize("name", DEFINITIONS[:-1])  # OpenCV refuses the shortcuts of resnet50.
def test_definitions_agree_with_opencv(data, name, tmp_path):
    cv2, path, x = opencv4(), data / "definitions" / "darknet" / f"{name}.cfg", picture(2, 3, 64, 96)
    stored = tmp_path / "seeded.weights"
    stored.write_bytes(seeded_weights(path))
    reference, graph = cv2.dnn.readNetFromDarknet(str(path), str(stored)), formats.read(path, stored)
    stored.unlink()
    layers = darknet.layers(Source.open(path), None)
    assert [(n, reference.getLayer(n).type) for n in reference.getLayerNames()] == [(x.name, x.type) for x in layers]
    assert tuple(graph.outputs) == reference.getUnconnectedOutLayersNames()

    names = [*heads(path), *graph.outputs]
    reference.setInput(x)
    results = weldnn.load(graph, device="cpu", outputs=names, shapes=x.shape).run(x)
    for (key, ours), theirs in zip(results.items(), reference.forward(names), strict=True):
        if key not in graph.outputs:
            assert_near(ours, theirs, key)
            continue
        np.testing.assert_allclose(ours[..., :5], theirs[..., :5], rtol=2e-3, atol=1e-4)
        at_threshold = abs(np.maximum(ours, theirs) - 0.2) < 1e-3
        assert ((abs(ours - theirs) < 1e-3) | at_threshold)[..., 5:].all()
        # The threshold of 0.6 in yolov2.cfg leaves no random score, so test_layers.py checks those of [region].
        assert name == "yolov2" or 0.05 < np.mean(ours[..., 5:] > 0) < 0.95


@pytest.mark.parametrize("name", DEFINITIONS)
def test_the_gpu_agrees_with_the_cpu_at_the_declared_size(data, cuda, name):
    path = data / "definitions" / "darknet" / f"{name}.cfg"
    graph = formats.read(path, "random")
    x, names = picture(*graph.specs["data"].declared), heads(path)
    expected = weldnn.load(graph, device="cpu", outputs=names).run(x)
    with weldnn.load(graph, device=cuda, outputs=[*names, *graph.outputs]) as net:
        results = net.run(x)
    for key in names:
        assert_near(results[key], expected[key], key)
    assert all(np.isfinite(result).all() and result.any() for result in results.values())


@pytest.mark.parametrize("name", ["yolov3", "yolov4", "resnet50"])
def test_seeded_weights_keep_activations_near_unit_size(data, name):
    path = data / "definitions" / "darknet" / f"{name}.cfg"
    x, sizes = picture(2, 3, 96, 96), []
    x[1, :, :48] = 0

    def observe(value, array):
        if value.name.startswith(("conv_", "shortcut_")):
            sizes.append(np.sqrt(np.square(array).mean()))
        return array

    graph = specialize(formats.read(path, "random").select(heads(path)), {"data": x.shape})
    results = evaluate(graph, {"data": x}, observe=observe)
    assert len(sizes) > 60 and 0.05 < min(sizes) < max(sizes) < 3
    for first, second in results.values():  # The input still shows after all the layers.
        assert abs(first - second).mean() > 0.01 * abs(first).mean()


def test_seeded_weights_are_the_same_each_time(data):
    path, x = data / "definitions" / "darknet" / "yolov4-tiny.cfg", picture(1, 3, 32, 32)
    first, second = (weldnn.load(path, w, device="cpu").run(x) for w in ("random", seeded_weights(path)))
    np.testing.assert_equal(first, second)
