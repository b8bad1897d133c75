"""Attributes that converters know by another name or in another form. Nearly all are from opsets 1 to 6."""

from typing import Any

from weldnn.formats.onnx.protos import messages
from weldnn.formats.onnx.table import admit
from weldnn.graph.types import require


def _pop(attributes: dict[str, Any], name: str, kind: type) -> Any:
    require(name in attributes, f"its attribute '{name}' is missing")
    return admit({name: attributes.pop(name)}, {name: kind})[0][1]


def upgrade(op_type: str, opset: int, attributes: dict[str, Any]) -> int:
    """Rewrites a node's attributes in place, and gives the opset that it is to be read in."""
    if op_type == "com.microsoft.QLinearSoftmax":
        return _pop(attributes, "opset", int)
    if opset >= 7:
        return opset
    attributes.pop("consumed_inputs", None)  # A hint that the node may work in place.
    match op_type:
        case "BatchNormalization" | "Dropout":
            require(attributes.pop("is_test", 0), "training mode is not supported; before opset 7, set is_test to 1")
        case "Gemm":
            attributes.pop("broadcast", None)
        case "RNN" | "GRU" | "LSTM":
            attributes.pop("output_sequence", None)
        case "Cast" if isinstance(name := attributes.get("to"), str):
            attributes["to"] = dict(messages().TensorProto.DataType.items()).get(name.upper(), name)
        case "Concat" if opset < 4:
            attributes.setdefault("axis", 1)
        case "Pad" if "paddings" in attributes:
            attributes["pads"] = attributes.pop("paddings")
        case "LpPool" | "GlobalLpPool" if isinstance(p := attributes.get("p"), float) and p.is_integer():
            attributes["p"] = int(p)
        case "Upsample" if "scales" not in attributes:
            attributes["scales"] = (1.0, 1.0, *(_pop(attributes, f"{n}_scale", float) for n in ("height", "width")))
    return opset
