"""Softmax trees, as in YOLO9000: each class has a parent, and competes only with its siblings."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from weldnn.formats.darknet.cfg import Section
from weldnn.graph.core import Value
from weldnn.graph.op import Composite
from weldnn.graph.ops.reduce import Softmax
from weldnn.graph.ops.resample import Take
from weldnn.graph.types import INT32, Array, require

if TYPE_CHECKING:
    from weldnn.graph.trace import Tracer


def read_parents(s: Section, classes: int) -> tuple[int, ...]:
    """From the file that `tree` names, which has a class's name and its parent's position, or -1, on each line.

    Darknet runs in its own folder, with the cfg one below, and a cfg is often copied elsewhere with its tree.
    """
    name, folder = Path((s.text("tree") or "").replace("\\", "/")), Path(s.file).absolute().parent
    places = dict.fromkeys([folder / name, folder.parent / name, folder / name.name, name.absolute()])
    try:
        path = next(filter(Path.is_file, places), None)
        lines = path.read_text("utf-8-sig", "replace").rstrip().splitlines() if path else []
    except OSError as error:
        raise s.error(f"cannot read the file: {error.strerror}", "tree") from None
    if path is None:
        raise s.error(f"there is no such file; put {name.name} beside the cfg", "tree")
    parents = []
    for index, line in enumerate(lines):
        parent = [*line.split(), "-1", "-1"][1]
        if not parent.removeprefix("-").isdecimal() or len(parent) > 9 or not -1 <= int(parent) < index:
            raise s.error(f"{path}:{index + 1}: expected a name, then -1 or an earlier class's position", "tree")
        parents.append(int(parent))
    if len(parents) != classes:
        raise s.error(f"{path} has {len(parents)} classes, and the layer has {classes}", "tree")
    return tuple(parents)


def _take(b: Tracer, x: Value, table: Array, fill: float = 0) -> Value:
    return b.apply(Take((1,), fill), x, b.constant(table.ravel(), INT32))


@dataclass(frozen=True)
class TreeSoftmax(Composite):
    """All that each row holds is one score a class. Neighbours that have one parent share a softmax."""

    parents: tuple[int, ...] = field(repr=False)
    absolute: bool = False
    """Multiplies each probability by those of all its ancestors."""

    def expand(self, b: Tracer, x: Value) -> Value:
        rows, ancestors = b.flatten(x), np.array(self.parents)
        require(rows.shape[1] == len(ancestors), f"the tree has {len(ancestors)} classes, not {rows.shape[1]}")
        logs = self._among_siblings(b, rows)
        while self.absolute and ancestors.max() >= 0:  # Each turn doubles the length of the paths that are summed.
            logs = logs + _take(b, logs, ancestors)
            ancestors = np.where(ancestors < 0, -1, ancestors[ancestors])
        return b.reshape(b.map("exp", logs), x.shape)

    def _among_siblings(self, b: Tracer, rows: Value) -> Value:
        """The logarithms. Groups are padded to powers of two, so that thousands of them take a few launches."""
        starts = np.flatnonzero(np.diff(self.parents, prepend=-2))
        sizes = np.diff(starts, append=len(self.parents))
        widths, parts, tables = 1 << np.ceil(np.log2(sizes)).astype(int), [], []
        for width in np.unique(widths):
            cells, chosen = np.arange(width), widths == width
            table = np.where(cells < sizes[chosen, None], starts[chosen, None] + cells, -1)
            groups = b.reshape(_take(b, rows, table, -math.inf), (rows.shape[0], *table.shape))
            parts.append(b.flatten(b.apply(Softmax((2,), log=True), groups)))
            tables.append(table.ravel())
        return _take(b, b.concat(parts), np.concatenate(tables).argsort()[-len(self.parents) :])
