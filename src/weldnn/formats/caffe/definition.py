"""The layers and inputs that a .prototxt defines for inference, whichever form it is written in."""

from collections import Counter
from dataclasses import dataclass

from weldnn.formats.caffe.context import LAYER_TYPES
from weldnn.formats.caffe.text import Block, Misread
from weldnn.graph.types import MAX_RANK, Shape

PHASES = {"TRAIN": 0, "TEST": 1}
MAX_SIZE = 1 << 24
"""The longest axis that a definition may state."""


@dataclass
class Entry:
    name: str
    """Unique: as in OpenCV, a repeated name gets a number."""
    stored_name: str
    """The name as written, which the weights go by."""
    type: str
    block: Block


def entries(net: Block) -> list[Entry]:
    """The layers of the test phase."""
    state = net.block("state")
    state.ignore("phase")
    level, stages = state.integer("level", 0), set(state.strings("stage"))
    state.check_all_read()
    new, old = net.blocks("layer"), net.blocks("layers")
    if new and old:
        raise Misread(max(new[0].line, old[0].line), "a definition cannot mix 'layer' and 'layers'")
    found, seen, taken = [], Counter[str](), set()
    for block in new or old:
        include = [_applies(rule, level, stages) for rule in block.blocks("include")]
        exclude = [_applies(rule, level, stages) for rule in block.blocks("exclude")]
        if any(exclude) or (include and not any(include)):
            continue
        type = _type(block)
        name = written = block.string("name", "") or next(iter(block.strings("top")), type)
        while name in taken:
            seen[written] += 1
            name = f"{written}_{seen[written]}"
        if type != "Input":
            taken.add(name)
        found.append(Entry(name, written, type, block))
    return found


def _applies(rule: Block, level: int, stages: set[str]) -> bool:
    conditions = [
        rule.choice("phase", PHASES, "TEST") == "TEST",
        rule.integer("min_level", level) <= level,
        rule.integer("max_level", level) >= level,
        stages.issuperset(rule.strings("stage")),
        stages.isdisjoint(rule.strings("not_stage")),
    ]
    rule.check_all_read()
    return all(conditions)


def _type(block: Block) -> str:
    """The old form writes INNER_PRODUCT where the new one writes "InnerProduct"."""
    fields = block.take("type")
    if len(fields) == 1 and isinstance(word := fields[0].value, str) and not fields[0].quoted:
        return next((name for name in LAYER_TYPES if name.upper() == word.replace("_", "").upper()), word)
    if not fields:
        if block.has("layer"):
            reason = "a 'layer' inside another is Caffe's oldest form; convert it with upgrade_net_proto_text"
            raise Misread(block.line, reason)
        block.check_spelling()
    type = block.string("type")
    is_proposal = type == "Python" and block.block("python_param").string("layer", "") == "ProposalLayer"
    return "ProposalLayer" if is_proposal else type


def shapes(block: Block, name: str, least: int = 1) -> list[Shape]:
    found = []
    for shape in block.blocks(name):
        found.append(tuple(shape.integers("dim", least, MAX_SIZE)))
        shape.check_all_read()
        if len(found[-1]) > MAX_RANK:
            raise Misread(shape.line, f"a shape may have at most {MAX_RANK} axes")
    return found


def header_inputs(net: Block, entries: list[Entry]) -> list[tuple[str, Shape | None, int]]:
    """The name, shape and line of each input that is declared outside any layer. Either all have a shape, or none."""
    names, lines = net.strings("input"), [field.line for field in net.take("input")]
    dims = net.integers("input_dim", -1, MAX_SIZE)
    declared = shapes(net, "input_shape", -1) + [tuple(dims[i : i + 4]) for i in range(0, len(dims), 4)]
    if not declared and all(entry.type != "Input" for entry in entries):
        return [(name, None, line) for name, line in zip(names, lines, strict=True)]
    if len(declared) != len(names) or len(dims) % 4:
        raise Misread(min(lines, default=1), "each input needs one input_shape or four input_dim")
    return list(zip(names, declared, lines, strict=True))
