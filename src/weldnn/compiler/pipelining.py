"""A normalisation reads its input twice, and the second reading should find it in the L2 cache.

Where there are many groups, each in one piece of memory, a program does both readings of one. Otherwise an input that
is too large for the cache goes a few pictures at a time.
"""

from dataclasses import replace

from weldnn.compiler.lowering import Work
from weldnn.graph.ops.reduce import Normalize
from weldnn.kernels.common.access import Epilogue, Frame, Reader
from weldnn.kernels.common.call import Target, cdiv
from weldnn.kernels.common.tensor import Contents, Tensor
from weldnn.kernels.elementwise.pointwise import Pointwise
from weldnn.kernels.reduction.reduce import Reduction
from weldnn.kernels.reduction.two_pass import TwoPassNorm

SHARES = 6
"""A piece is at most this fraction of the cache, which also holds the other pieces in flight and their results."""

IN_FLIGHT = 4


def pipeline_normalizations(works: list[Work], target: Target) -> list[Work]:
    result: list[Work] = []
    for work in works:
        pieces = _rearranged(result[-1], work, target) if result else None
        if pieces:
            result[-1:] = pieces
        else:
            result.append(work)
    return result


def _rearranged(first: Work, second: Work, target: Target) -> list[Work] | None:
    moments, apply = first.task, second.task
    if not (isinstance(moments, Reduction) and isinstance(moments.kind, Normalize) and isinstance(apply, Pointwise)):
        return None
    x, frame = moments.x.tensor, moments.x.frame
    tensors = [x, *moments.out.tensors, *apply.out.tensors]
    if not (apply.out.frame.shape == x.shape and x in apply.out.tensors and all(t.layout.simple for t in tensors)):
        return None
    out = replace(apply.out, streaming=x.nbytes > target.cache)
    if _suits_two_passes(moments.x, out, target):
        two_pass_norm = TwoPassNorm(moments.kind, moments.x, moments.out, replace(out, frame=frame))
        names = tuple(dict.fromkeys(first.names + second.names))
        return [replace(second, task=two_pass_norm, names=names, label=f"{first.label}, {second.label}")]
    batch = x.shape[0]
    step = target.cache * batch // (SHARES * x.nbytes)
    if 0 in moments.kind.axes or not (out.streaming and step):
        return None
    works, step = list[Work](), cdiv(batch, cdiv(batch, step))
    results = [tensor for _, tensor in moments.out.outputs + out.outputs]
    for start in range(0, batch, step):
        piece = _Piece(range(start, min(start + step, batch)), results)
        reader = Reader(piece.tensor(x, frame), piece.frame(frame), again=True)
        behind = 2 * IN_FLIGHT - 1 if len(works) >= 2 * IN_FLIGHT else 0
        works.append(replace(first, task=Reduction(moments.kind, reader, piece.epilogue(moments.out)), behind=behind))
        works.append(replace(second, task=Pointwise(piece.epilogue(out))))
    return works


def _suits_two_passes(x: Reader, out: Epilogue, target: Target) -> bool:
    frame = x.frame
    along = (frame.modes(tensor.layout)[1] for tensor in out.tensors)
    adjacent = all(modes[-1].stride <= 1 for modes in along if modes) and not any(t.padded_to for t in out.tensors)
    cached = 2 * target.sms * x.tensor.nbytes <= target.cache * frame.height
    return adjacent and cached and frame.height >= target.sms


class _Piece:
    """Some of the pictures. Its results are parts of the whole's, so that other pieces do not wait for them."""

    def __init__(self, pictures: range, results: list[Tensor]) -> None:
        self._pictures, self._parts = pictures, {tensor.contents: Contents() for tensor in results}
        for whole, part in self._parts.items():
            whole.parts.append(part)

    def frame(self, frame: Frame) -> Frame:
        return replace(frame, shape=(len(self._pictures), *frame.shape[1:]))

    def tensor(self, tensor: Tensor, frame: Frame) -> Tensor:
        layout = tensor.layout.broadcast(frame.shape).slice(0, self._pictures)
        assert layout is not None
        return replace(tensor.view(layout), contents=self._parts.get(tensor.contents, tensor.contents))

    def epilogue(self, out: Epilogue) -> Epilogue:
        return replace(
            out,
            frame=self.frame(out.frame),
            operands=tuple(self.tensor(x, out.frame) if isinstance(x, Tensor) else x for x in out.operands),
            outputs=tuple((register, self.tensor(tensor, out.frame)) for register, tensor in out.outputs),
        )
