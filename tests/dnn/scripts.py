"""Scripts as people write them for `cv2.dnn`. Each takes the module, the data folder and a target."""

import numpy as np
from onnx import TensorProto, helper, numpy_helper
from PIL import Image

from tests.formats.darknet.files import cfg, noise, seeded_weights


def imread(data, name, mode="RGB"):
    picture = np.asarray(Image.open(data / "images" / name).convert(mode))
    return np.ascontiguousarray(picture[..., ::-1] if mode == "RGB" else picture)


def files(data, name):
    format, extensions = (
        ("darknet", (".cfg", ".weights")) if "yolo" in name else ("caffe", (".prototxt", ".caffemodel"))
    )
    return [str(data / "trained" / format / (name + extension)) for extension in extensions]


def placed(dnn, net, target):
    net.setPreferableBackend(dnn.DNN_BACKEND_OPENCV if target == dnn.DNN_TARGET_CPU else dnn.DNN_BACKEND_CUDA)
    net.setPreferableTarget(target)
    return net


def suppress(dnn, rows, frame):
    height, width = frame.shape[:2]
    boxes, confidences, classes = [], [], []
    for row in rows:
        scores = row[5:]
        if scores.max() > 0.4:
            x, y, w, h = row[:4] * [width, height, width, height]
            boxes.append([int(x - w / 2), int(y - h / 2), int(w), int(h)])
            confidences.append(float(scores.max()))
            classes.append(int(np.argmax(scores)))
    return [(classes[i], confidences[i], np.array(boxes[i])) for i in dnn.NMSBoxes(boxes, confidences, 0.4, 0.45)]


def yolo(dnn, data, target):
    net = placed(dnn, dnn.readNetFromDarknet(*files(data, "yolo-fastest-1.1")), target)
    layers = net.getLayerNames()
    names = [layers[i - 1] for i in net.getUnconnectedOutLayers()]
    frames, found = [imread(data, "dog.jpg"), imread(data, "person.jpg")], []
    for size in (320, 320), (416, 256):
        net.setInput(dnn.blobFromImage(frames[0], 1 / 255.0, size, swapRB=True, crop=False))
        outs = net.forward(names)
        found.append((type(outs), [out.shape for out in outs], suppress(dnn, np.vstack(outs), frames[0])))
    net.setInput(dnn.blobFromImages(frames, 1 / 255.0, (320, 320), swapRB=True))
    outs = net.forward(net.getUnconnectedOutLayersNames())
    found += [suppress(dnn, np.vstack([out[i] for out in outs]), frame) for i, frame in enumerate(frames)]
    return names, found, [out.shape for out in outs]


def yolo_model(dnn, data, target):
    config, weights = files(data, "yolo-fastest-1.1")
    model = dnn.DetectionModel(placed(dnn, dnn.readNet(weights, config), target))
    model.setInputParams(size=(320, 320), scale=1 / 255, swapRB=True)
    frame = imread(data, "dog.jpg")
    found = [model.detect(frame, 0.4, 0.45), model.detect(frame, confThreshold=0.6), model.detect(frame, 0.999)]
    model.setNmsAcrossClasses(True)
    return found, model.detect(frame, 0.4, nmsThreshold=0.45)


def region(dnn, data, target):
    """OpenCV suppresses boxes inside YOLOv2's layer, until a DetectionModel takes the network."""
    text = cfg(
        "[convolutional] filters=16 size=1 activation=linear "
        "[region] classes=3 num=2 anchors=3,2,2,4 softmax=1 thresh=.2"
    )
    buffers = (np.frombuffer(content, np.uint8) for content in (text, seeded_weights(text)))
    net, frame = placed(dnn, dnn.readNetFromDarknet(*buffers), target), imread(data, "dog.jpg")
    net.setInput(dnn.blobFromImage(frame, 1 / 255, (8, 6)))
    suppressed = net.forward()
    (rows,) = dnn.DetectionModel(net).setInputScale(1 / 255).predict(frame)
    assert 0 < np.count_nonzero(suppressed[:, 5:]) < np.count_nonzero(rows[:, 5:])
    return suppressed, rows, net.getUnconnectedOutLayersNames()


def ssd(dnn, data, target):
    net = placed(dnn, dnn.readNetFromCaffe(*files(data, "wechat-qr-detect")), target)
    frame = imread(data, "chelsea_qr.png", "L")
    net.setInput(dnn.blobFromImage(frame, 1 / 255, (384, 384)))
    detections = net.forward()
    model = dnn.DetectionModel(net)
    model.setInputScale(1 / 255)
    return detections.shape, detections[0, 0][detections[0, 0, :, 2] > 0.5], model.detect(frame)


def mtcnn_pyramid(dnn, data, target):
    net = placed(dnn, dnn.readNet(*files(data, "mtcnn-det1")), target)
    frame, levels = imread(data, "astronaut.png").transpose(1, 0, 2).copy(), []
    for side in 96, 68, 48, 34, 68:
        net.setInput(dnn.blobFromImage(frame, 1 / 128, (side, side + 3), (127.5, 127.5, 127.5), True), "data")
        offsets, faces = net.forward(["conv4-2", "prob1"])
        levels.append((offsets, faces, np.argwhere(faces[0, 1] > 0.9).tolist()))
    assert any(level[2] for level in levels)
    return levels


def classifier(dnn, data, target):
    net = placed(dnn, dnn.readNetFromCaffe(*files(data, "mtcnn-det2")), target)
    model = dnn.ClassificationModel(net)
    model.setInputMean((127.5, 127.5, 127.5)).setInputScale(1 / 128).setInputSwapRB(True).setOutputNames(["prob1"])
    frame = imread(data, "astronaut.png").transpose(1, 0, 2)
    face, suit = frame[168:283, 65:180].copy(), frame[168:283, 300:415].copy()
    found = [model.classify(face), model.classify(suit)]
    assert [label for label, _ in found] == [1, 0]
    model.setOutputNames(["conv5-1"])
    model.setEnableSoftmaxPostProcessing(True)
    return found, model.classify(face), net.forward()


def dense_onnx():
    """Five planes of scores at the input's size, which is declared as 32 x 24."""
    nodes = [helper.make_node("Conv", ["x", "w"], ["c"], pads=[1] * 4), helper.make_node("Relu", ["c"], ["y"])]
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, (1, n, 24, 32)) for name, n in [("x", 3), ("y", 5)])
    graph = helper.make_graph(nodes, "dense", [x], [y], [numpy_helper.from_array(noise(5, 3, 3, 3), "w")])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 13)], ir_version=8)
    return np.frombuffer(model.SerializeToString(), np.uint8)


def segmenter(dnn, data, target):
    model = dnn.SegmentationModel(placed(dnn, dnn.readNetFromONNX(dense_onnx()), target))
    model.setInputMean((110, 110, 110)).setInputScale(1 / 64)
    masks = [model.segment(imread(data, "chelsea.png"))]
    model.setInputSize(20, 16).setInputCrop(True)
    masks.append(model.segment(imread(data, "chelsea.png")))
    assert len(np.unique(masks[0])) > 2
    return [(mask.dtype, mask.tolist()) for mask in masks]


def keypoints(dnn, data, target):
    model = dnn.KeypointsModel(placed(dnn, dnn.readNetFromONNX(dense_onnx()), target))
    model.setInputParams(1 / 64, (32, 24), (110, 110, 110))
    return model.estimate(imread(data, "dog.jpg")), model.estimate(imread(data, "dog.jpg"), 1000)


def face_onnx(dnn, data, target):
    path = str(data / "trained" / "onnx" / "ultraface-RFB-320.onnx")
    # OpenCV 4.14 gives wrong boxes when one network of this file is asked for other outputs than the first time.
    net, fresh = (placed(dnn, dnn.readNet(path), target) for _ in range(2))
    blob = dnn.blobFromImage(imread(data, "astronaut.png"), 1 / 128, (320, 240), (127, 127, 127), True)
    net.setInput(blob)
    fresh.setInput(blob)
    names, layers = net.getUnconnectedOutLayersNames(), net.getLayerNames()
    return names, [layers[i - 1] for i in net.getUnconnectedOutLayers()], net.forward(names), fresh.forward()


COLOURS = b"""
input: "data"
input_shape { dim: 1 dim: 3 dim: 8 dim: 8 }
layer { name: "mix" type: "Convolution" bottom: "data" top: "mix"
        convolution_param { num_output: 2 kernel_size: 1 bias_term: false } }
layer { name: "relu" type: "ReLU" bottom: "mix" top: "mix" }
"""


def assigned_blobs(dnn, data, target):
    """The way that the well-known colourisation script supplies the weights that its file lacks."""
    net = placed(dnn, dnn.readNetFromCaffe(np.frombuffer(COLOURS, np.uint8)), target)
    net.getLayer(net.getLayerId("mix")).blobs = [noise(2, 3, 1, 1)]
    net.setInput(dnn.blobFromImage(imread(data, "dog.jpg"), size=(8, 8), ddepth=0), "", 1 / 50, (100, 110, 120))
    return net.forward(), net.getLayer("mix").blobs, net.getUnconnectedOutLayersNames()


SCRIPTS = [yolo, yolo_model, region, ssd, mtcnn_pyramid, classifier, segmenter, keypoints, face_onnx, assigned_blobs]
