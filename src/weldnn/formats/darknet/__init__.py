"""Darknet's .cfg and .weights files, the original's and AlexeyAB's."""

import contextlib
from collections.abc import Mapping, Sequence

from weldnn.errors import ModelError
from weldnn.formats import custom
from weldnn.formats.darknet.cfg import LARGEST, Section, parse
from weldnn.formats.darknet.network import Network
from weldnn.formats.darknet.options import harmless
from weldnn.formats.darknet.sections import READERS
from weldnn.formats.darknet.seeded import SeededWeights
from weldnn.formats.darknet.weights import Weights, WeightsFile
from weldnn.formats.layer import Layer
from weldnn.formats.source import Source
from weldnn.graph.builder import check_node_count
from weldnn.graph.core import Graph, Value, suggestion
from weldnn.graph.types import Array, require

Blobs = Mapping[str, Sequence[Array]]
_RECURRENT = "conv_lstm", "crnn", "gru", "history", "lstm", "rnn"


def read(definition: Source, weights: Source | str | None, blobs: Blobs | None = None) -> Graph:
    """`weights` is a file, "random" or None. `blobs` replaces the weights of the layers that it names."""
    net = _network(definition, weights, blobs or {})
    if net.unweighted:
        raise ModelError(
            f"{definition.name}: layer '{net.unweighted[0]}' has no weights; "
            'give the .weights file, or weights="random" for seeded random ones'
        )
    return net.graph()


def layers(definition: Source, weights: Source | str | None) -> list[Layer]:
    """The layers as OpenCV lists them. Without weights they have no blobs."""
    return _network(definition, weights, {}).layers


def _network(definition: Source, weights: Source | str | None, blobs: Blobs) -> Network:
    sections = parse(definition)
    check_node_count(len(sections) - 1, definition.name)
    if not isinstance(weights, Source):
        return _build(sections, SeededWeights() if weights else Weights(), blobs)
    try:
        return _build(sections, WeightsFile(weights, definition.name), blobs)
    except ModelError as error:
        misfit = error
    _build(sections, Weights(), {})  # A mistake in the cfg also makes the weights misfit, and is the real cause.
    if any(section.kind == "batchnorm" for section in sections):
        with contextlib.suppress(ModelError):  # Only the file's length tells the two Darknets apart.
            return _build(sections, WeightsFile(weights, definition.name), blobs, original=True)
    raise misfit


def _build(sections: list[Section], weights: Weights, blobs: Blobs, original: bool = False) -> Network:
    for section in (section for section in sections if section.kind in _RECURRENT):
        raise section.error("recurrent layers are not supported: they keep a state from one call to the next")
    net = Network(sections, weights, blobs, original)
    for section in net.sections:
        if section.kind not in READERS and not custom.has(section.kind):
            raise section.error(f"this kind of layer is not supported{suggestion(section.kind, READERS)}")
        reader = _custom if custom.has(section.kind) else READERS[section.kind]
        with section.reading(harmless(reader.__name__)):
            section.refuse("dontload", "dontloadscales", "numload")
            output = reader(net, section)
            shape = net.shape(output)
            require(len(shape) == 3 or max(shape) <= LARGEST, f"its output of shape {shape} is too large")
        net.results.append((net.layers[-1].name, output))
    weights.finish()
    return net


def _custom(net: Network, section: Section) -> Value:
    """The user's layer reads the one before it, and those in `from`. It takes nothing from the weights."""
    inputs = [net.previous(), *(net.earlier("from") if "from" in section.options else ())]
    words = {key: (section.text(key) or "").split(",") for key in section.options if key != "from"}
    values = {key: [custom.literal(word.strip()) for word in listed] for key, listed in words.items()}
    attributes = {key: listed[0] if len(listed) == 1 else listed for key, listed in values.items()}
    with net.layer(f"{section.kind}_{net.index}", section.kind):
        return net.output(*custom.add(net.b, section.kind, inputs, attributes, 1))
