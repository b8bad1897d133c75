"""Models on `kept`: those of twelve rows whose first number is positive."""

import re

import numpy as np

from tests.formats.onnx.models import normal, parse

ROWS = 12
_START = """
    first = Gather<axis=1>(x, [0]s)
    mask = Greater(first, [0.0]s)
    kept = Compress<axis=0>(x, mask)
    n = Shape<end=1>(kept)
    count = Squeeze(n)
    column = Gather<axis=1>(kept, [1]s)
"""


def on_kept(nodes, outputs="float y"):
    """In the nodes, `[1, 2]` is a constant, and `[1]s` a scalar."""
    constants = {}

    def named(match):
        numbers = match[1].split(",")
        kind, shape = "float" if "." in match[1] else "int64", "" if match[2] else f"[{len(numbers)}]"
        return constants.setdefault(f"{kind}{shape} {{{match[1]}}}", f"c{len(constants)}")

    nodes = re.sub(r"(?<=[( ])\[([-\d., ]+)\](s?)(?=[,)])", named, _START + nodes)
    made = "".join(f"{name} = Constant<value = {text}>()\n" for text, name in constants.items())
    model = parse(f"g (float[{ROWS},4] x) => ({outputs}) {{ {made} {nodes} }}", 18)
    for output in model.graph.output:
        output.type.tensor_type.ClearField("shape")
    return model


def keeping(count, seed=0):
    x = normal(ROWS, 4, seed=count + 100 * seed)
    x[:, 0] = np.abs(x[:, 0]) * np.where(np.random.default_rng(count).permutation(ROWS) < count, 1, -1)
    return {"x": x}
