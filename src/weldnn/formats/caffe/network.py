"""Wiring a definition's layers into a graph."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Literal

import numpy as np

from weldnn.errors import ModelError
from weldnn.formats import custom
from weldnn.formats.caffe import binary, custom_layers, definition, sizes, text
from weldnn.formats.caffe import detection_layers as detection_layers
from weldnn.formats.caffe import pointwise_layers as pointwise_layers
from weldnn.formats.caffe import shape_layers as shape_layers
from weldnn.formats.caffe import window_layers as window_layers
from weldnn.formats.caffe.context import LAYER_TYPES, MANY, Context, Stored
from weldnn.formats.caffe.definition import PHASES, Entry
from weldnn.formats.caffe.random_weights import RandomWeights
from weldnn.formats.caffe.text import Block, Misread
from weldnn.formats.layer import Layer
from weldnn.formats.source import Source
from weldnn.graph.builder import check_node_count
from weldnn.graph.core import Graph, Value, suggestion
from weldnn.graph.types import Array, Shape, Unsupported, require

Weights = Source | Literal["random"] | None

_TRAINING_FIELDS = ("param", "loss_weight", "propagate_down", "blobs_lr", "weight_decay", "blob_share_mode")
_TRAINING_OPTIONS = (
    *("engine", "filler", "weight_filler", "bias_filler", "scale_filler", "shift_filler", "slope_filler"),
    *("moving_average_fraction", "momentum", "decay", "stable_prod_grad", "force_nd_im2col"),
)
_SPATIAL_NAMES = {3: ("length",), 4: ("height", "width"), 5: ("depth", "height", "width")}


def read(definition: Source, weights: Weights, blobs: Mapping[str, Sequence[Array]] | None = None) -> Graph:
    """The network's graph. `blobs` supplies or replaces the weights of the layers that it names."""
    return _network(definition, weights, blobs or {}, must_run=True).graph


def layers(definition: Source, weights: Weights) -> list[Layer]:
    """The layers as OpenCV lists them. One whose weights are missing has no blobs."""
    return _network(definition, weights, {}, must_run=False).layers


def _network(source: Source, weights: Weights, given: Mapping[str, Sequence[Array]], must_run: bool) -> "_Network":
    """At the input size that the definition states, or if that will not do, at a guessed one."""
    stored = functools.cache(lambda: binary.read_blobs(weights) if isinstance(weights, Source) else {})
    attempt = functools.partial(_Network, source, weights, stored, given, must_run)
    first = attempt(None)
    if first.misfit is None:
        return first
    failures, is_open = [first.misfit], sizes.is_open(first.stated)
    for guess in sizes.guesses(first.stated, first.first_weights) if is_open or first.too_small else ():
        if (net := attempt(guess)).misfit is None:
            if first.stated is None and (flat := attempt(guess[:2])).misfit is None and str(flat) == str(net):
                name, spec = next(iter(net.graph.specs.items()))  # No layer depends on the number of axes.
                net.graph.specs[name] = replace(spec, shape=None)
            return net
        failures += [net.misfit] * is_open
    furthest = max(failures, key=lambda reason: reason.line)
    raise ModelError(f"{source.name}:{furthest.line}: {furthest}")


class _Network:
    """One reading of a definition. `guess` stands for the shape of its first input."""

    def __init__(
        self,
        source: Source,
        weights: Weights,
        stored: Callable[[], Mapping[str, Sequence[list[Array]]]],
        given: Mapping[str, Sequence[Array]],
        must_run: bool,
        guess: Shape | None,
    ) -> None:
        net = text.parse(source)
        self._source, self._given, self._guess, self._b = source, given, guess, sizes.FollowingBuilder()
        self._file = {name: list(layers) for name, layers in stored().items()}
        self.stated: Shape | None = ()
        """The first input's shape in the definition."""
        self.first_weights: Sequence[Array] = ()
        self.misfit: Misread | None = None
        self._file_name = weights.name if isinstance(weights, Source) else ""
        self._random = RandomWeights() if weights == "random" else None
        self._missing = ""
        if must_run and weights is None:
            self._missing = 'it needs weights: pass a .caffemodel, or weights="random" for seeded random ones'
        elif must_run:
            self._missing = f"its weights are not in {self._file_name}, which is cut short or meant for another network"
        self._blobs: dict[str, Value] = {}
        self._unconsumed: dict[str, Value] = {}
        self._own_outputs: dict[str, Value] = {}
        self.layers: list[Layer] = []
        try:
            self.graph = self._build(net)
        except Misread as reason:
            self.misfit = reason

    @property
    def too_small(self) -> bool:
        """Whether it failed as a placeholder does that is not known for one: a map shrank to less than a window."""
        return "is larger than the padded input" in str(self.misfit) and not self._is_dense

    def __str__(self) -> str:
        return repr([node.op for node in self.graph.nodes])

    def _build(self, net: Block) -> Graph:
        net.ignore("name", "force_backward", "debug_info")
        known = {"input", "input_dim", "input_shape", "state", "layer", "layers", *net.ignored}
        for field in net.fields:
            if field.name not in known:
                raise Misread(field.line, f"a Caffe network has no field {field.name!r}{suggestion(field.name, known)}")
        entries = definition.entries(net)
        check_node_count(len(entries), self._source.name)
        self._check_types(entries)
        names = [entry.name for entry in entries]
        for name in self._given:
            if name not in names:
                raise ModelError(f"{self._source.name}: there is no layer named {name!r}{suggestion(name, names)}")
        in_order = (self._given.get(e.name) or next(iter(self._file.get(e.stored_name, ())), ()) for e in entries)
        self._is_dense = any(entry.type == "InnerProduct" for entry in entries)
        self._has_channels = any(self._file.values()) or bool(self._random or self._given)
        self.first_weights = [np.asarray(blob) for blob in next(filter(len, in_order), ())[:1]]
        for name, shape, line in definition.header_inputs(net, entries):
            try:
                self._add_input(name, shape)
            except Unsupported as reason:
                raise Misread(line, str(reason)) from None
        self._blob_names = {*self._blobs, *(top for entry in entries for top in entry.block.strings("top"))}
        for entry in entries:
            self._add(entry)
        if not self._unconsumed:
            raise ModelError(f"{self._source.name}: the definition has no layer that gives an output at inference")
        graph = self._b.build(self._unconsumed)
        graph.tensors.update(self._own_outputs)
        return graph

    def _check_types(self, entries: list[Entry]) -> None:
        problems: dict[str, str] = {}
        for entry in entries:
            if entry.type not in LAYER_TYPES and entry.type != "Input" and not custom.has(entry.type):
                hint = suggestion(entry.type, [*LAYER_TYPES, "Input"])
                if entry.type.upper().endswith(("DATA", "LOSS", "ACCURACY")):
                    hint = "; it is for training, so use the deploy definition, which starts with an Input layer"
                where = f"{self._source.name}:{entry.block.take('type')[0].line}: layer {entry.name!r}"
                problems.setdefault(entry.type, f"{where} has the unknown or unsupported type {entry.type!r}{hint}")
        if problems:
            raise ModelError("\n".join(problems.values()))

    def _add(self, entry: Entry) -> None:
        try:
            try:
                (self._add_input_layer if entry.type == "Input" else self._add_layer)(entry)
            except Unsupported:
                entry.block.check_spelling()
                raise
            entry.block.check_all_read()
        except Unsupported as reason:
            line = reason.line if isinstance(reason, Misread) else entry.block.line
            raise Misread(line, f"layer {entry.name!r} ({entry.type}): {reason}") from None

    def _add_input(self, name: str, stated: Shape | None) -> None:
        require(name not in self._blobs, f"there is a blob named {name!r} already")
        is_first, stated = not self._blobs, stated and (max(stated[0], 1), *stated[1:])
        self.stated = stated if is_first else self.stated
        self._b.sized = not (self._guess and sizes.is_open(self.stated))
        shape, declared = stated, stated
        if self._guess and (is_first or stated is None or min(stated, default=1) < 1 or stated == self.stated):
            shape, declared = self._guess, None if sizes.is_open(stated) else stated
            if stated and not is_first:
                shape = tuple(max(n, 1) for n in stated[:2]) + shape[2 : len(stated)]
        if shape is None or min(shape, default=1) < 1:
            raise Unsupported(f"input {name!r} has no size, and none that was tried suits the layers")
        free: list[int | str | None] = ["batch", *shape[1:2], *_SPATIAL_NAMES.get(len(shape), shape[2:])]
        if not is_first:  # Names would tie its sizes to those of the first input.
            free = [None if isinstance(size, str) else size for size in free]
        if (stated or ())[1:2] != shape[1:2] and not self._has_channels:
            free[1] = None
        any_rank = stated is None and not is_first
        self._blobs[name] = self._b.input(name, None if any_rank else free[: len(shape)], declared=declared)
        self._b.follow(self._blobs[name], shape)

    def _add_input_layer(self, entry: Entry) -> None:
        entry.block.ignore("phase", "transform_param")  # Caffe's Input layer does not apply a transformation.
        tops, shapes = entry.block.strings("top"), definition.shapes(entry.block.block("input_param"), "shape", -1)
        require(tops and len(shapes) in (0, 1, len(tops)), "it needs a top, and one shape for all tops or one for each")
        for index, name in enumerate(tops):
            self._add_input(name, shapes[index % len(shapes)] if shapes else None)

    def _add_layer(self, entry: Entry) -> None:
        block = entry.block
        kind = custom_layers.layer_type(block) if custom.has(entry.type) else LAYER_TYPES[entry.type]
        # Caffe never looks at the options of another type of layer.
        block.ignore(*_TRAINING_FIELDS, *(name for other in LAYER_TYPES.values() for name in other.blocks))
        options = next((block.block(name) for name in kind.blocks if block.has(name)), Block(block.line))
        options.ignore(*_TRAINING_OPTIONS)
        bottoms, tops = block.strings("bottom"), block.strings("top")
        least, most = kind.bottoms
        expected = least if least == most else f"{least} or more" if most == MANY else f"{least} to {most}"
        require(least <= len(bottoms) <= most, f"it has {len(bottoms)} bottoms and takes {expected}")
        for index, top in enumerate(tops):
            fresh = top not in self._blobs or top in bottoms
            require(fresh and top not in tops[:index], f"its top {top!r} is another layer's, and not among its bottoms")
        training = block.choice("phase", PHASES, "TEST") == "TRAIN"
        with self._b.layer(entry.name, origin=f"{self._source.name}:{block.line}"):
            inputs = [self._bottom(block, index, entry.type) for index in range(len(bottoms))]
            stored = self._stored(entry)
            context = Context(self._b, entry.type, inputs, len(tops), training, stored, self._random, self._missing)
            results = kind.translate(context, options)
        context.check_all_taken()
        results = [results] if isinstance(results, Value) else results
        require(len(results) == len(tops), f"it has {len(tops)} tops and gives {len(results)}")
        for top, value in zip(tops, results, strict=True):
            self._blobs[top] = self._unconsumed[top] = self._b.name(value, top)
            if self._random:
                self._random.follow(value)
        for suffix, type, value in context.steps:
            self._list(entry.name + suffix, type, [value], [])
        self._list(entry.name, _LISTED_TYPES.get(entry.type, entry.type), results or inputs, context.blobs)

    def _bottom(self, block: Block, index: int, type: str) -> Value:
        field = block.take("bottom")[index]
        name = str(field.value)
        if name not in self._blobs:
            raise Misread(field.line, f"no earlier layer gives its bottom {name!r}{suggestion(name, self._blobs)}")
        self._unconsumed.pop(name, None)
        value = self._blobs[name]
        # A pooling mask stays in integers for unpooling, but every other layer computes with floats.
        if self._b.type_of(value).dtype.kind != "f" and (type, index) != ("Upsample", 1) and type != "Split":
            return self._b.cast(value, np.float32)
        return value

    def _stored(self, entry: Entry) -> Stored | None:
        in_file = self._file[entry.stored_name].pop(0) if self._file.get(entry.stored_name) else None
        inline = [_inline_blob(blob) for blob in entry.block.blocks("blobs")]
        if len(self._given.get(entry.name, ())):
            try:
                arrays = [np.array(array, np.float32) for array in self._given[entry.name]]
            except (TypeError, ValueError):
                raise Unsupported("the blobs assigned to it must be arrays of numbers") from None
            return Stored(arrays, "the blobs assigned to it", bias_optional=True)
        if in_file:
            return Stored(in_file, self._file_name)
        return Stored(inline, "the definition") if inline else None

    def _list(self, name: str, type: str, outputs: Sequence[Value], blobs: list[Array]) -> None:
        """A layer's own output goes by the layer's name, unless a blob has that."""
        plain = len(outputs) == 1 and name not in self._blob_names
        keys = (name,) if plain else tuple(f"{name}[{index}]" for index in range(len(outputs)))
        self._own_outputs.update(zip(keys, outputs, strict=True))
        if type == "InnerProduct" and blobs:
            blobs = [blobs[0].reshape(-1, blobs[0].shape[-1]), *(bias.reshape(1, -1) for bias in blobs[1:])]
        self.layers.append(Layer(name, type, keys, [a.reshape(-1, 1) if a.ndim < 2 else a for a in blobs]))


_LISTED_TYPES = {"ConvolutionDepthwise": "Convolution", "Axpy": "Eltwise"}


def _inline_blob(block: Block) -> Array:
    shape = next(iter(definition.shapes(block, "shape")), None)
    if shape is None:
        shape = tuple(block.integer(name, least=1) for name in ("num", "channels", "height", "width"))
    data = np.array(block.numbers("data"), np.float32)
    if data.size != np.prod(shape, dtype=object):
        raise Misread(block.line, f"a blob of shape {shape} holds {data.size} values")
    return data.reshape(shape)
