"""Fusion across layers: neighbouring launches that one kernel can do, and which of those to take.

It wins by a factor of two on some layers and loses on others. So the layers are lowered apart, and a run of launches
is offered as one. The tuner chooses by timing, and without it an estimate does.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from weldnn.compiler.lowering import Fusion, Work
from weldnn.graph.elements import FP32, Element
from weldnn.graph.ops.pool import MaxPool
from weldnn.graph.ops.quantize import Saturate
from weldnn.kernels.common.access import Epilogue, Frame
from weldnn.kernels.common.call import Target, Task
from weldnn.kernels.common.layout import Layout, Mode, channels_last, coalesce
from weldnn.kernels.common.tensor import Storage, Tensor, tensors_in, traffic_of
from weldnn.kernels.common.tiles import transposes
from weldnn.kernels.conv import pooled, stem
from weldnn.kernels.conv.chain import Chain
from weldnn.kernels.conv.costs import COSTS, at_memory_speed
from weldnn.kernels.conv.depthwise import Depthwise
from weldnn.kernels.conv.implicit_gemm import Convolution
from weldnn.kernels.conv.problem import ConvProblem, Operand
from weldnn.kernels.conv.separable import Separable
from weldnn.kernels.elementwise.pointwise import Pointwise
from weldnn.kernels.pooling.pool import Pooling

_WIDEST = 256
"""The most channels that a program holds of a pixel at once."""
_LEAST_GAIN, _LEAST_BYTES = 3, 12 << 20
"""For an untuned fusion: the microseconds that it must save, and the size of a tensor below which it is not sought."""


class _Run:
    """Neighbouring tasks, and what passes between them."""

    def __init__(self, uses: Counter[Storage], target: Target) -> None:
        self._uses, self.target = uses, target

    def is_private(self, tensor: Tensor) -> bool:
        """Whether one launch writes it, and one reads it once."""
        return tensor.storage.kind == "arena" and self._uses[tensor.storage] == 2

    def passing(self, out: Epilogue, x: Tensor, element: Element | None = None) -> Epilogue | None:
        """The epilogue that hands a 1x1 or depthwise layer its input x, and stores it only if others need it."""
        for register, y in out.outputs:
            if (y.storage, y.layout.offset, out.frame.width) == (x.storage, x.layout.offset, x.shape[1]):
                rows, columns = out.frame.modes(y.layout)
                alike = rows == x.layout.modes((0, *range(2, len(x.shape))))
                if alike and columns == coalesce([Mode(x.shape[1], 1)]) and not out.frame.split:
                    kept = tuple(one for one in out.outputs if one[1] is not y or not self.is_private(y))
                    return replace(out, outputs=kept, passes=(register, element or y.element))
        return None


def _is_plain(problem: ConvProblem) -> bool:
    """Three passes for float32 leave no registers for a second layer."""
    return problem.groups == 1 and problem.element is not FP32 and not problem.out.frame.split and not problem.before


def _is_dense(operand: Operand) -> bool:
    return operand.window.taps == 1 and not any(map(any, operand.window.pads))


def _is_last(problem: ConvProblem) -> bool:
    """Whether it is 1x1, and a program can hold all its sums."""
    flat = len(problem.operands) == 1 and problem.operands[0].pixel_pitch is not None
    return flat and _is_plain(problem) and problem.width <= _WIDEST and not problem.out.scatters


def _by_channel(out: Epilogue) -> bool:
    """Whether it treats all pixels alike and stores nothing, so that it can be applied to any of them, and again."""
    return not out.stored and not out.varies_by_row


def _chains(run: _Run, problems: list[ConvProblem]) -> Iterator[Task[Any]]:
    if not all(map(_is_plain, problems)) or len({problem.element for problem in problems}) > 1:
        return
    for place in range(max(len(problems) - 2, 0), min(len(problems), 2)):
        head, body, tail = [None, *problems, None][place : place + 3]
        assert body
        if not all(_is_dense(x) and x.channels * body.element.size <= 2 * _WIDEST for x in body.operands):
            continue
        if body.out.scatters or not (head or tail or body.width > _WIDEST // 2):
            continue
        index = -1
        if head:
            fed = [
                (i, out) for i, x in enumerate(body.operands) if x.pixel_pitch and (out := run.passing(head.out, x.x))
            ]
            if len(fed) != 1 or len(head.operands) > 1 or head.width > _WIDEST:
                continue
            index, head = fed[0][0], replace(head, out=fed[0][1])
        if tail:
            if not _is_last(tail) or not (out := run.passing(body.out, tail.operands[0].x)):
                continue
            body = replace(body, out=out)
        yield Chain(head, body, tail, index)


def _separable(run: _Run, first: ConvProblem | None, middle: Depthwise, last: ConvProblem) -> Iterator[Task[Any]]:
    simple = middle.w.shape[1] == middle.x.shape[1] and middle.window.taps <= 9
    if not (simple and _is_last(last) and (filtered := run.passing(middle.out, last.operands[0].x))):
        return
    if filtered.stored:
        return
    if first:
        (operand, *others), element = first.operands, middle.x.element
        if others or not _is_plain(first) or not operand.pixel_pitch or operand.channels > 64:
            return
        expanded = run.passing(first.out, middle.x, element if element.is_quantized else FP32)
        if (
            not expanded
            or not _by_channel(expanded)
            or first.element != last.element
            or operand.x.shape[2:] != middle.x.shape[2:]
        ):
            return
        first = replace(first, out=expanded)
    yield Separable(first, replace(middle, out=filtered), last)


def _before_pooling(run: _Run, conv: ConvProblem, pool: Pooling) -> ConvProblem | None:
    """The convolution that hands its results to a max pooling, and stores none."""
    if not isinstance(pool.op, MaxPool) or pool.op.indices:
        return None
    out, stored = run.passing(conv.out, pool.x, FP32), pool.x.element
    if not out or not out.passes or not _by_channel(out) or conv.out.frame.shape != pool.x.shape:
        return None
    if stored.is_quantized:  # Rounding comes after the maximum, for a quarter of the pixels.
        if not out.steps or not isinstance(out.steps[-1].op, Saturate):
            return None
        out = replace(out, steps=out.steps[:-1], passes=(out.steps[-1].operands[0], FP32))
    return replace(conv, out=out) if stored.is_float or stored.is_quantized else None


def _pooled(run: _Run, conv: ConvProblem, pool: Pooling) -> Iterator[Task[Any]]:
    if not conv.before and pooled.suits(conv, pool.op.window) and (inner := _before_pooling(run, conv, pool)):
        yield pooled.PooledConvolution(inner, pool.op.window, pool.out, pool.x.element.name)


def _handing(run: _Run, first: Epilogue, conv: ConvProblem) -> tuple[Epilogue, int] | None:
    """Pointwise work that passes a convolution its pixels, and the pitch that they would have been stored at."""
    (operand, *others), ((register, y), *more) = conv.operands, first.outputs
    if others or more or first.slices or conv.groups > 1 or y.storage != operand.x.storage or not run.is_private(y):
        return None
    if y.layout.offset or operand.x.layout.offset or len(y.shape) < 2 or not any(y.layout.strides):
        return None
    frame = Frame.of(y.shape, y.layout.order)
    rows, columns = frame.modes(y.layout)
    if len(rows) > 1 or columns != coalesce([Mode(frame.width, 1)]):
        return None
    pitch = rows[0].stride if rows else operand.pixel_pitch or 0
    return replace(first, frame=frame, outputs=(), passes=(register, y.element)), pitch


def _stem(run: _Run, first: Epilogue | None, conv: ConvProblem, pool: Pooling | None = None) -> Iterator[Task[Any]]:
    if not stem.suits(conv, run.target):
        return
    x = conv.operands[0].x
    if x.layout.modes(channels_last(4)) != coalesce([Mode(math.prod(x.shape), 1)]):
        return
    if not first:
        layout = Layout.dense((math.prod(x.shape) // 4, 4))._replace(offset=x.layout.offset)
        pixels = replace(x, layout=layout, padded_to=0)
        before = Epilogue(Frame.of(pixels.shape, (0, 1)), 1, (pixels,), (), (), passes=(1, x.element))
    elif (handed := _handing(run, first, conv)) and handed[1] == 4:
        before = handed[0]
    else:
        return
    if not pool:
        yield stem.Stem(before, conv, conv.out)
    elif stem.pools(conv, pool.op.window, pool.out, pool.x.element) and (inner := _before_pooling(run, conv, pool)):
        yield stem.Stem(before, inner, pool.out, pool.op.window, pool.x.element.name)


def _in_the_load(run: _Run, first: Epilogue, conv: ConvProblem) -> Iterator[Task[Any]]:
    """Pointwise work, such as batch norm and ReLU or the input's conversion, as the convolution loads its pixels."""
    if not (handed := _handing(run, first, conv)):
        return
    (before, pitch), operand = handed, conv.operands[0]
    by_rows = operand.pixel_pitch == pitch and operand.x.shape[1] == before.frame.width
    by_rows = by_rows and not transposes(replace(first, frame=before.frame))
    if by_rows or (pitch == 4 and operand.pixel_pitch is None and operand.window.taps <= 16):
        yield Convolution(replace(conv, before=before))


def _tasks(run: _Run, tasks: list[Task[Any]]) -> Iterator[Task[Any]]:
    match tasks:
        case _ if len(convs := [task.problem for task in tasks if isinstance(task, Convolution)]) == len(tasks):
            yield from _chains(run, convs)
            yield from _stem(run, None, convs[0]) if len(convs) == 1 else ()
        case [Depthwise() as middle, Convolution(last)]:
            yield from _separable(run, None, middle, last)
        case [Convolution(first), Depthwise() as middle, Convolution(last)]:
            yield from _separable(run, first, middle, last)
        case [Convolution(first), Pooling() as pool]:
            yield from _pooled(run, first, pool)
            yield from _stem(run, None, first, pool)
        case [Pointwise(out), Convolution(last)]:
            yield from _in_the_load(run, out, last)
            yield from _stem(run, out, last)
        case [Pointwise(out), Convolution(first), Pooling() as pool]:
            yield from _stem(run, out, first, pool)


def _reads_own_results(works: Sequence[Work]) -> bool:
    """Whether a later layer takes more of an earlier one than what is handed on. It would come from other threads."""
    for index, work in enumerate(works[1:], 1):
        earlier = {y.contents for one in works[:index] for y in one.task.out.stored}  # type: ignore[attr-defined]
        written = {y.contents for y in work.task.out.stored}  # type: ignore[attr-defined]
        taken = [
            x for x in tensors_in(work.task) if x.contents not in written and not earlier.isdisjoint(x.contents.all())
        ]
        if len(taken) != 1:
            return True
    return False


def offers(works: Sequence[Work], target: Target, least: int = 0) -> list[Fusion]:
    """What can be fused, where a run's first launch stores at least so many bytes, and round a stem."""
    results = [getattr(work.task, "out", None) for work in works]
    large = {i for i, out in enumerate(results) if isinstance(out, Epilogue) and out.stored[0].nbytes >= least}
    convs = ((i, work.task.problem) for i, work in enumerate(works) if isinstance(work.task, Convolution))
    stems = [i for i, problem in convs if stem.suits(problem, target)]
    starts = sorted({*large, *stems, *(i - 1 for i in stems if i)})
    if not starts or target.interpreted or not target.tensor_cores:
        return []
    run, found = _Run(Counter(x.storage for work in works for x in tensors_in(work.task)), target), []
    for start in starts:
        for stop in range(start + 1, min(start + 3, len(works)) + 1):
            parts = works[start:stop]
            for task in _tasks(run, [work.task for work in parts]):
                if start not in large and not isinstance(task, stem.Stem):
                    continue
                if not _reads_own_results(parts) and not any(work.behind for work in parts) and task.configs(target):
                    names = tuple(dict.fromkeys(name for work in parts for name in work.names))
                    label = ", ".join(work.label for work in parts)
                    found.append(Fusion(start, stop, Work(task, names, label, parts[0].where)))
    return found


def estimate(work: Work, target: Target) -> float:
    """A launch's microseconds, untuned."""
    return work.task.estimate(target) or at_memory_speed(traffic_of(work.task), COSTS.wave)


def worth_timing(works: Sequence[Work], target: Target) -> list[Fusion]:
    def is_near(one: Fusion) -> bool:
        return estimate(one.work, target) < 2 + 1.4 * sum(estimate(x, target) for x in works[one.start : one.stop])

    return list(filter(is_near, offers(works, target)))


def untuned(works: Sequence[Work], target: Target) -> tuple[list[Work], list[Fusion]]:
    """The launches, and what was on offer.

    A fused kernel takes longer to compile, and its estimate is rougher, so it must gain clearly. The estimate is an
    H100's, and on other generations fusion is left to the tuner.
    """
    fusions = offers(works, target, _LEAST_BYTES) if target.arch == 90 else []
    fused = {id(one.work) for one in fusions if not isinstance(one.work.task, stem.Stem)}

    def cost(work: Work) -> float:
        return 1.05 * estimate(work, target) + _LEAST_GAIN if id(work) in fused else estimate(work, target)

    return cheapest(works, fusions, cost), fusions


def cheapest(works: Sequence[Work], fusions: Sequence[Fusion], cost: Callable[[Work], float]) -> list[Work]:
    """The launches, with those fusions that make the least sum."""
    if not fusions:
        return list(works)
    ending: dict[int, list[Fusion]] = {}
    for fusion in fusions:
        ending.setdefault(fusion.stop, []).append(fusion)
    contested = {index for fusion in fusions for index in range(fusion.start, fusion.stop)}
    best = [(0.0, Fusion(0, 0, work)) for work in works[:1]]
    for index, work in enumerate(works):
        ways = [(best[one.start][0] + cost(one.work), one) for one in ending.get(index + 1, ())]
        alone = best[index][0] + (cost(work) if index in contested else 0), Fusion(index, index + 1, work)
        best.append(min([alone, *ways], key=lambda way: way[0]))
    chosen, stop = [], len(works)
    while stop:
        chosen.append(best[stop][1].work)
        stop = best[stop][1].start
    return chosen[::-1]
