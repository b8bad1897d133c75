"""The manual's operator table is made from the converters. `python -m tests.formats.onnx.test_docs` rewrites it."""

import re
import typing
from collections import defaultdict
from pathlib import Path

import onnx

from tests.formats.onnx.expected import UNSUPPORTED_OPERATORS
from weldnn.formats.onnx.control import READERS
from weldnn.formats.onnx.ops.defined import DEFINED
from weldnn.formats.onnx.table import CONVERTERS, NEWEST_OPSET

PAGE = Path(__file__).parents[3] / "docs" / "onnx.md"


def choices(annotation):
    if typing.get_origin(annotation) is typing.Literal:
        return [str(choice) for choice in typing.get_args(annotation) if choice != ""]
    return [choice for part in typing.get_args(annotation) for choice in choices(part)]


def attributes(op_type):
    found = defaultdict(dict)
    for converter in CONVERTERS[op_type]:
        found |= {name: {} for name in converter.promoted}
        for name, parameter in converter.attributes.items():
            found[name] |= dict.fromkeys(choices(parameter.annotation))
    return ", ".join(
        f"`{name}`" + (f" ({', '.join(values)})" if values else "") for name, values in sorted(found.items())
    )


def table(domain=""):
    rows = defaultdict(list, {"`then_branch`, `else_branch`": ["If"], "a tensor, or integers or floats": ["Constant"]})
    rows["`body`"] = ["Loop", "SequenceMap"]
    rows["`body`, `num_scan_inputs`, and the axes and directions of inputs and outputs; from opset 9"] = ["Scan"]
    if domain:
        rows.clear()
    for op_type in sorted(name for name in CONVERTERS if name.rpartition(".")[0] == domain):
        rows["as in ONNX's function body" if op_type in DEFINED else attributes(op_type) or "none"].append(
            op_type.rpartition(".")[2]
        )
    lines = sorted(f"| {', '.join(op_types)} | {text} |" for text, op_types in rows.items())
    return "\n".join(["| Operators | Attributes, with their values where those are limited |", "|---|---|", *lines])


def current_page():
    page = PAGE.read_text("utf-8")
    for mark, domain in ("operators", ""), ("com.microsoft", "com.microsoft"):
        page = re.sub(rf"(?s)(<!-- {mark} -->\n).*?(<!-- end -->)", rf"\1{table(domain)}\n\2", page)
    return page


def test_the_operator_table_is_current():
    page = PAGE.read_text("utf-8")
    assert page == current_page(), "run python -m tests.formats.onnx.test_docs"
    assert f"opsets 1 to {NEWEST_OPSET}" in page


def test_no_operator_is_both_supported_and_expected_to_be_refused():
    assert not set(CONVERTERS).intersection(" ".join(UNSUPPORTED_OPERATORS.values()).split())


def test_the_manual_lists_each_kind_of_operator_that_is_refused():
    for kind, op_types in UNSUPPORTED_OPERATORS.items():
        assert f"| {kind} | {', '.join(op_types.split())}" in PAGE.read_text("utf-8")
    standard = {schema.name for schema in onnx.defs.get_all_schemas() if not schema.domain}
    assert standard <= {*CONVERTERS, *READERS, "Constant", *" ".join(UNSUPPORTED_OPERATORS.values()).split()}


if __name__ == "__main__":
    PAGE.write_text(current_page(), "utf-8")
