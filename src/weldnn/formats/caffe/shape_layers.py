"""Layers that rearrange or pick elements."""

from collections.abc import Sequence

import numpy as np

from weldnn.formats.caffe import composites, definition
from weldnn.formats.caffe.context import MANY, Context, layer_type
from weldnn.formats.caffe.text import Block
from weldnn.graph.core import Value
from weldnn.graph.ops.detection import TopK
from weldnn.graph.types import MAX_RANK, require


@layer_type("Split")
def split(layer: Context, options: Block) -> list[Value]:
    return [layer.x] * layer.tops


@layer_type("Silence", bottoms=(1, MANY))
def silence(layer: Context, options: Block) -> list[Value]:
    return []


@layer_type("Parameter", "parameter_param", bottoms=0)
def parameter(layer: Context, options: Block) -> Value:
    return layer.b.constant(layer.blob(next(iter(definition.shapes(options, "shape")), ()), reach=1))


@layer_type("Concat", "concat_param", bottoms=(1, MANY))
def concat(layer: Context, options: Block) -> Value:
    return layer.b.concat(layer.inputs, options.integer("axis", options.integer("concat_dim", 1)))


@layer_type("Slice", "slice_param")
def slice_(layer: Context, options: Block) -> Sequence[Value]:
    axis = layer.axis(options.integer("axis", options.integer("slice_dim", 1)))
    if points := tuple(options.integers("slice_point", least=1)):
        return layer.b.apply_many(composites.SliceAt(axis, points), [layer.x], len(points) + 1)
    return layer.b.split(layer.x, layer.tops, axis)


@layer_type("Flatten", "flatten_param")
def flatten(layer: Context, options: Block) -> Value:
    return layer.b.flatten(layer.x, options.integer("axis", 1), options.integer("end_axis", -1))


@layer_type("Reshape", "reshape_param")
def reshape(layer: Context, options: Block) -> Value:
    sizes, rank = tuple(options.block("shape").integers("dim", least=-1)), len(layer.shape)
    axis, count = options.integer("axis", 0), options.integer("num_axes", -1, least=-1)
    first = axis if axis >= 0 else rank + axis + 1
    end = rank if count < 0 else first + count
    require(0 <= first <= end <= rank, f"axis {axis} and num_axes {count} are outside its input {layer.shape}")
    require(rank - (end - first) + len(sizes) <= MAX_RANK, f"a shape may have at most {MAX_RANK} axes")
    return layer.b.apply(composites.ReshapeAxes(sizes, first, end), layer.x)


@layer_type("Permute", "permute_param")
def permute(layer: Context, options: Block) -> Value:
    order = options.integers("order")
    return layer.b.transpose(layer.x, order + [axis for axis in range(len(layer.shape)) if axis not in order])


@layer_type("Crop", "crop_param", bottoms=2)
def crop(layer: Context, options: Block) -> Value:
    count = len(layer.shape) - layer.axis(options.integer("axis", 2))
    offsets = tuple(options.integers("offset", least=0)) or (0,)
    require(len(offsets) in (1, count), f"it has {len(offsets)} offsets for {count} axes")
    return layer.b.apply(composites.Crop(offsets * (count // len(offsets))), *layer.inputs)


@layer_type("Tile", "tile_param")
def tile(layer: Context, options: Block) -> Value:
    return layer.b.apply(composites.TileAxis(options.integer("axis", 1), options.integer("tiles", least=1)), layer.x)


@layer_type("ShuffleChannel", "shuffle_channel_param")
def shuffle_channel(layer: Context, options: Block) -> Value:
    require(len(layer.shape) >= 2, f"its input {layer.shape} has no channels")
    return layer.b.apply(composites.ShuffleChannels(options.integer("group", 1, least=1)), layer.x)


@layer_type("BatchReindex", bottoms=2)
def batch_reindex(layer: Context, options: Block) -> Value:
    return layer.b.apply(composites.PickRows(), *layer.inputs)


@layer_type("Embed", "embed_param")
def embed(layer: Context, options: Block) -> Value:
    count, outputs = options.integer("input_dim", least=1), options.integer("num_output", least=1)
    has_bias = options.flag("bias_term", True)
    rows = layer.b.apply(composites.PickRows(), layer.blob((count, outputs), reach=1), layer.x)
    return layer.b.affine(rows, None, layer.bias((outputs,), has_bias), axis=-1)


@layer_type("ArgMax", "argmax_param")
def argmax(layer: Context, options: Block) -> Value:
    b, k, with_values = layer.b, options.integer("top_k", 1, least=1), options.flag("out_max_val", False)
    along_axis = options.has("axis")
    x, axis = (layer.x, options.integer("axis")) if along_axis else (b.flatten(layer.x), 1)
    # Among equal values Caffe takes the last, so the search runs backwards.
    values, from_end = b.apply_many(TopK(axis, k), [b.slice(x, axis, None, None, -1)], 2)
    positions = b.apply(composites.Mirrored(axis), b.cast(from_end, np.float32), x)
    if along_axis:
        return values if with_values else positions
    rows = composites.ReshapeAxes((0, 1, k, *[1] * (len(layer.shape) - 3)), 0, 2)
    return b.concat([b.apply(rows, y) for y in (positions, values)[: 1 + with_values]])
