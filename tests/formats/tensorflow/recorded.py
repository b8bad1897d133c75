"""The cases that `record.py` wrote, and what a graph lowers to."""

from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import numpy as np

from weldnn.compiler import planner
from weldnn.graph.options import Options
from weldnn.graph.trace import specialize
from weldnn.kernels.common.call import Target


class Recorded(NamedTuple):
    model: bytes
    feeds: dict
    results: dict


def _read():
    found = defaultdict(lambda: {"in": {}, "out": {}, "model": {}})
    with np.load(Path(__file__).with_name("recorded.npz")) as file:
        for key, array in file.items():
            case, role, name = f"{key} ".split(" ", 2)
            found[case][role][name[:-1]] = array
    return {case: Recorded(one["model"][""].tobytes(), one["in"], one["out"]) for case, one in found.items()}


RECORDED = _read()


def launches(graph, precision="fp16"):
    concrete = specialize(graph, {name: spec.declared for name, spec in graph.specs.items()})
    return planner.lower(concrete, Options(precision), Target()).work


def copies(graph):
    return [work for work in launches(graph) if work.label == "copy"]
