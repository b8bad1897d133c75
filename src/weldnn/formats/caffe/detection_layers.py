"""The layers of SSD and of region-based detectors."""

from weldnn.formats.caffe.context import Context, layer_type
from weldnn.formats.caffe.text import Block
from weldnn.graph.core import Value
from weldnn.graph.ops.regions import CropAndResize, RoiPool
from weldnn.graph.ops.ssd import DetectionOutput, PriorBox
from weldnn.graph.types import require

_CODINGS = {"CORNER": 1, "CENTER_SIZE": 2, "CORNER_SIZE": 3}
_MAX_CELLS = 1 << 12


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


@layer_type("DetectionOutput", "detection_output_param", bottoms=3)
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
    )
    require(options.flag("normalized_bbox", True), "boxes in pixels (normalized_bbox: false) are not supported")
    return layer.b.apply(op, *layer.inputs)


@layer_type("ROIPooling", "roi_pooling_param", bottoms=2)
def roi_pooling(layer: Context, options: Block) -> Value:
    height, width = (options.integer(name, least=1, most=_MAX_CELLS) for name in ("pooled_h", "pooled_w"))
    op = RoiPool((height, width), options.number("spatial_scale", 1.0, positive=True))
    return layer.b.apply(op, layer.x, layer.b.reshape(layer.inputs[1], (-1, 5)))


@layer_type("CropAndResize", "crop_and_resize_param", bottoms=2)
def crop_and_resize(layer: Context, options: Block) -> Value:
    """The boxes are rows as DetectionOutput gives them."""
    b = layer.b
    height, width = (options.integer(name, least=1, most=_MAX_CELLS) for name in ("height", "width"))
    return b.apply(CropAndResize((height, width)), layer.x, b.reshape(layer.inputs[1], (-1, 7)))
