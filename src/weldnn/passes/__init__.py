"""Graph to graph."""

import functools
from collections.abc import Callable

from weldnn.graph.core import Graph
from weldnn.graph.op import Op
from weldnn.graph.options import Options
from weldnn.passes import (
    concats,
    decompose,
    fold,
    indexing,
    move_views,
    narrow,
    pools,
    quantized,
    recognise,
    reshape_convs,
)
from weldnn.passes.calibrated import apply_scales
from weldnn.passes.channels_last import cancel_transposes
from weldnn.passes.fuse import fuse_epilogues
from weldnn.passes.half_range import mark_half_range, spread_half_range
from weldnn.passes.layer_norms import fold_layer_norms
from weldnn.passes.precision import choose_precision
from weldnn.passes.rewrite import Rule, rewrite
from weldnn.passes.streams import scale_streams
from weldnn.passes.unused_rows import skip_unused_rows


def simplify(graph: Graph) -> Graph:
    """What every device gains from. The result is a copy, which later passes may change."""
    return rewrite(cancel_transposes(graph).copied(), fold.RULES)


def _in_eight_bits(*rounds: tuple[Rule, ...]) -> Callable[[Graph], Graph]:
    return lambda graph: functools.reduce(rewrite, rounds, graph) if quantized.has_eight_bits(graph) else graph


def for_kernels(
    graph: Graph,
    options: Options,
    takes_epilogue: Callable[[Op], bool],
    observe: Callable[[str, Graph], None] | None = None,
) -> Graph:
    """A concrete graph as the kernels run it. `observe` sees it after each pass."""
    pipeline: dict[str, Callable[[Graph], Graph]] = {
        "simplify": lambda graph: simplify(mark_half_range(graph)),
        "calibrated": lambda graph: apply_scales(graph, options),
        "recognise": lambda graph: rewrite(graph, recognise.RULES),
        "scale streams": lambda graph: scale_streams(graph, options),
        "skip unused rows": skip_unused_rows,
        "move views": lambda graph: rewrite(graph, move_views.RULES + concats.MOVING_RULES + pools.RULES),
        "fold layer norms": lambda graph: fold_layer_norms(graph, options),
        "whole numbers": _in_eight_bits(quantized.RULES),
        "reshape convolutions": lambda graph: rewrite(graph, reshape_convs.RULES),
        "decompose": lambda graph: rewrite(graph, decompose.RULES + indexing.RULES),
        "narrow": _in_eight_bits(narrow.PRODUCT_RULES, narrow.EPILOGUE_RULES),
        "share concatenations": lambda graph: rewrite(graph, concats.SHARING_RULES),
        "fuse epilogues": lambda graph: fuse_epilogues(spread_half_range(graph), takes_epilogue),
        "precision": lambda graph: choose_precision(graph, options),
    }
    for name, step in pipeline.items():
        graph = step(graph.copied() if observe else graph)  # The observer may keep what it saw.
        if observe:
            observe(name, graph)
    return graph
