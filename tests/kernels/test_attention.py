"""The attention kernel, and the passes that make a transformer's block a few launches."""

import numpy as np
import pytest

from tests.harness import Case, Forced, across_precisions
from weldnn.compiler import planner
from weldnn.compiler.assemble import Choice
from weldnn.graph.ops.attention import Attention
from weldnn.graph.ops.index import CumSum, Scatter
from weldnn.kernels.common.call import Target
from weldnn.kernels.matmul.attention import FusedAttention
from weldnn.toolchain import triton_internals

LOWEST = float(np.finfo(np.float32).min)


def attend(s, *operands):
    return s.apply(Attention(0.3), *operands)


def mask(value):
    """It hides the first keys from all queries, and all keys from one."""
    terms = np.zeros((5, 7), np.float32)
    terms[:, :2] = terms[3] = value
    return terms


ATTENTIONS = {
    "odd sizes": lambda s: attend(s, s.x(2, 3, 5, 12), s.x(2, 3, 7, 12), s.x(2, 3, 7, 20)),
    "broadcast": lambda s: attend(s, s.x(2, 3, 5, 8), s.x(1, 3, 7, 8), s.x(7, 8), s.x(2, 1, 1, 7)) + s.x(8),
    "deep and wide": lambda s: attend(s, s.x(3, 136), s.x(4, 136), s.x(4, 136)),
    "masked": lambda s: attend(s, s.x(2, 5, 8), s.w(7, 8), s.x(2, 7, 8), mask(-np.inf)),
    "transposed": lambda s: attend(s, *(s.transpose(s.x(2, 8, 5), (0, 2, 1)) for _ in range(3))),
}


@across_precisions(ATTENTIONS)
def test_attention(kernel_device, precision, name):
    Case(ATTENTIONS[name]).check(kernel_device, precision)


@pytest.mark.parametrize("precision", ["fp16", "fp32"])
def test_every_configuration(kernel_device, precision):
    forced = Forced(
        Case(lambda s: attend(s, s.x(70, 32), s.x(130, 32), s.x(130, 32), s.x(70, 130))), kernel_device, precision
    )
    task = forced.task(FusedAttention)
    for index, config in enumerate(task.configs(forced.target)):
        forced.check(task, Choice(config, specialized=index % 2 == 1))


@pytest.mark.parametrize(("keys", "masked"), [(65, False), (80, True)])
def test_a_few_keys_past_the_last_block_take_a_smaller_step(kernel_device, keys, masked):
    def draw(s):
        hidden = np.where(np.arange(keys) < np.array([[0], [64], [70], [keys]]), -np.inf, 0).astype(np.float32)
        return attend(s, s.x(2, 4, 32), s.x(2, keys, 32), s.x(2, keys, 24), *[hidden] * masked)

    forced = Forced(Case(draw), kernel_device, "fp16")
    config = (task := forced.task(FusedAttention)).untuned(forced.target)
    assert config.tail
    forced.check(task, Choice(config))


def guarded(s, p):
    return s.map("where", s.map("bit_not", s.map("equal", p, p)), 0, p)


def windows(s, scores):
    split = s.reshape(scores + s.w(3, 5, 7), (2, 2, 3, 5, 7)) + s.w(2, 1, 5, 7)
    return s.softmax(s.reshape(split, (4, 3, 5, 7)))


SPELLINGS = {
    "plain": lambda s, q, k: s.softmax(s.matmul(q, k)),
    "scaled after a mask": lambda s, q, k: s.softmax((s.x(4, 1, 1, 7) + s.matmul(q, k)) / 3 + s.w(5, 7)),
    "all masked gives NaN": lambda s, q, k: s.softmax(s.matmul(q, k) + mask(-np.inf)),
    "all masked gives zeros": lambda s, q, k: guarded(s, s.softmax(s.matmul(q, k) + mask(-np.inf))),
    "shifted windows": lambda s, q, k: windows(s, s.matmul(q, k)),
}


def spelled(weights, also=lambda p: []):
    def draw(s):
        p = weights(s, s.x(4, 3, 5, 8), s.transpose(s.x(4, 3, 7, 8), (0, 1, 3, 2)))
        return [s.matmul(p, s.x(4, 3, 7, 8)), *also(p)]

    return Case(draw)


@pytest.mark.parametrize("name", SPELLINGS)
def test_separate_nodes_become_one_launch(name, kernel_device):
    case = spelled(SPELLINGS[name])
    assert case.kernels() == ["pointwise"] * (name == "scaled after a mask") + ["attention"]
    case.check(kernel_device)


def test_scales_on_projected_operands_need_no_launch(kernel_device):
    """They are views of one product, so neither scale can go into its weights."""

    def draw(s):
        q, k, v = s.split(s.linear(s.x(3, 5, 8), s.w(24, 8)), 3, -1)
        return s.matmul(s.softmax(s.matmul(q * 0.5, 0.7 * s.transpose(k, (0, 2, 1)))), v)

    case = Case(draw)
    assert case.kernels() == ["conv", "attention"]
    case.check(kernel_device)


def test_a_mask_of_the_lowest_float_does_not_overflow(kernel_device):
    case = spelled(lambda s, q, k: s.softmax(s.matmul(q, k) + s.given(mask(LOWEST)) * 1))
    np.testing.assert_allclose(case.run(kernel_device, "fp16")["y0"], case.run("cpu")["y0"], atol=1e-2)


def test_what_only_resembles_attention_is_left():
    assert "attention" not in spelled(SPELLINGS["plain"], also=lambda p: [p]).kernels()
    assert "attention" not in spelled(lambda s, q, k: s.softmax(s.matmul(q, k), -2)).kernels()
    assert "attention" not in spelled(lambda s, q, k: s.softmax(s.matmul(q, k) * s.w(5, 7))).kernels()


def norm(s, x):
    """As opsets before 17 have it."""
    centred = x - s.reduce(x, "mean", [-1])
    return centred / s.map("sqrt", s.reduce(s.map("pow", centred, 2), "mean", [-1]) + 1e-5) * s.w(16) + s.w(16)


def dense(s, x, inputs=16, outputs=16):
    return s.linear(x, s.w(outputs, inputs), s.w(outputs))


def mlp(s, x):
    y = dense(s, norm(s, x), 16, 32)
    return dense(s, y * (s.map("erf", y / 2**0.5) + 1) * 0.5, 32)


def heads(s, x, batch, tokens):
    qkv = s.transpose(s.reshape(dense(s, x, 16, 48), (batch, tokens, 3, 2, 8)), (2, 0, 3, 1, 4))
    q, k, v = (s.reshape(part, (batch, 2, tokens, 8)) for part in s.split(qkv, 3, 0))
    y = s.matmul(s.softmax(s.matmul(q * 0.35, s.transpose(k, (0, 1, 3, 2)))), v)
    return dense(s, s.reshape(s.transpose(y, (0, 2, 1, 3)), (batch, tokens, 16)))


def vit_block(s):
    x = s.x(2, 5, 16)
    x = x + heads(s, norm(s, x), 2, 5)
    return x + mlp(s, x)


def swin_block(s, shift):
    def rolled(x, by):
        for axis in (1, 2) if by else ():
            x = s.concat([s.slice(x, axis, by, None), s.slice(x, axis, 0, by)], axis)
        return x

    def regrouped(x, split, shape):
        return s.reshape(s.transpose(s.reshape(x, split), (0, 1, 3, 2, 4, 5)), shape)

    x = s.x(2, 4, 6, 16)
    y = heads(s, regrouped(rolled(norm(s, x), shift), (2, 2, 2, 3, 2, 16), (12, 4, 16)), 12, 4)
    x = x + rolled(regrouped(y, (2, 2, 3, 2, 2, 16), (2, 4, 6, 16)), -shift)
    return x + mlp(s, x)


def convnext_block(s):
    x = s.mix(s.x(2, 16, 5, 4), 16, 16)
    y = mlp(s, s.transpose(s.conv(x, s.w(16, 1, 3, 3), padding=1, groups=16), (0, 2, 3, 1)))
    return s.mix(x + s.transpose(y, (0, 3, 1, 2)) * s.w(16, 1, 1), 16)


BLOCKS = {
    "vit": (vit_block, 7),
    "swin": (lambda s: swin_block(s, 0), 7),
    "shifted swin": (lambda s: swin_block(s, 1), 9),
    "convnext": (convnext_block, 3 + 4),  # With the input's copy and a convolution on each side.
}


@pytest.mark.parametrize("name", BLOCKS)
def test_a_block_is_few_launches(name, kernel_device):
    draw, launches = BLOCKS[name]
    case = Case(draw)
    assert len(case.lower("fp16").apart) == launches
    case.check(kernel_device, "fp16")


@pytest.mark.parametrize("shape", [(), (4,), (6, 1), (2, 1, 1), (6, 4), (2, 1, 4), (2, 6, 4)])
@pytest.mark.parametrize("source", [(2, 3, 2, 4), (8, 6), (12, 4)])
def test_pointwise_work_after_views_broadcasts_as_before(source, shape):
    def draw(s):
        y = s.transpose(s.reshape(s.softmax(s.x(*source)), (6, 2, 4)), (1, 0, 2))
        return y - s.w(*shape)

    Case(draw).check("interpret")


@pytest.mark.parametrize(
    ("arch", "precision"), [(75, "bf16"), (80, "fp32"), (90, "fp16"), (100, "bf16"), (120, "tf32")]
)
def test_kernels_compile(arch, precision):
    """The interpreter accepts more than the compiler does."""

    def draw(s):
        at = s.given(np.zeros((4, 1), np.int64))
        return [
            attend(s, s.x(2, 70, 32), s.x(2, 70, 32), s.x(2, 70, 32), s.x(70, 70)),
            s.apply(Scatter(0, "add" if arch < 100 else ""), s.x(5, 8), at, s.x(4, 8)),
            s.apply(CumSum(1), s.x(3, 40)),
        ]

    target = Target(arch)
    lowered = Case(draw).lower(precision, target)
    kernels = {one.name: one for one in planner.assemble(lowered, planner.untuned(lowered, target)).plan.kernels}
    for name in "scatter", "running_sum", "attention":
        outputs, metadata = triton_internals.compile_stages(kernels[name], arch)
        assert metadata["shared"] <= (99 if arch >= 80 else 64) << 10
    assert ("mma" in outputs["ptx"]) == (arch >= 80)
