"""Writes small GraphDefs."""

import numpy as np
from google.protobuf import text_format

from weldnn.formats.tensorflow.protos import graph_message

TYPES = {"float32": 1, "int32": 3, "uint8": 4, "bool": 10}
WINDOW = {"strides": [1, 1, 1, 1], "padding": "SAME"}


def _assign(target, value):
    if isinstance(value, np.ndarray):
        target.tensor.dtype, target.tensor.tensor_content = TYPES[value.dtype.name], value.tobytes()
        for size in value.shape:
            target.tensor.tensor_shape.dim.add(size=size)
    elif isinstance(value, np.dtype):
        target.type = TYPES[value.name]
    elif isinstance(value, tuple):
        for size in value:
            target.shape.dim.add(size=size)
    elif isinstance(value, list):
        target.list.i.extend(value)
    elif isinstance(value, str):
        target.s = value.encode()
    else:
        setattr(target, type(value).__name__[0], value)


class Draft:
    def __init__(self):
        self.graph = graph_message()()

    def node(self, name, op, *inputs, **attributes):
        """An array among the inputs becomes a constant. A tuple is a shape."""
        names = [x if isinstance(x, str) else self.node(f"{name}/{i}", "Const", value=x) for i, x in enumerate(inputs)]
        node = self.graph.node.add(name=name.encode(), op=op.encode(), input=[x.encode() for x in names])
        for key, value in attributes.items():
            _assign(node.attr.add(key=key.encode()).value, value)
        return name

    def input(self, shape, name="x", dtype=np.float32):
        return self.node(name, "Placeholder", shape=shape, dtype=np.dtype(dtype))

    def file(self):
        return self.graph.SerializeToString()

    def text(self):
        return text_format.MessageToBytes(self.graph)


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32) / 2


def ssd():
    """A frozen graph with a loop, and the text graph that OpenCV's scripts would write for it."""
    frozen, text = Draft(), Draft()
    weights = {
        "w": normal(3, 3, 3, 8) / 99,
        "boxes/w": normal(1, 1, 8, 8),
        "boxes/b": normal(8),
        "scores/w": normal(1, 1, 8, 6),
    }
    weights |= {"rates": np.int32([2, 2]), "pads": np.int32([[2, 2], [2, 2]]), "ones": np.ones(8, np.float32)}
    for name, array in weights.items():
        frozen.node(name, "Const", value=array)
    frozen.node("loop", "Enter", frozen.input((-1, -1, -1, 3), "image", np.uint8))
    spread = text.node("spread", "SpaceToBatchND", text.input((1, 99, 99, 3), "image", np.uint8), "rates", "pads")
    x = text.node("conv", "Conv2D", spread, "w", **WINDOW | {"padding": "VALID"})
    x = text.node(
        "norm",
        "FusedBatchNorm",
        text.node("gather", "BatchToSpaceND", x),
        "ones",
        *["boxes/b"] * 2,
        "ones",
        epsilon=0.001,
    )
    boxes = text.node("boxes", "Conv2D", x, "boxes/w", loc_pred_transposed=True, **WINDOW)
    boxes = text.node("boxes/flat", "Flatten", text.node("boxes/add", "BiasAdd", boxes, "boxes/b"))
    scores = text.node("scores/flat", "Flatten", text.node("scores", "Conv2D", x, "scores/w", **WINDOW))
    scores = text.node("sigmoid", "Sigmoid", text.node("rows", "Reshape", scores, np.int32([0, -1, 3])))
    sizes = {"width": np.float32([3, 2]), "height": np.float32([2, 4]), "variance": np.float32([0.1, 0.1, 0.2, 0.2])}
    priors = text.node("priors", "PriorBox", x, "image", flip=False, clip=False, **sizes)
    settings = {"num_classes": 3, "share_location": True, "background_label_id": 0, "code_type": "CENTER_SIZE"}
    settings |= {"nms_threshold": 0.5, "top_k": 20, "keep_top_k": 10, "confidence_threshold": 0.1}
    text.node("detection_out", "DetectionOutput", boxes, text.node("all", "Flatten", scores), priors, **settings)
    return frozen.file(), text.text()
