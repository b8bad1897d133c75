"""An ONNX file as a session shows it."""

import os
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any

from weldnn.errors import InputError, ModelError
from weldnn.formats import onnx
from weldnn.formats.onnx.protos import parse, text
from weldnn.formats.onnx.tensors import tensor_spec
from weldnn.formats.source import Source
from weldnn.graph.core import Graph
from weldnn.graph.types import TensorSpec, stated
from weldnn.net import signature
from weldnn.onnxruntime._errors import error, raising, state
from weldnn.onnxruntime._values import type_name

REFUSED = state.Fail, state.InvalidGraph, state.NotImplemented
"""onnxruntime raises one of these for a model that it cannot run, by causes that are not weldnn's."""


@dataclass(frozen=True)
class NodeArg:
    name: str
    type: str
    shape: list[int | str | None]

    @classmethod
    def of(cls, spec: TensorSpec) -> "NodeArg":
        kind = f"seq({type_name(spec.dtype)})" if spec.is_sequence else type_name(spec.dtype)
        return cls(spec.name, kind, list(spec.shape or ()))


@dataclass
class ModelMetadata:
    custom_metadata_map: dict[str, str]
    description: str
    domain: str
    graph_description: str
    graph_name: str
    producer_name: str
    version: int


class Model:
    def __init__(self, location: Any, sizes: Mapping[tuple[str, str], int]) -> None:
        """`sizes` fixes free dimensions, each by a field of theirs and its text."""
        if not isinstance(location, str | os.PathLike | bytes | bytearray | memoryview):
            raise error(f"a model is a path or bytes, not {type(location).__name__}", ModelError, TypeError)
        is_missing = isinstance(location, str | os.PathLike) and not os.path.exists(location)
        with raising(state.NoSuchFile if is_missing else state.InvalidProtobuf):
            source = Source.open(location)
            proto = parse(source)
        graph = proto.graph
        for info in (*graph.input, *graph.output) if sizes else ():
            for dim in info.type.tensor_type.shape.dim:
                for (field, name), size in sizes.items():
                    if getattr(dim, field) == name and not dim.HasField("dim_value"):
                        dim.dim_value = size
        self.source = replace(source, data=proto.SerializeToString()) if sizes else source
        with raising(*REFUSED):
            self.graph = onnx.read(self.source)
        self.inputs = stated(self.graph.specs)
        weights = {tensor.name for tensor in graph.initializer} if proto.ir_version >= 4 else ()
        self.overridable = {text(info.name): tensor_spec(info) for info in graph.input if info.name in weights}
        """The initializers that are inputs too."""
        self.metadata = ModelMetadata(
            dict(self.graph.metadata),
            text(proto.doc_string),
            text(proto.domain),
            text(graph.doc_string),
            text(graph.name),
            text(proto.producer_name),
            proto.model_version if proto.HasField("model_version") else 2**63 - 1,
        )

    def overriding(self, names: Collection[str]) -> Graph:
        """The graph in which these initializers are inputs."""
        proto = parse(self.source)
        for tensor in [tensor for tensor in proto.graph.initializer if text(tensor.name) in names]:
            proto.graph.initializer.remove(tensor)
        return onnx.read(replace(self.source, data=proto.SerializeToString()))

    def outputs(self) -> list[TensorSpec]:
        """As the model states them, with the sizes that follow from fixed inputs."""
        specs = signature.output_specs(self.graph)
        if all(spec.declared is not None for spec in specs) or signature.declared_shapes(self.graph.specs) is None:
            return specs
        found = signature.output_specs(signature.without_output_shapes(self.graph))
        return [stated if exact.declared is None else exact for stated, exact in zip(specs, found, strict=True)]

    def check_outputs(self, names: Collection[str]) -> None:
        for name in names:
            if name not in self.graph.outputs:
                raise InputError(f"the model has no output {name!r}, only {list(self.graph.outputs)}")
