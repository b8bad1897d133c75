"""Operators that are read by expanding the function body that ONNX defines them with.

The bodies come from the `onnx` package, which is slow to import, so common operators have converters instead.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal

from weldnn.formats.onnx.nodes import Reader, Scope
from weldnn.formats.onnx.table import ANY_NUMBER, CONVERTERS, Attributes, Converter, Floats, Ints, admit
from weldnn.formats.onnx.tensors import TYPE_CODES, Tensors
from weldnn.graph.core import Value
from weldnn.graph.ops.control import Body
from weldnn.graph.trace import Tracer
from weldnn.graph.types import Unsupported, require

if TYPE_CHECKING:
    from onnx import FunctionProto, NodeProto

DEFINED = (
    "AffineGrid",
    "BlackmanWindow",
    "CausalConvWithState",
    "CenterCropPad",
    "GeGLU",
    "GroupedMatMul",
    "HammingWindow",
    "HannWindow",
    "NegativeLogLikelihoodLoss",
    "RotaryEmbedding",
    "SoftmaxCrossEntropyLoss",
    "SwiGLU",
)
"""Those whose bodies use only supported operators. A body depends on its inputs' types, so reading cannot tell."""

_KINDS = {"INT": int, "FLOAT": float, "STRING": str, "INTS": Ints, "FLOATS": Floats}
_FLAGS = dict.fromkeys(["interleaved", "periodic"], Literal[0, 1])


def _schema(op_type: str, opset: int) -> Any:
    import onnx

    require(opset <= onnx.defs.onnx_opset_version(), f"opset {opset} needs a newer onnx than {onnx.__version__}")
    require(onnx.defs.has(op_type, opset), f"this operator is not in opset {opset}")
    return onnx.defs.get_schema(op_type, opset)


def _function(schema: Any, opset: int, node: NodeProto, inputs: Sequence[Value | None]) -> FunctionProto:
    import onnx

    contextual = schema.has_context_dependent_function
    versions = schema.context_dependent_function_opset_versions if contextual else schema.function_opset_versions
    require(versions, f"ONNX has no definition of it in opset {opset}")
    version = max((v for v in versions if v <= opset), default=min(versions))
    if not contextual:
        return onnx.FunctionProto.FromString(schema.get_function_with_opset_version(version))
    types = [
        onnx.helper.make_tensor_type_proto(TYPE_CODES[x.dtype.name], x.shape) if x else onnx.TypeProto() for x in inputs
    ]
    try:
        data = schema.get_context_dependent_function_with_opset_version(
            version, node.SerializeToString(), [type.SerializeToString() for type in types]
        )
    except (RuntimeError, onnx.shape_inference.InferenceError) as error:
        raise Unsupported(f"ONNX has no definition of it for these inputs and attributes: {error}") from None
    require(data, "ONNX has no definition of it for these inputs and attributes")
    return onnx.FunctionProto.FromString(data)


def by_definition(
    op_type: str, b: Tracer, *inputs: Value | None, opset: int, outputs: int, **attributes: Any
) -> list[Value]:
    import onnx

    schema, names = _schema(op_type, opset), [f"input{i}" if x else "" for i, x in enumerate(inputs)]
    node = onnx.helper.make_node(op_type, names, [f"output{i}" for i in range(outputs)], **attributes)
    function = _function(schema, opset, node, inputs)
    del function.output[outputs:]
    defaults = {name: a.default_value for name, a in schema.attributes.items() if a.default_value.type}
    reader = Reader(Tensors("its definition"))
    values = {Value(reader): x for x in inputs}
    formal = [stand_in if x else None for stand_in, x in values.items()][: len(function.input)]
    given = defaults | {a.name: a for a in node.attribute}
    body, arguments = Body.of(*reader.apart(lambda: reader.read_function(function, formal, given, Scope(opset))))
    require(not reader.problems, "; ".join(reader.problems))
    return body.run(b, [b.wrap(v.constant) if v.constant else values[v] or v for v in arguments])


class Definition(Converter):
    """Checks a node against ONNX's schema."""

    def check(
        self, op_type: str, opset: int, inputs: Sequence[Value | None], outputs: int, attributes: Mapping[str, Any]
    ) -> Attributes:
        schema = _schema(op_type, opset)
        complete = schema.min_input <= len(inputs) <= schema.max_input and all(inputs[: schema.min_input])
        require(complete, f"it takes {schema.min_input} to {schema.max_input} inputs")
        require(outputs <= schema.max_output, f"it has {outputs} outputs, and gives at most {schema.max_output}")
        for name, attribute in schema.attributes.items():
            require(name in attributes or not attribute.required, f"its attribute '{name}' is missing")
        kinds = {name: _FLAGS.get(name, _KINDS[a.type.name]) for name, a in schema.attributes.items()}
        return admit(attributes, kinds)


for _op_type in DEFINED:
    CONVERTERS[_op_type].append(Definition(functools.partial(by_definition, _op_type), 1, ANY_NUMBER, ()))
