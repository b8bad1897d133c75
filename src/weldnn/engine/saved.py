"""An engine's table: what `Net.save` writes and `load` reads."""

from __future__ import annotations

import functools
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from weldnn.engine.file import Piece, Reader, Writer, writing
from weldnn.engine.graphs import decode_graph, encode_graph
from weldnn.engine.records import Decoder, encode
from weldnn.errors import ModelError
from weldnn.graph.core import Graph
from weldnn.graph.options import Options
from weldnn.graph.scales import Grid, Scales
from weldnn.graph.types import Shape, TensorSpec


@dataclass(frozen=True)
class SavedShapes:
    shapes: dict[str, Shape]
    tuned: bool
    plan: Piece | None


def save(
    path: str | os.PathLike[str],
    graph: Graph,
    outputs: Sequence[TensorSpec],
    options: Options,
    prepared: Sequence[tuple[Any, bool, Any]],
    stages: Mapping[str, Any] | None,
) -> None:
    """`stages` has programs by their graphs' digests. It is None off a GPU, where no plan is saved."""
    with writing(path) as writer:
        gpu, plans = None, {}
        if stages is not None and (runnable := [*filter(None, (one[2] for one in prepared)), *stages.values()]):
            from weldnn.engine.plans import encode_plans

            gpu, pieces = encode_plans(runnable, writer)
            plans = dict(zip(map(id, runnable), pieces, strict=True))
        writer.table = {
            "inputs": encode(tuple(graph.specs.values()), writer),
            "outputs": encode(tuple(outputs), writer),
            "metadata": graph.metadata,
            "precision": options.precision,
            "keep_fp32": sorted(options.keep_fp32),
            "scales": options.scales and writer.add_json(_encode_scales(options.scales, writer)),
            "graph": writer.add_json(encode_graph(graph, writer)),
            "gpu": gpu,
            "prepared": [{"shapes": s, "tuned": t, "plan": plans.get(id(program))} for s, t, program in prepared],
            "stages": {name: plans[id(program)] for name, program in (stages or {}).items()},
        }


def _encode_scales(scales: Scales, writer: Writer) -> dict[str, Any]:
    return {
        "tensors": {key: encode((g.scale, g.zero, g.gains), writer) for key, g in scales.tensors.items()},
        "layers": {key: encode(shift, writer) for key, shift in scales.layers.items()},
        "reasons": scales.reasons,
    }


def _decode_scales(data: dict[str, Any], decode: Decoder) -> Scales:
    tensors = {key: Grid(*decode(fields)) for key, fields in data["tensors"].items()}
    return Scales(tensors, {key: decode(shift) for key, shift in data["layers"].items()}, dict(data["reasons"]))


class Engine:
    """An open engine. Its graph is read when first asked for."""

    def __init__(self, location: Any, weights: Any = None) -> None:
        self.reader = reader = Reader(location)
        if weights is not None:
            raise ModelError(f"{reader.name}: an engine holds its own weights, so `weights` must be left out")
        with reader.decoding():
            table, decode = reader.table, Decoder(reader)
            self.specs: dict[str, TensorSpec] = {spec.name: spec for spec in decode(table["inputs"])}
            self.outputs: list[TensorSpec] = list(decode(table["outputs"]))
            self.metadata: dict[str, str] = dict(table["metadata"])
            scales = _decode_scales(reader.json(table["scales"]), decode) if table.get("scales") else None
            self.options = Options(table["precision"], frozenset(table["keep_fp32"]), scales)
            self.gpu: dict[str, Any] | None = table["gpu"]
            self.stages: dict[str, Piece] = dict(table.get("stages", {}))
            self.prepared = [
                SavedShapes({name: tuple(shape) for name, shape in e["shapes"].items()}, e["tuned"], e["plan"])
                for e in table["prepared"]
            ]

    @functools.cached_property
    def graph(self) -> Graph:
        with self.reader.decoding():
            return decode_graph(self.reader.json(self.reader.table["graph"]), Decoder(self.reader))
