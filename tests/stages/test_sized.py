"""A graph whose input sizes are counts gives what the exact one does, with NaN past the counts."""

import itertools

import numpy as np
import onnx
import pytest

from tests.formats.onnx.models import assert_close, normal, parse
from weldnn import ModelError, formats
from weldnn.devices.opening import open_device
from weldnn.graph.evaluate import evaluate
from weldnn.graph.options import Options
from weldnn.graph.trace import specialize
from weldnn.stages import sized
from weldnn.stages.sized import Free
from weldnn.stages.stage import COUNTS

ROOM = 2, 8, 12
WEIGHTS = {
    "k": normal(8, 8, 3, 3) / 8,
    "k2": normal(8, 8, 2, 2) / 5,
    "k1": normal(8, 8, 1, 1) / 3,
    "deep": normal(8, 1, 3, 3) / 3,
    "stem": normal(8, 3, 3, 3) / 5,
    "dense": normal(8, 8) / 3,
    "gain": normal(8),
    "twice": np.float32([1, 1, 2, 2]),
    "uneven": np.float32([1, 1, 1.5, 2]),
    "rows": np.int64([0, 8, -1]),
}
FLOOR = 'coordinate_transformation_mode = "asymmetric", nearest_mode = "floor"'
HALVED = "small = Conv<strides = [2, 2], pads = [1, 1, 1, 1]>(x, k)"
ALWAYS = {
    "conv": "y = Conv<pads = [1, 1, 1, 1]>(x, k)",
    "conv valid": "y = Conv<strides = [2, 3]>(x, k)",
    "conv dilated": "y = Conv<dilations = [2, 1], pads = [2, 0, 1, 3], group = 8>(x, deep)",
    "conv 1x1": "y = Conv<strides = [2, 2]>(x, k1)",
    "conv 1x1 padded": "y = Conv<pads = [0, 1, 2, 1]>(x, k1)",
    "conv same": 'y = Conv<auto_pad = "SAME_UPPER">(x, k2)',
    "conv same lower": 'y = Conv<auto_pad = "SAME_LOWER">(x, k2)',
    "transposed": "y = ConvTranspose<strides = [2, 2]>(x, k2)",
    "transposed cropped": "y = ConvTranspose<strides = [2, 1], pads = [2, 1, 1, 2], output_padding = [1, 0]>(x, k)",
    "transposed same": 'y = ConvTranspose<strides = [2, 2], auto_pad = "SAME_UPPER">(x, k)',
    "max": "y = MaxPool<kernel_shape = [2, 3], strides = [2, 2]>(x)",
    "max padded": "y = MaxPool<kernel_shape = [3, 3], strides = [2, 2], pads = [1, 1, 1, 1]>(x)",
    "max ceil": "y = MaxPool<kernel_shape = [3, 2], strides = [2, 3], pads = [0, 1, 0, 1], ceil_mode = 1>(x)",
    "max same": 'y = MaxPool<kernel_shape = [2, 2], strides = [2, 1], auto_pad = "SAME_UPPER">(x)',
    "mean": "y = AveragePool<kernel_shape = [3, 2], strides = [3, 2]>(x)",
    "mean padded": "y = AveragePool<kernel_shape = [3, 3], pads = [1, 1, 1, 2]>(x)",
    "mean of padding": "y = AveragePool<kernel_shape = [3, 3], pads = [1, 1, 1, 2], count_include_pad = 1>(x)",
    "mean ceil": "y = AveragePool<kernel_shape = [3, 2], strides = [2, 2], ceil_mode = 1, count_include_pad = 1>(x)",
    "mean same": 'y = AveragePool<kernel_shape = [2, 3], auto_pad = "SAME_LOWER">(x)',
    "global": "a = GlobalAveragePool(x)  b = GlobalMaxPool(x)  c = Mul(x, a)  y = Add(c, b)",
    "instance norm": "y = InstanceNormalization(x, gain, gain)",
    "nearest": f"y = Resize<{FLOOR}>(x, , twice)",
    "nearest centred": "y = Resize(x, , twice)",
    "linear": 'y = Resize<mode = "linear">(x, , twice)',
    "linear corners": 'y = Resize<mode = "linear", coordinate_transformation_mode = "align_corners">(x, , twice)',
    "joined": f"{HALVED}  large = Resize<{FLOOR}>(small, , twice)  y = Concat<axis = 1>(x, large)",
    "attention": """flat = Reshape(x, rows)  t = Transpose<perm = [0, 2, 1]>(flat)  q = MatMul(t, dense)
        scores = MatMul(q, flat)  p = Softmax(scores)  y = MatMul(p, t)""",
    "shape": "y = Shape(x)",
}
SOMETIMES = {
    "conv same strided": 'y = Conv<auto_pad = "SAME_UPPER", strides = [2, 2]>(x, k)',
    "broadcast": f"{HALVED}  large = Resize<{FLOOR}>(small, , twice)  y = Add(x, large)",
    "nearest by sizes": f"{HALVED}  size = Shape(x)  y = Resize<{FLOOR}>(small, , , size)",
}
"""Their plans hold for even sizes."""


def model(body, channels=8):
    proto = parse(f"g (float[n,{channels},h,w] x) => (y) {{ {body} }}")
    proto.graph.initializer.extend(onnx.numpy_helper.from_array(array, name) for name, array in WEIGHTS.items())
    return formats.read(proto)


def traced(graph, channels=8):
    return sized.trace(graph, {"x": (Free(0), channels, Free(1), Free(2))}, ROOM)


def exact(graph, x):
    try:
        return evaluate(specialize(graph, {"x": x.shape}), {"x": x})["y"]
    except ModelError:
        return None


def padded(run, counts, x):
    if not (found := counts.at((len(x), *x.shape[2:]))):
        return None
    buffer = np.full((ROOM[0], x.shape[1], *ROOM[1:]), np.nan, np.float32)
    buffer[tuple(map(slice, x.shape))] = x
    return run({"x": buffer, COUNTS: found[0]})["y"][tuple(map(slice, found[1]["y"]))]


@pytest.mark.parametrize("case", [*ALWAYS, *SOMETIMES])
def test_every_size_gives_the_exact_result_or_is_refused(case):
    graph = model((ALWAYS | SOMETIMES)[case])
    concrete, counts = traced(graph)
    for h, w in itertools.product((1, 2, 3, 4, 5, 8), (1, 2, 3, 6, 7, 11, 12)):
        x = normal(1 + (h + w) % 2, 8, h, w) - 1
        y, expected = padded(lambda feeds: evaluate(concrete, feeds), counts, x), exact(graph, x)
        assert (y is None) == (expected is None or (case in SOMETIMES and bool(h % 2 or w % 2))), (h, w)
        if y is not None:
            assert_close([y], [expected], 2e-5)


@pytest.mark.parametrize(
    "body",
    [
        "y = Resize(x, , uneven)",
        'y = Resize<mode = "cubic">(x, , twice)',
        "y, where = MaxPool<kernel_shape = [2, 2]>(x)",
        "y = NonZero(x)",
        "y = AveragePool<kernel_shape = [3, 3], pads = [1, 1, 1, 1], ceil_mode = 1, count_include_pad = 1>(x)",
        "q, scale, offset = DynamicQuantizeLinear(x)  y = DequantizeLinear(q, scale, offset)",
    ],
)
def test_what_has_no_rule_is_left_to_exact_plans(body):
    assert traced(model(body)) is None


NETWORK = f"""a = Conv<pads = [1, 1, 1, 1]>(x, stem)  b = HardSwish(a)
    c = Conv<pads = [1, 1, 1, 1], strides = [2, 2], group = 8>(b, deep)  mean = GlobalAveragePool(c)
    gate = Sigmoid(mean)  d = Mul(c, gate)  e = Conv(d, k1)  f = Resize<{FLOOR}>(e, , twice)  g = Add(f, b)
    h = MaxPool<kernel_shape = [3, 3], strides = [2, 2], pads = [1, 1, 1, 1]>(g)
    i = AveragePool<kernel_shape = [2, 2], auto_pad = "SAME_UPPER">(h)  j = InstanceNormalization(i, gain, gain)
    y = ConvTranspose<strides = [2, 2]>(j, k2)"""


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 2e-5), ("fp16", 1e-2)])
def test_kernels_keep_what_is_past_the_counts_from_results(kernel_device, precision, tolerance):
    graph = model(NETWORK, 3)
    concrete, counts = traced(graph, 3)
    program = open_device(kernel_device, Options(precision)).prepare(concrete, False)
    for x in normal(1, 3, 6, 10), normal(2, 3, 8, 6):
        assert_close([padded(program.run, counts, x)], [exact(graph, x)], tolerance)
    program.close()
