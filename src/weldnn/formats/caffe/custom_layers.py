"""A layer of a type that the user has defined."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from weldnn.formats import custom
from weldnn.formats.caffe.context import MANY, Context, LayerType
from weldnn.formats.caffe.text import Block
from weldnn.graph.core import Value


def layer_type(layer: Block) -> LayerType:
    """As in OpenCV, its attributes are the fields of all its blocks of options, whatever those are called."""
    blocks = dict.fromkeys(field.name for field in layer.fields if field.name.endswith("_param"))
    layer.ignore(*blocks)
    found = defaultdict(list)
    for name, value in _leaves(Block(layer.line, [field for field in layer.fields if field.name in blocks])):
        found[name].append(value)
    attributes = {name: values[0] if len(values) == 1 else values for name, values in found.items()}

    def translate(c: Context, options: Block) -> tuple[Value, ...]:
        c.blobs += c.stored.arrays if c.stored else ()
        return custom.add(c.b, c.type, [*c.inputs, *c.blobs], attributes, c.tops)

    return LayerType(translate, (), (0, MANY))


def _leaves(block: Block) -> Iterator[tuple[str, Any]]:
    for field in block.fields:
        if not isinstance(field.value, Block):
            yield field.name, field.value if field.quoted else custom.literal(field.value)
        elif not field.name.endswith("filler"):
            yield from _leaves(field.value)
