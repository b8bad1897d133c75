"""The suppression that has no step for each box."""

import numpy as np
import pytest

from tests.harness import Case
from tests.pictures import models
from tests.toolchain.test_compile import SHARED_MEMORY, compile_all
from weldnn.compiler import planner
from weldnn.graph.ops.detection import Suppress
from weldnn.kernels.common.call import Target

KERNELS = ["compare_boxes", "settle_boxes"]


def crowd(rows, length, limit=None):
    """On whole pixels, so that some boxes are equal, some have no area, and some overlap by exactly a half."""
    random = np.random.default_rng(length)
    low = random.integers(0, 20, (rows, length, 2))
    boxes = np.concatenate([low, low + random.integers(0, 9, low.shape)], 2).astype(np.float32)
    candidates = random.random((rows, length)) < np.linspace(0.9, 0, rows)[:, None]
    return Case(lambda t: t.apply(Suppress(0.5, limit), t.given(boxes), t.given(candidates)))


def greedy(boxes, candidates, limit):
    kept = []
    for i in np.flatnonzero(candidates):
        if len(kept) != limit and all(models.overlap(boxes[i], boxes[j]) <= 0.5 for j in kept):
            kept.append(i)
    return kept


@pytest.mark.parametrize(("rows", "length", "limit"), [(3, 129, None), (2, 300, 40), (2, 1024, None)])
def test_it_keeps_what_a_loop_over_the_boxes_does(kernel_device, rows, length, limit):
    case = crowd(rows, length, limit)
    assert case.kernels() == KERNELS
    for kept, boxes, candidates in zip(case.run(kernel_device)["y0"], *case.feeds.values(), strict=True):
        assert np.flatnonzero(kept).tolist() == greedy(boxes.tolist(), candidates, limit)


def test_a_chain_in_which_each_box_overlaps_the_next_settles(kernel_device):
    boxes = np.float32([[[i, 0, i + 4, 1] for i in range(130)]])
    case = Case(lambda t: t.apply(Suppress(0.5), t.given(boxes), t.given(np.ones((1, 130), bool))))
    assert case.run(kernel_device)["y0"].tolist() == [[True, False] * 65]


@pytest.mark.parametrize(
    ("arch", "length", "limit"), [(75, 1024, 9), (80, 129, 9), (90, 1024, None), (100, 512, None), (120, 1024, 9)]
)
def test_it_compiles(arch, length, limit):
    target = Target(arch, shared_memory=SHARED_MEMORY[arch])
    lowered = crowd(2, length, limit).lower(target=target)
    kernels = planner.assemble(lowered, planner.untuned(lowered, target)).plan.kernels
    assert sorted(kernel.name for kernel in kernels) == KERNELS
    for outputs, metadata in compile_all(kernels, arch):
        assert f".target sm_{arch}" in outputs["ptx"] and bytes(outputs["cubin"]).startswith(b"\x7fELF")
        assert metadata["shared"] <= 48 << 10
