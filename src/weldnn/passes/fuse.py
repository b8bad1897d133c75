"""Epilogue fusion: pointwise nodes join the launch that produces their latest operand."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from operator import attrgetter

from weldnn.graph.core import Graph, Node, Value
from weldnn.graph.op import Op, Primitive
from weldnn.graph.ops.fused import Fused, Pointwise, Step
from weldnn.graph.ops.pointwise import Cast, Map
from weldnn.graph.ops.quantize import Dequantize
from weldnn.graph.ops.shape import View

MOST_STEPS = 256
"""Keeps a kernel's parameters within the driver's 4 kB, and its compile time in bounds."""

_Users = dict[Value, list[Node | None]]


@dataclass(eq=False)
class _Group:
    """Nodes that run as one. Groups run in the order of `place`, and each reads only from those before it."""

    place: tuple[int, int]
    nodes: list[Node]
    shape: tuple[int, ...]
    open: bool
    """Whether it can take pointwise nodes."""


_place = attrgetter("place")


def _pointwise(node: Node) -> bool:
    return isinstance(node.op, Pointwise)


def _goes_with_reader(node: Node, users: _Users) -> bool:
    """Eight bits are dequantised where they are read, since that is the form to store."""
    if not isinstance(node.op, Dequantize) or len(readers := set(users[node.outputs[0]])) != 1:
        return False
    return (reader := readers.pop()) is not None and isinstance(reader.op, Map | Cast)


def _group(graph: Graph, takes_epilogue: Callable[[Op], bool], users: _Users) -> list[_Group]:
    groups, home, waiting = [], dict[Value, _Group](), dict[Value, Node]()
    for index, node in enumerate(graph.nodes):
        if _goes_with_reader(node, users):
            waiting[node.outputs[0]] = node
            continue
        nodes = [*(waiting.pop(v) for v in node.inputs if v in waiting), node]
        latest = max([home[v] for one in nodes for v in one.inputs if v in home], key=_place, default=None)
        fits = latest and latest.open and latest.shape == node.outputs[0].shape and len(latest.nodes) < MOST_STEPS
        if latest and fits and _pointwise(node):
            group = latest
            group.nodes += nodes
        else:
            # A view is there as soon as its source is, so it holds back no operand of a later group.
            place = (latest.place[0] if latest else -1, index) if isinstance(node.op, View) else (index, -1)
            group = _Group(place, nodes, node.outputs[0].shape, _pointwise(node) or takes_epilogue(node.op))
            groups.append(group)
        for value in node.outputs:
            home[value] = group
    return sorted(groups, key=_place)


def _inline(graph: Graph, groups: list[_Group], users: _Users) -> list[_Group]:
    """Moves each purely pointwise group into the one later group whose epilogue alone reads it."""
    home: dict[Node | None, _Group] = {node: group for group in groups for node in group.nodes}
    order = {node: index for index, node in enumerate(graph.nodes)}
    kept = []
    for group in reversed(groups):
        if not _pointwise(group.nodes[0]):
            kept.append(group)
            continue
        readers = [
            user for node in group.nodes for v in node.outputs for user in users[v] if home.get(user) is not group
        ]
        targets = {home[reader] if reader and _pointwise(reader) else None for reader in readers}
        target = targets.pop() if len(targets) == 1 else None
        if target and len(target.nodes) + len(group.nodes) <= MOST_STEPS:
            home.update(dict.fromkeys(group.nodes, target))
            target.nodes = sorted(target.nodes + group.nodes, key=lambda node: (_pointwise(node), order[node]))
        else:
            kept.append(group)
    return kept[::-1]


def _as_one(nodes: list[Node], users: _Users) -> tuple[Fused, tuple[Value, ...], tuple[Value, ...]]:
    """A group's operator, inputs and outputs."""
    anchor = None if _pointwise(nodes[0]) else nodes[0]
    steps, members = nodes[bool(anchor) :], set(nodes)
    made = [value for node in nodes for value in node.outputs]
    inner = set(made)
    operands = list(dict.fromkeys(value for node in steps for value in node.inputs if value not in inner))
    registers = [*(anchor.outputs if anchor else ()), *operands, *(node.outputs[0] for node in steps)]
    number = {value: index for index, value in enumerate(registers)}.__getitem__
    outputs = [value for value in made if not members.issuperset(users[value])]
    op = Fused(
        anchor.op if anchor and isinstance(anchor.op, Primitive) else None,
        len(anchor.inputs) if anchor else 0,
        tuple([Step(n.op, (*map(number, n.inputs),)) for n in steps if isinstance(n.op, Pointwise)]),
        tuple(map(number, outputs)),
    )
    return op, (*(anchor.inputs if anchor else ()), *operands), tuple(outputs)


def fuse_epilogues(graph: Graph, takes_epilogue: Callable[[Op], bool]) -> Graph:
    """Every pointwise node, and every node that takes an epilogue, becomes part of a `Fused` one.

    The result takes over the values, so the given graph is spent.
    """
    users, nodes = graph.users(), []
    for group in _inline(graph, _group(graph, takes_epilogue, users), users):
        node = group.nodes[0]
        if group.open:
            names = dict.fromkeys([name for member in group.nodes for name in member.names])
            node = Node(*_as_one(group.nodes, users), tuple(names), node.origin)
        nodes.append(node)
    return replace(graph, nodes=nodes)
