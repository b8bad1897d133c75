"""Refusing float64 when a model loads, though free or fed sizes leave nothing to plan until it runs."""

from collections.abc import Mapping

import numpy as np

from weldnn.compiler import planner
from weldnn.errors import ModelError
from weldnn.graph.core import Graph
from weldnn.graph.options import Options
from weldnn.graph.trace import DataDependentShape, specialize
from weldnn.graph.types import FLOAT64, Array, Shape
from weldnn.kernels.common.call import Target

_MOST_GUESSES = 4


def _guessed(graph: Graph, shapes: Mapping[str, Shape]) -> Graph | None:
    """The concrete graph, with 0, 1, 2… for the values that shapes depend on, unless it cannot take the guess."""
    answers: list[Array] = []
    for _ in range(_MOST_GUESSES + 1):
        try:
            return specialize(graph, shapes, answers)
        except DataDependentShape as dependence:
            answer = dependence.graph.outputs["answer"]
            answers.append(np.arange(answer.type.size).reshape(answer.shape).astype(answer.dtype))
        except ModelError:
            break
    return None


def dry_run(graph: Graph, shapes: Mapping[str, Shape], options: Options) -> None:
    """Raises what the kernels would refuse at these shapes."""
    if concrete := _guessed(graph, shapes):
        values = [*concrete.inputs.values(), *(value for node in concrete.nodes for value in node.outputs)]
        if any(value.dtype == FLOAT64 for value in values):
            planner.lower(concrete, options, Target())
