"""The names under which engines save operators and other records. Nothing else can be made from a file.

A saved name never changes, and is not a path: when a class moves, only the module in its row does.
"""

import functools
import importlib
from collections.abc import Callable
from typing import Any

# The start of the saved name, the module, and each class: `Name`, or `SavedName=Name` once it has been renamed.
_ROWS = (
    ("formats.caffe.composites", "formats.caffe.composites", "Crop Interp Mirrored PickRows Pooling"),
    ("formats.caffe.composites", "graph.ops.columns", "Columns"),
    ("formats.caffe.composites", "formats.caffe.composites", "PyramidPooling ReshapeAxes Rows ShuffleChannels"),
    ("formats.caffe.composites", "formats.caffe.composites", "SliceAt TileAxis Unpooling WholePlanePooling"),
    ("formats.caffe.regions", "formats.caffe.regions", "PositionSensitivePool Proposals"),
    ("formats.darknet.ops", "formats.darknet.ops", "DecodeBoxes Gate GroupSoftmax Reorg Residual SuppressScores"),
    ("formats.darknet.ops", "formats.darknet.ops", "CentreCrop LocallyConnected"),
    ("formats.darknet.ops", "formats.darknet.ops", "DecodeGaussianBoxes DecodeGridBoxes DecodeTreeBoxes"),
    ("formats.darknet.tree", "formats.darknet.tree", "TreeSoftmax"),
    ("formats.onnx.body", "graph.ops.control", "Body Extend ForEach If Loop Stack Step"),
    ("formats.onnx.table", "formats.onnx.table", "Operator"),
    ("formats.tensorflow.table", "formats.tensorflow.table", "Operator"),
    ("graph.op", "graph.op", "Composite Op Primitive"),
    ("graph.ops.attention", "graph.ops.attention", "Attention"),
    ("graph.ops.conv", "graph.ops.conv", "Conv ConvTranspose Linear MatMul"),
    ("graph.custom", "graph.custom", "Defined"),
    ("graph.ops.detection", "graph.ops.detection", "Suppress TopK"),
    ("graph.ops.fused", "graph.ops.fused", "ConvSum Fused Moments Narrow Step"),
    ("graph.ops.index", "graph.ops.index", "CumSum Gather OnAxis Scatter SortedScatter TruePositions"),
    ("graph.ops.layout", "graph.ops.layout", "MoveChannels"),
    ("graph.ops.pointwise", "graph.ops.pointwise", "BatchNorm Cast ChannelAffine Eltwise Literal Map Shortcut"),
    ("graph.ops.pool", "graph.ops.pool", "AveragePool GlobalPool MaxPool MaxUnpool Pool UnpoolLike"),
    ("graph.ops.quantize", "graph.ops.quantize", "Dequantize Quantize Saturate"),
    ("graph.ops.recurrent", "graph.ops.recurrent", "Recurrent"),
    ("graph.ops.reduce", "graph.ops.reduce", "AlongAxes GroupNorm MVN Normalize Reduce Reduction Softmax"),
    ("graph.ops.reduce", "graph.ops.reduce", "NormalizingFactor SoftmaxMean"),
    ("graph.ops.regions", "graph.ops.regions", "CropAndResize FromBoxes RoiAlign RoiPool"),
    ("graph.ops.resample", "graph.ops.resample", "Interpolate Resize Take"),
    ("graph.ops.response", "graph.ops.response", "LocalResponse UnitLength"),
    ("graph.ops.shape", "graph.ops.shape", "Concat Expand Flatten Pad Repeat Reshape Slice Split Transpose View"),
    ("graph.ops.ssd", "graph.ops.ssd", "DetectionOutput PriorBox"),
    ("graph.types", "graph.types", "TensorSpec"),
    ("graph.window", "graph.window", "Window"),
    ("plan.kernel", "plan.kernel", "Binary Fixed Generated Group Kernel Variable"),
    ("plan.plan", "plan.plan", "Buffer Descriptor FaultFlag Launch Plan Pointer Port Scalar ScheduleFlags"),
    ("graph.ops.heads", "graph.ops.heads", "Paste"),
    ("vision._labelling", "graph.ops.heads", "BestClasses ClassOfPixel"),
)

_PLACES = {
    f"{prefix}.{entry.split('=')[0]}": (f"weldnn.{module}", entry.split("=")[-1])
    for prefix, module, entries in _ROWS
    for entry in entries.split()
}
_NAMES = {place: name for name, place in _PLACES.items()}

MIGRATIONS: dict[str, Callable[[dict[str, Any]], tuple[str, dict[str, Any]]]] = {}
"""For a saved name whose fields have changed: today's name and fields. A new field with a default needs no entry."""


def name_of(kind: type) -> str | None:
    return _NAMES.get((kind.__module__, kind.__qualname__))


def make(name: str, fields: dict[str, Any]) -> Any:
    """A class's module is imported only now, so an engine's plans load without the readers of its graph."""
    name, fields = MIGRATIONS[name](fields) if name in MIGRATIONS else (name, fields)
    if name not in _PLACES:
        raise ValueError(f"it holds a {name!r}, which this weldnn does not have; a later one may")
    return _class(*_PLACES[name])(**fields)


@functools.cache
def _class(module: str, name: str) -> type:
    return getattr(importlib.import_module(module), name)
