"""All that the stand-in uses or replaces within weldnn."""

import contextlib
import functools
from dataclasses import replace

from weldnn.graph.elements import ELEMENTS
from weldnn.kernels.conv import stem
from weldnn.kernels.conv.wgmma import search as wgmma
from weldnn.kernels.elementwise import compare, pointwise
from weldnn.plan.kernel import Binary, Group, Variable
from weldnn.plan.plan import Launch
from weldnn.runtime import graph, nvjpeg
from weldnn.runtime.gpu import OLDEST_DRIVER, Gpu
from weldnn.toolchain import build
from weldnn.toolchain.triton_internals import interpret, interpreting
from weldnn.tuning import trial

__all__ = ["ELEMENTS", "OLDEST_DRIVER", "Binary", "Group", "Launch", "Variable", "interpret", "interpreting"]


_SUITS = {module: module.suits for module in (stem, wgmma)}


def specialise_warps(patch):
    """Lets plans take the kernels that the stand-in leaves out."""
    for module, suits in _SUITS.items():
        patch.setattr(module, "suits", suits)


def redirect(patch, compile_kernel, add_edges, jpeg_library):
    patch.setattr(nvjpeg, "_library", lambda: jpeg_library)
    patch.setattr(Gpu, "_opened", {})
    patch.setattr(graph, "_add_edges", add_edges)  # It is looked up on import.
    for name in "_here", "_workers":
        patch.setattr(build, name, functools.partial(contextlib.nullcontext, compile_kernel))
    # Each program takes the interpreter milliseconds, so large tensors and the tuner's comparisons get fewer.
    patch.setattr(pointwise, "tiles", functools.partial(_tiles, pointwise.tiles))
    for module in _SUITS:  # These take each warp as long.
        patch.setattr(module, "suits", lambda *_: False)
    for module in compare, trial:
        patch.setattr(module, "PROGRAMS", 2)


def _tiles(tiles, height, width, target, *more, **named):
    return tiles(height, width, replace(target, interpreted=height * width > 1 << 16), *more, **named)


def has_opened_a_gpu():
    return bool(Gpu._opened)


def disown():
    """What outlives the stand-in must not bring its handles to a real driver. It acts as in a forked child."""
    for gpu in Gpu._opened.values():
        gpu._process = None
