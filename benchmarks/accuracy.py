"""What 8 bits cost in accuracy, beside onnxruntime's static quantisation with the same calibration pictures.

resnet50: microsoft/resnet-50 on EliSchwartz/imagenet-sample-images. Every tenth picture calibrates, and the rest judge.
yolox_nano, FastestDet: from the data folder, on lizhogn/tiny_coco_dataset. train2017 calibrates, and val2017 judges.

usage: python -m benchmarks.accuracy SETS [MODEL ...] [--data FOLDER] [--device DEVICE] [--only WAY ...]
       python -m benchmarks.accuracy SETS resnet50 --device cuda --only fp16 int8 --time 64 [--untuned]
"""

import argparse
import contextlib
import io
import itertools
import json
import logging
import tempfile
import time
from pathlib import Path

import cv2
import numpy as np
import onnx
import onnxruntime as ort
from onnx import helper, numpy_helper
from onnxruntime import quantization

import weldnn
from benchmarks.ours import only
from examples import classify
from weldnn.graph.options import EIGHT_BITS
from weldnn.net.measuring import planned_shapes, program_for

OPSET = 19
"""The first with fp8."""
THEIRS = {
    "onnxruntime-int8-minmax": ("QInt8", "MinMax"),
    "onnxruntime-int8-percentile": ("QInt8", "Percentile"),
    "onnxruntime-fp8": ("QFLOAT8E4M3FN", "Distribution"),
}
WAYS = "int8", "fp8", *THEIRS


def resnet_as_onnx():
    """With the batch norms folded, as onnxruntime's quantiser wants it."""
    (weights, config), nodes, constants = classify.download(), [], []

    def node(kind, *inputs, **attributes):
        names = [x if isinstance(x, str) else f"constant{len(nodes)}_{i}" for i, x in enumerate(inputs)]
        constants.extend(numpy_helper.from_array(x, n) for x, n in zip(inputs, names, strict=True) if x is not n)
        nodes.append(helper.make_node(kind, names, [name := f"{kind}{len(nodes)}"], name, **attributes))
        return name

    def conv(x, name, stride=1):
        w = weights[f"{name}.convolution.weight"]
        mean, var, gain, shift = (
            weights[f"{name}.normalization.{part}"] for part in ("running_mean", "running_var", "weight", "bias")
        )
        gain = gain / np.sqrt(var + np.float32(1e-5))
        window = {"strides": [stride] * 2, "pads": [w.shape[-1] // 2] * 4}
        return node("Conv", x, w * gain[:, None, None, None], shift - mean * gain, **window)

    x = node("Relu", conv("pictures", "resnet.embedder.embedder", 2))
    x = node("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    for stage, depth in enumerate(config["depths"]):
        for index in range(depth):
            block, stride = f"resnet.encoder.stages.{stage}.layers.{index}", 2 if stage and not index else 1
            y = node("Relu", conv(node("Relu", conv(x, f"{block}.layer.0")), f"{block}.layer.1", stride))
            y = conv(y, f"{block}.layer.2")
            x = node("Relu", node("Add", y, x if index else conv(x, f"{block}.shortcut", stride)))
    x = node("Flatten", node("GlobalAveragePool", x))
    y = node("Gemm", x, weights["classifier.1.weight"], weights["classifier.1.bias"], transB=1)
    ports = [[helper.make_tensor_value_info(n, 1, s)] for n, s in (("pictures", (1, 3, 224, 224)), (y, (1, 1000)))]
    graph = helper.make_graph(nodes, "resnet50", *ports, constants)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", OPSET)], ir_version=9)


class ImageNet:
    def __init__(self, given):
        self.model = resnet_as_onnx()
        paths = sorted((given.sets / "imagenet-sample-images").glob("*.JPEG"))  # One for each class, in their order.
        self.classes = [index for index in range(len(paths)) if index % 10]
        self.calibration, self.judged = paths[::10], [paths[index] for index in self.classes]

    def prepare(self, path):
        return classify.preprocess(classify.open_photo(path))

    def score(self, outputs, exact):
        best = np.argsort(-np.concatenate(outputs))[:, :5]
        right = best == np.array(self.classes)[:, None]
        same = best[:, 0] == np.concatenate(exact).argmax(1)
        return {"top-1": right[:, 0].mean(), "top-5": right.any(1).mean(), "top-1 as in fp32": same.mean()}


class Coco:
    def __init__(self, given):
        model = onnx.load(given.data / "trained/onnx" / f"{type(self).__name__}.onnx")
        self.model, root = onnx.version_converter.convert_version(model, OPSET), given.sets / "tiny_coco_dataset"
        self.model.ir_version = 9
        self.calibration, self.judged = (sorted(root.glob(f"*/{part}2017/*.jpg")) for part in ("train", "val"))
        self.labels = json.loads(next(root.glob("*/annotations/instances_val2017.json")).read_text())

    def found(self, outputs):
        kinds, found = sorted(category["id"] for category in self.labels["categories"]), []
        sizes = {image["id"]: (image["width"], image["height"]) for image in self.labels["images"]}
        for path, output in zip(self.judged, outputs, strict=True):
            centres, sides, scores = self.decode(output[0], np.array(sizes[picture := int(path.stem)]))
            boxes, classes, best = np.hstack([centres - sides / 2, sides]), scores.argmax(1), scores.max(1)
            for i in cv2.dnn.NMSBoxesBatched(boxes, best, classes.astype(np.int32), 0.01, 0.55)[:100]:
                box = {"bbox": boxes[i].tolist(), "area": float(sides[i].prod()), "score": float(best[i])}
                found.append(box | {"image_id": picture, "category_id": kinds[classes[i]], "id": len(found) + 1})
        return found

    def score(self, outputs, exact):
        found, sure = self.found(outputs), [box | {"iscrowd": 0} for box in self.found(exact) if box["score"] > 0.3]
        (mean, half), (agreed, _) = (self.precision(found, truth) for truth in (self.labels["annotations"], sure))
        return {"mAP": mean, "mAP at 0.5": half, "mAP on fp32's boxes": agreed}

    def precision(self, found, annotations):
        from pycocotools.coco import COCO
        from pycocotools.cocoeval import COCOeval

        with contextlib.redirect_stdout(io.StringIO()):
            truth = COCO()
            truth.dataset = {"info": {}} | self.labels | {"annotations": annotations}
            truth.createIndex()
            evaluation = COCOeval(truth, truth.loadRes(found), "bbox")
            evaluation.evaluate(), evaluation.accumulate(), evaluation.summarize()
        return evaluation.stats[:2]


def cells(side):
    return np.indices((side, side))[::-1].reshape(2, -1).T


class yolox_nano(Coco):
    def __init__(self, given):
        """Its heads' reshapes get a free batch, as in a dynamic export."""
        super().__init__(given)
        for tensor in self.model.graph.initializer:
            if tensor.dims == [3] and numpy_helper.to_array(tensor).tolist() == [1, 85, -1]:
                tensor.CopyFrom(numpy_helper.from_array(np.int64([0, 85, -1]), tensor.name))

    def prepare(self, path):
        photo, square = cv2.imread(path), np.full((416, 416, 3), 114, np.float32)
        photo = cv2.resize(photo, [n * 416 // max(photo.shape[:2]) for n in photo.shape[1::-1]])
        square[: photo.shape[0], : photo.shape[1]] = photo
        return square.transpose(2, 0, 1)[None].copy()

    def decode(self, y, size):
        grid = np.vstack([cells(n) for n in (52, 26, 13)])
        steps = np.vstack([np.full((n * n, 1), size.max() / n) for n in (52, 26, 13)])
        return (y[:, :2] + grid) * steps, np.exp(y[:, 2:4]) * steps, y[:, 4:5] * y[:, 5:]


class FastestDet(Coco):
    def prepare(self, path):
        photo = cv2.resize(cv2.imread(path), (352, 352), interpolation=cv2.INTER_AREA)
        return (photo / np.float32(255)).transpose(2, 0, 1)[None].copy()

    def decode(self, y, size):
        y = y.reshape(85, -1).T
        scores = np.maximum(y[:, :1], 0) ** 0.6 * np.maximum(y[:, 5:], 0) ** 0.4
        return (np.tanh(y[:, 1:3]) + cells(22)) / 22 * size, size / (1 + np.exp(-y[:, 3:5])), scores


class Reader(quantization.CalibrationDataReader):
    """A few pictures at a time, as the histograms would hold every tensor of them all."""

    def __init__(self, feeds):
        self.feeds = feeds

    def __len__(self):
        return len(self.feeds)

    def set_range(self, start_index, end_index):
        self.left = iter(self.feeds[start_index:end_index])

    def get_next(self):
        return next(self.left, None)


def after_last_products(graph):
    """The nodes that decode and join the outputs. To quantise them, as is the default, costs far more accuracy."""
    upstream, names = set(), []
    for node in reversed(graph.node):
        if node.op_type in ("Conv", "Gemm") or upstream.intersection(node.output):
            upstream.update(node.input)
        else:
            names.append(node.name)
    return names


def theirs(model, samples, kind, method):
    name, kind = model.graph.input[0].name, quantization.QuantType[kind]
    options = ort.SessionOptions()
    options.intra_op_num_threads = 1
    options.add_session_config_entry("session.disable_quant_qdq", "1")  # Without VNNI, its integer sums saturate.
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        onnx.save(model, path := f"{folder}/float.onnx")
        quantization.quantize_static(
            path,
            quantised := f"{folder}/quantised.onnx",
            Reader([{name: x} for x in samples]),
            per_channel=method != "Distribution",  # It has no fp8 by channel.
            activation_type=kind,
            weight_type=kind,
            nodes_to_exclude=after_last_products(model.graph),
            calibrate_method=quantization.CalibrationMethod[method],
            extra_options={"CalibStridedMinMax": 5},
        )
        session = ort.InferenceSession(quantised, options)
    return lambda x: session.run(None, {name: x})[0]


def ours(model, samples, precision, device):
    calibration = samples if precision in EIGHT_BITS else None
    net = weldnn.load(model, device=device, precision=precision, calibration=calibration)
    if scales := net._options.scales:
        sensitive = sum("rounding" in reason for reason in scales.reasons.values())
        print(f"  {precision}: {len(scales.layers)} products in 8 bits; {sensitive} read floats for accuracy's sake")
    return net


def print_times(model, net, inputs, exact, given):
    """Of the same scales at other batches, with the error of those plans."""
    settings = {"device": given.device, "precision": net.precision, "calibration": net._options.scales}
    for batch, tune in itertools.product(given.time, (False,) if given.untuned else (False, True)):
        x, y = (np.concatenate([arrays[i % len(arrays)] for i in range(batch)]) for arrays in (inputs, exact))
        with weldnn.load(model, shapes=x.shape, tune=tune, **settings) as timed:
            if planned_shapes(timed) != [{net.inputs[0].name: x.shape}]:
                return print(f"    batch {batch}: not timed, since the model runs its pictures apart")
            error = np.linalg.norm(only(timed.run(feeds := {net.inputs[0].name: x})) - y) / np.linalg.norm(y)
            seconds = program_for(timed, feeds).gpu_seconds(feeds, 100)
        figures = f"{seconds * 1e3:.3f} ms, {batch / seconds:,.0f} a second; outputs off by {error:.2%}"
        print(f"    batch {batch}, {'tuned' if tune else 'untuned'}: {figures}", flush=True)


def measure(task, given):
    samples, inputs = ([task.prepare(path) for path in paths] for paths in (task.calibration, task.judged))
    exact = None
    for way in "fp32", *given.only:
        start = time.perf_counter()
        if way in THEIRS:
            outputs = list(map(theirs(task.model, samples, *THEIRS[way]), inputs))
        else:
            net = ours(task.model, samples, way, given.device)
            outputs = [only(net.run(x)) for x in inputs]
        exact = exact or outputs
        scores = ", ".join(f"{name} {100 * value:.1f}" for name, value in task.score(outputs, exact).items())
        error = np.linalg.norm(np.subtract(outputs, exact)) / np.linalg.norm(exact)
        print(f"  {way}: {scores}; outputs off by {error:.2%} ({time.perf_counter() - start:.0f} s)", flush=True)
        if given.time and way not in ("fp32", *THEIRS):
            print_times(task.model, net, inputs, exact, given)


TASKS = {"resnet50": ImageNet, "yolox_nano": yolox_nano, "FastestDet": FastestDet}

if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m benchmarks.accuracy", description=__doc__.splitlines()[0])
    parser.add_argument("sets", type=Path, help="the folder that holds the two repositories")
    parser.add_argument("models", nargs="*", default=list(TASKS))
    parser.add_argument("--data", type=Path, default=Path("../shared/data"))
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--only", nargs="*", default=WAYS, choices=("fp16", *WAYS))
    parser.add_argument("--time", nargs="*", type=int, default=[], metavar="BATCH", help="time weldnn on the GPU too")
    parser.add_argument("--untuned", action="store_true", help="time no tuned plans")
    given = parser.parse_args()
    logging.disable(logging.WARNING)  # onnxruntime advises to fold the batch norms, which are folded.
    for name in given.models:
        print(name, flush=True)
        measure(TASKS[name](given), given)
