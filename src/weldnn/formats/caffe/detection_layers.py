"""The layers of SSD and of region-based detectors."""

import math
import re
from collections.abc import Sequence

from weldnn.formats.caffe.context import Context, layer_type
from weldnn.formats.caffe.regions import PositionSensitivePool, Proposals
from weldnn.formats.caffe.text import Block
from weldnn.graph.core import Value
from weldnn.graph.ops.regions import CropAndResize, RoiPool
from weldnn.graph.ops.ssd import DetectionOutput, PriorBox
from weldnn.graph.types import Unsupported, require

_CODINGS = {"CORNER": 1, "CENTER_SIZE": 2, "CORNER_SIZE": 3}
_MAX_CELLS = 1 << 12
_RATIOS, _SCALES = [0.5, 1.0, 2.0], [8.0, 16.0, 32.0]


def _height_and_width(options: Block, both: str, stem: str) -> tuple[float, float]:
    """Zero where the layer is to work them out."""
    default = options.number(both, 0.0)
    sizes = options.number(f"{stem}_h", default), options.number(f"{stem}_w", default)
    require(min(sizes) >= 0, f"{both} must not be negative")
    return sizes if all(sizes) else (0.0, 0.0)


@layer_type("PriorBox", "prior_box_param", bottoms=2)
def prior_box(layer: Context, options: Block) -> Value:
    smallest, largest = options.numbers("min_size", positive=True), options.numbers("max_size", positive=True)
    variances, flip = options.numbers("variance", positive=True) or [0.1], options.flag("flip", True)
    ratios = [1.0]
    for ratio in options.numbers("aspect_ratio", positive=True):
        if all(abs(ratio - known) >= 1e-6 for known in ratios):
            ratios += [ratio, 1 / ratio] if flip else [ratio]
    image, steps = _height_and_width(options, "img_size", "img"), _height_and_width(options, "step", "step")
    offset, clip = options.number("offset", 0.5), options.flag("clip", False)
    require(smallest, "min_size is missing")
    require(len(largest) in (0, len(smallest)), "it needs one max_size for each min_size, or none")
    require(len(variances) in (1, 4), f"it takes 1 or 4 variances, not {len(variances)}")
    sizes = []
    for index, side in enumerate(smallest):
        sizes.append((side, side))
        if largest:
            require(largest[index] > side, f"max_size {largest[index]:g} must be above min_size {side:g}")
            sizes.append(((side * largest[index]) ** 0.5,) * 2)
        sizes += [(side * ratio**0.5, side / ratio**0.5) for ratio in ratios[1:]]
    return layer.b.apply(PriorBox(tuple(sizes), tuple(variances), image, steps, offset, clip), *layer.inputs)


@layer_type("DetectionOutput", "detection_output_param", bottoms=(3, 4))
def detection_output(layer: Context, options: Block) -> Value:
    options.ignore("save_output_param", "visualize", "visualize_threshold", "save_file")
    nms = options.block("nms_param")
    top_k, keep = nms.integer("top_k", -1), options.integer("keep_top_k", -1, most=1 << 24)
    op = DetectionOutput(
        classes=options.integer("num_classes", least=1),
        background=options.integer("background_label_id", 0),
        shared_boxes=options.flag("share_location", True),
        coding=options.choice("code_type", _CODINGS, "CORNER").lower(),
        use_variances=not options.flag("variance_encoded_in_target", False),
        clip=options.flag("clip", False),
        threshold=options.number("confidence_threshold", float("-inf")),
        overlap=nms.number("nms_threshold", 0.3),
        eta=nms.number("eta", 1.0),
        candidates=top_k if top_k >= 0 else None,
        keep=keep if keep >= 0 else None,
        pixels=not options.flag("normalized_bbox", True),
    )
    needs_picture = op.pixels and op.clip
    require(len(layer.inputs) == 3 or op.pixels, "it takes a fourth bottom only with normalized_bbox: false")
    require(
        len(layer.inputs) == 4 or not needs_picture, "to clip boxes in pixels it needs the picture as a fourth bottom"
    )
    return layer.b.apply(op, *layer.inputs)


@layer_type("ROIPooling", "roi_pooling_param", bottoms=2)
def roi_pooling(layer: Context, options: Block) -> Value:
    height, width = (options.integer(name, least=1, most=_MAX_CELLS) for name in ("pooled_h", "pooled_w"))
    op = RoiPool((height, width), options.number("spatial_scale", 1.0, positive=True))
    return layer.b.apply(op, layer.x, layer.b.reshape(layer.inputs[1], (-1, 5)))


@layer_type("PSROIPooling", "psroi_pooling_param", bottoms=2)
def position_sensitive_pooling(layer: Context, options: Block) -> Value:
    channels, side = options.integer("output_dim", least=1), options.integer("group_size", least=1, most=_MAX_CELLS)
    op = PositionSensitivePool(channels, side, options.number("spatial_scale", positive=True))
    return layer.b.apply(op, layer.x, layer.b.reshape(layer.inputs[1], (-1, 5)))


def _anchors(base: int, ratios: Sequence[float], scales: Sequence[float]) -> tuple[tuple[float, float], ...]:
    widths = [math.floor(base / math.sqrt(ratio) + 0.5) for ratio in ratios]
    return tuple(
        (w * s, math.floor(w * ratio + 0.5) * s) for w, ratio in zip(widths, ratios, strict=True) for s in scales
    )


def _proposals(layer: Context, op: Proposals) -> Sequence[Value]:
    return layer.b.apply_many(op, layer.inputs, 2)[: layer.tops]


@layer_type("Proposal", "proposal_param", bottoms=3)
def proposal(layer: Context, options: Block) -> Sequence[Value]:
    options.integer("min_size", 16)  # OpenCV, whose layer this is, drops no box for its size.
    base, stride = options.integer("base_size", 16, least=1), options.integer("feat_stride", 16, least=1)
    ratios, scales = (
        options.numbers("ratio", positive=True) or _RATIOS,
        options.numbers("scale", positive=True) or _SCALES,
    )
    counts = options.integer("pre_nms_topn", 6000, least=1), options.integer("post_nms_topn", 300, 1, 1 << 24)
    return _proposals(
        layer, Proposals(_anchors(base, ratios, scales), stride, base / 2, *counts, options.number("nms_thresh", 0.7))
    )


@layer_type("ProposalLayer", "python_param", bottoms=3)
def python_proposal(layer: Context, options: Block) -> Sequence[Value]:
    """py-faster-rcnn's Python layer. What the definition cannot say is as in that program's settings for testing."""
    options.ignore("module")
    text, number = re.sub(r"[\s'\"{}]|\\n", "", options.string("param_str")), r"[1-9]\d{0,4}"
    found = re.fullmatch(rf"feat_stride:({number})(?:,?scales:(?:!!python/tuple)?\[({number}(?:,{number})*)\])?", text)
    if not found:
        raise Unsupported("param_str must give 'feat_stride', and may then give 'scales'")
    scales = [float(scale) for scale in found[2].split(",")] if found[2] else _SCALES
    return _proposals(layer, Proposals(_anchors(16, _RATIOS, scales), int(found[1]), 8, 6000, 300, 0.7, least_size=16))


@layer_type("CropAndResize", "crop_and_resize_param", bottoms=2)
def crop_and_resize(layer: Context, options: Block) -> Value:
    """The boxes are rows as DetectionOutput gives them."""
    b = layer.b
    height, width = (options.integer(name, least=1, most=_MAX_CELLS) for name in ("height", "width"))
    return b.apply(CropAndResize((height, width)), layer.x, b.reshape(layer.inputs[1], (-1, 7)))
