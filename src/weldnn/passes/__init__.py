"""Graph to graph."""

from weldnn.graph.core import Graph
from weldnn.passes import fold
from weldnn.passes.rewrite import rewrite


def simplify(graph: Graph) -> Graph:
    """What every device gains from."""
    return rewrite(graph, fold.RULES)
