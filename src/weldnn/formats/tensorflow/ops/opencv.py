"""The layers that OpenCV adds to TensorFlow's in a .pbtxt, and tensors as its scripts see them."""

import math
from typing import Literal

import numpy as np

from weldnn.formats.onnx.table import Floats
from weldnn.formats.tensorflow.table import Operator, converts, integers
from weldnn.graph.core import Value
from weldnn.graph.ops.layout import channels_first, channels_last
from weldnn.graph.ops.response import UnitLength
from weldnn.graph.ops.ssd import DetectionOutput, PriorBox
from weldnn.graph.trace import Tracer
from weldnn.graph.types import require

converts("Flatten")(lambda b, x: b.flatten(x))
converts("L2Normalize")(lambda b, x, axes: b.apply(UnitLength(tuple(integers(b, axes)), 1e-10), x))
converts("ToBlob")(lambda b, x: channels_first(x) if x.rank in (4, 5) else x)
converts("FromBlob")(lambda b, x: channels_last(x) if x.rank in (4, 5) else x)


@converts("SwapPairs")
def swap_pairs(b: Tracer, x: Value) -> Value:
    """Along the last axis, y and x change places."""
    return b.reshape(b.slice(b.reshape(x, (-1, 2)), 1, None, None, -1), x.shape)


@converts("PriorBox")
def prior_box(
    b: Tracer,
    features: Value,
    image: Value,
    *,
    width: Floats = (),
    height: Floats = (),
    min_size: float = 0,
    max_size: float = 0,
    aspect_ratio: Floats = (),
    flip: bool = True,
    clip: bool = True,
    offset: float = 0.5,
    step: float = 0,
    variance: Floats = (0.1,),
) -> Value:
    sizes, ratios = list(zip(width, height, strict=True)), [1.0]
    require(min((1, *aspect_ratio)) > 0 and (sizes or min_size > 0), "it needs a positive min_size, or widths")
    for ratio in aspect_ratio:
        if all(abs(ratio - known) >= 1e-6 for known in ratios):
            ratios += [ratio, 1 / ratio] if flip else [ratio]
    if not sizes:
        sizes = [(min_size * ratio**0.5, min_size / ratio**0.5) for ratio in ratios]
        sizes[1:1] = [((side := math.sqrt(min_size * max_size)), side)] if max_size > 0 else []
    op = PriorBox(tuple(sizes), variance, (0, 0), (step, step), offset, clip)
    return b.apply(op, channels_first(features), channels_first(image))


@converts("DetectionOutput")
def detection_output(
    b: Tracer,
    offsets: Value,
    scores: Value,
    priors: Value,
    *,
    num_classes: int,
    share_location: bool,
    background_label_id: int,
    nms_threshold: float,
    keep_top_k: int,
    code_type: Literal["CORNER", "CENTER_SIZE"] = "CORNER",
    top_k: int = -1,
    confidence_threshold: float = 0.0,
    variance_encoded_in_target: bool = False,
    loc_pred_transposed: bool = False,
    clip: bool = False,
    group_by_classes: bool = True,
) -> Value:
    require(num_classes > 0 and keep_top_k <= 1 << 24, f"cannot keep {keep_top_k} boxes of {num_classes} classes")
    op = DetectionOutput(
        classes=num_classes,
        background=background_label_id,
        shared_boxes=share_location,
        coding=code_type.lower(),
        use_variances=not variance_encoded_in_target,
        clip=clip,
        threshold=confidence_threshold,
        overlap=nms_threshold,
        candidates=top_k if top_k > 0 else None,
        keep=keep_top_k if keep_top_k >= 0 else None,
    )
    return b.apply(
        op, b.apply(Operator("SwapPairs", (), 1), offsets) if loc_pred_transposed else offsets, scores, priors
    )


@converts("DetectionRows")
def detection_rows(
    b: Tracer,
    offsets: Value,
    scores: Value,
    anchors: Value,
    *,
    most: int,
    threshold: float,
    overlap: float,
    scales: Floats,
) -> Value:
    """What OpenCV makes of TFLite_Detection_PostProcess: a DetectionOutput with a class for every score."""
    middle, extent = b.split(swap_pairs(b, anchors), 2, 1)
    corners = b.concat([middle - extent * 0.5, middle + extent * 0.5], 1)
    variances = b.constant(np.broadcast_to(np.reciprocal(scales), corners.shape))
    priors = b.reshape(b.concat([corners, variances], 0), (1, 2, -1))
    op = DetectionOutput(scores.shape[2], -1, threshold=threshold, overlap=overlap, candidates=most, keep=most)
    return b.apply(op, swap_pairs(b, b.slice(offsets, 2, 0, 4)), scores, priors)
