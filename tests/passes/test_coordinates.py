"""Coordinates and indices keep their accuracy in `fp16`, which from 2048 on has only every other whole number."""

import numpy as np
import pytest

import weldnn
from tests.formats.onnx.models import assert_close, normal, parse, run_onnxruntime

REGIONS = np.float32([[2500.4, 0, 2504.7, 1], [2901.1, 0, 2903.3, 2]])

# Each makes `seen` from the picture `x` and the coordinates `at`. A convolution follows, so tensors are narrowed.
SAMPLERS = {
    "GridSample": ("moved = Tanh(at)  seen = GridSample(x, moved)", normal(1, 2, 8, 2)),
    "RoiAlign": (
        """moved = Abs(at)  n = Constant<value_ints=[0, 0]>()
        seen = RoiAlign<output_width=2, sampling_ratio=2>(x, moved, n)""",
        REGIONS,
    ),
    "Resize": ('moved = Abs(at)  seen = Resize<mode="linear">(x, "", moved)', np.float32([1, 1, 1, 0.7001])),
    "Range": (
        """end = Constant<value_float=3001.0>()  step = Constant<value_float=1.0>()
        count = Range(at, end, step)  wave = Sin(count)  seen = Mul(x, wave)""",
        np.float32(1),
    ),
    "a gathered position": (
        """moved = Abs(at)  row = Flatten<axis=0>(moved)  whole = Cast<to=7>(row)  index = Squeeze(whole)
        seen = Gather<axis=3>(x, index)""",
        REGIONS,
    ),
    "a compared position": (
        """moved = Abs(at)  column = Flatten<axis=2>(moved)  whole = Cast<to=7>(column)
        first = Constant<value_int=0>()  end = Constant<value_int=3000>()  step = Constant<value_int=1>()
        count = Range(first, end, step)  hit = Equal(whole, count)  mask = Cast<to=1>(hit)
        weight = ReduceMax<axes=[0]>(mask)  seen = Mul(x, weight)""",
        REGIONS,
    ),
}


def check(body, at, device, tolerance):
    feeds = {"x": normal(1, 8, 2, 3000), "at": np.asarray(at), "w": normal(8, 8, 1, 1)}
    ports = ", ".join(f"float{list(array.shape) or ''} {name}" for name, array in feeds.items())
    model = parse(f"g ({ports}) => (float[n,c,h,width] y) {{ {body} }}")
    with weldnn.load(model, device=device, precision="fp16") as net:
        assert_close(list(net.run(feeds).values()), run_onnxruntime(model, feeds), tolerance)


@pytest.mark.parametrize("name", SAMPLERS)
def test_what_is_sampled_comes_from_the_right_place(name, kernel_device):
    body, at = SAMPLERS[name]
    check(f"{body}  y = Conv(seen, w)", at, kernel_device, 3e-3)


def test_boxes_are_decoded_to_a_hundredth_of_a_pixel(kernel_device):
    """They pass through memory twice on their way."""
    body = """raw = Conv(x, w)  shift = Sigmoid(raw)  centre = Add(shift, at)  left, right = Split<axis=1>(centre)
        swapped = Concat<axis=1>(right, left)  y = Add(swapped, shift)"""
    check(body, np.arange(3000, dtype=np.float32), kernel_device, 0.01 / 3000)
