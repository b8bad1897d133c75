"""The detection kernels compile for every GPU generation. The interpreter accepts more than the compiler does."""

import numpy as np
import pytest

from weldnn.compiler import planner
from weldnn.graph.builder import Builder
from weldnn.graph.ops.detection import Suppress, TopK
from weldnn.graph.ops.heads import Paste
from weldnn.graph.ops.index import Gather, TruePositions
from weldnn.graph.ops.regions import CropAndResize, RoiAlign, RoiPool
from weldnn.graph.options import Options
from weldnn.graph.trace import specialize
from weldnn.kernels.common.call import Target
from weldnn.toolchain import triton_internals


def detection_graph():
    b = Builder()
    maps, scores = b.input("maps", (1, 16, 9, 9)), b.input("scores", (2, 3000))
    order = b.apply_many(TopK(1, 600), [scores], 2)[1]
    best = b.apply(Gather(1), scores, order)
    outputs = {
        "kept": b.apply(Suppress(0.6, eta=0.9), b.input("boxes", (2, 600, 4)), best > 0),
        "least": b.apply(TopK(0, 2, largest=False), b.input("numbers", (20,), np.uint64)),
        "pooled": b.apply(RoiPool((2, 2)), maps, b.input("regions", (3, 5))),
        "positions": b.apply_many(TruePositions(50), [b.flatten(scores, 0) > 0], 2)[0],
        "aligned": b.apply(RoiAlign((2, 2)), maps, b.input("rois", (3, 5))),
        "resized": b.apply(CropAndResize((2, 2)), maps, b.input("detections", (3, 7))),
    }
    pasted = b.input("logits", (2, 9, 9)), b.input("places", (3, 6), np.int64), b.input("frames", (3, 4))
    outputs |= {"masks": b.apply(Paste(1 << 14, 0.0), *pasted), "enlarged": b.apply(Paste(1 << 14), *pasted)}
    graph = b.build(outputs)
    return specialize(graph, {name: spec.declared for name, spec in graph.specs.items()})


@pytest.mark.parametrize("arch", [75, 80, 90, 100, 120])
def test_detection_kernels_compile(arch):
    target = Target(arch)
    lowered = planner.lower(detection_graph(), Options(), target)
    kernels = {launch.kernel for launch in planner.assemble(lowered, planner.untuned(lowered, target)).plan.launches}
    names = {"sort_runs", "merge_runs", "gather", "suppress", "roi_pool", "crop_and_resize"}
    names |= {"tally", "compact", "roi_align", "paste"}
    assert {kernel.name for kernel in kernels} >= names
    for kernel in kernels:
        if kernel.name in names:
            assert triton_internals.compile_kernel(kernel, arch).shared <= 48 << 10
