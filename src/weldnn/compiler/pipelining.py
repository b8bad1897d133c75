"""A normalisation reads its input twice. One too large for the L2 cache goes a few pictures at a time, so that the
second reading finds them there."""

from dataclasses import replace

from weldnn.compiler.lowering import Work
from weldnn.graph.ops.reduce import Normalize
from weldnn.kernels.access import Epilogue, Frame, Reader
from weldnn.kernels.call import Target, cdiv
from weldnn.kernels.pointwise import Pointwise
from weldnn.kernels.reduce import Reduction
from weldnn.kernels.tensor import Contents, Tensor

SHARES = 6
"""A piece is at most this fraction of the cache, which also holds the other pieces in flight and their results."""

IN_FLIGHT = 3


def pipeline_normalizations(works: list[Work], target: Target) -> list[Work]:
    result: list[Work] = []
    for work in works:
        pieces = _pieces(result[-1], work, target) if result else None
        if pieces:
            result[-1:] = pieces
        else:
            result.append(work)
    return result


def _pieces(first: Work, second: Work, target: Target) -> list[Work] | None:
    moments, apply = first.task, second.task
    if not (isinstance(moments, Reduction) and isinstance(moments.kind, Normalize) and isinstance(apply, Pointwise)):
        return None
    x, batch = moments.x.tensor, moments.x.frame.shape[0]
    step = target.cache * batch // (SHARES * x.nbytes)
    tensors = [x, *moments.out.tensors, *apply.out.tensors]
    apart = 0 not in moments.kind.axes and apply.out.frame.shape == x.shape and all(t.layout.simple for t in tensors)
    if not (apart and x in apply.out.tensors and x.nbytes > target.cache and step):
        return None
    works, step = list[Work](), cdiv(batch, cdiv(batch, step))
    for start in range(0, batch, step):
        piece = _Piece(
            range(start, min(start + step, batch)), [t for task in (moments, apply) for _, t in task.out.outputs]
        )
        reader = Reader(piece.tensor(x, moments.x.frame), piece.frame(moments.x.frame))
        behind = 2 * IN_FLIGHT - 1 if len(works) >= 2 * IN_FLIGHT else 0
        works.append(replace(first, task=Reduction(moments.kind, reader, piece.epilogue(moments.out)), behind=behind))
        works.append(replace(second, task=Pointwise(piece.epilogue(apply.out))))
    return works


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
