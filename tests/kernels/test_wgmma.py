"""The convolution with specialised warps. A GPU of few SMs makes small layers take the forms of large ones."""

import random

import pytest

from tests.harness import Case, Forced
from tests.kernels.test_configs import CONVS, residual
from weldnn.compiler.assemble import Choice
from weldnn.kernels.conv.extents import Extents
from weldnn.kernels.conv.implicit_gemm import Convolution
from weldnn.kernels.conv.wgmma import search

LAYERS = CONVS | {
    "deep": residual((3, 320, 9, 11), (128, 320, 3, 3), (3, 128, 9, 11), padding=1),
    "deep 1x1": residual((5, 264, 9, 13), (192, 264, 1, 1), (5, 192, 9, 13)),
    "large": residual((3, 32, 19, 21), (64, 32, 3, 3), (3, 64, 19, 21), padding=1),
    "5x5 3-D": residual((2, 16, 3, 7, 6), (48, 16, 2, 5, 5), (2, 48, 2, 7, 6), padding=[0, 2, 2]),
    "1-D dilated": residual((3, 24, 70), (32, 24, 3), (3, 32, 70), padding=4, dilation=4),
    "4x6 strided": residual((2, 16, 12, 18), (32, 16, 4, 6), (2, 32, 6, 5), stride=(2, 3), padding=1),
    "computed weights": lambda t: t.conv(t.x(2, 16, 5, 7), t.x(32, 16, 3, 3) * 0.125, padding=1),
}
FORMS = [
    ("residual", "fp16", 132, {"halo": 0, "split_k": 1}),
    ("residual", "fp16", 132, {"halo": 1, "split_k": 3}),
    ("residual", "bf16", 132, {"halo": 2, "groups": 2}),
    ("residual", "tf32", 132, {"halo": 2, "split_k": 2}),
    ("residual 1x1", "fp16", 2, {"teams": 2, "resident": True}),
    ("deep", "fp16", 132, {"split_k": 8, "columns": 32}),
    ("deep", "fp16", 132, {"split_k": 6, "groups": 2, "halo": 1}),
    ("deep", "fp16", 2, {"halo": 2, "resident": False, "teams": 2}),
    ("deep", "fp16", 2, {"halo": 1, "paired": True, "teams": 1, "groups": 2}),
    ("deep 1x1", "fp16", 2, {"paired": True, "teams": 2, "columns": 192}),
    ("deep 1x1", "tf32", 3, {"teams": 3, "columns": 96}),
    ("deep 1x1", "fp16", 2, {"together": 2}),
    ("large", "fp16", 2, {"halo": 2, "teams": 3}),
    ("large", "fp16", 2, {"halo": 2, "blocks": 2}),
    ("large", "fp16", 2, {"halo": 1, "groups": 3}),
    ("5x5 3-D", "fp16", 132, {"halo": 2}),
    ("5x5 3-D", "fp16", 132, {"halo": 1, "split_k": 4}),
    ("1-D dilated", "fp16", 132, {"halo": 2}),
    ("asymmetric dilated", "fp16", 132, {"halo": 2}),
    ("same lower", "fp16", 132, {}),
    ("padding past the window", "fp16", 132, {"halo": 2}),
    ("strided", "fp16", 132, {"split_k": 4}),
    ("4x6 strided", "fp16", 132, {"halo": 2}),
    ("strided 3-D", "fp16", 132, {}),
    ("transposed", "fp16", 132, {"halo": 2}),
    ("projection shortcut", "fp16", 132, {"split_k": 3}),
    ("projection shortcut", "tf32", 132, {"split_k": 1}),
    ("computed weights", "fp16", 132, {}),
]


def configs_of(forced):
    if forced.target.arch != 90:
        pytest.skip("only compute capability 9.0 has wgmma")
    task = forced.task(Convolution)
    return task, sorted(set(search.configs(Extents.of(task.problem), forced.target)))


@pytest.mark.parametrize(("name", "precision", "sms", "form"), FORMS, ids=lambda value: str(value).replace(" ", "_"))
def test_each_form(kernel_device, name, precision, sms, form):
    forced = Forced(Case(LAYERS[name]), kernel_device, precision, sms=sms)
    task, configs = configs_of(forced)
    fitting = [config for config in configs if form.items() <= config._asdict().items()]
    forced.check(task, Choice(fitting[-1], specialized=FORMS.index((name, precision, sms, form)) % 2 == 0))


@pytest.mark.parametrize("seed", range(12))
def test_any_form(kernel_device, seed):
    draw = random.Random(seed)
    name, precision, sms, _ = draw.choice(FORMS)
    forced = Forced(Case(LAYERS[name]), kernel_device, precision, sms=draw.choice([sms, 3, 6]))
    task, configs = configs_of(forced)
    forced.check(task, Choice(draw.choice(configs), specialized=seed % 2 == 0))
