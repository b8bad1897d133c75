"""Tasks with their configurations to a plan."""

import functools
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from weldnn.compiler.lowering import Work
from weldnn.graph.elements import I32, Element
from weldnn.kernels.common import call as c
from weldnn.kernels.common.access import Epilogue, Reader
from weldnn.kernels.common.codegen import Code
from weldnn.kernels.common.layout import Layout, Mode
from weldnn.kernels.common.tensor import Contents, Packing, Storage, Tensor
from weldnn.plan import plan as p
from weldnn.plan.arena import allocate
from weldnn.plan.checks import check
from weldnn.plan.kernel import Fixed, Generated, Group, Kernel, Variable

_WIDE = (1 << 31) - (1 << 24)
"""From this many elements on, offsets need 64 bits: a tile's masked lanes can reach 2**24 past a tensor's end."""

_Signature = tuple[Any, ...]
_PLAIN = {int, bool, str, type(None)}
_FLAGS = p.ScheduleFlags("i32")
_size = functools.lru_cache(maxsize=4096)(functools.partial(p.Scalar, "i32"))
_pointer = functools.lru_cache(maxsize=4096)(p.Pointer)


@dataclass(frozen=True)
class Choice:
    config: Any
    specialized: bool = False
    """Whether sizes are compiled in."""
    planes: tuple[int, int] | None = None
    """The pixels of a plane, and another number of them. The kernel is then aligned as it would be for that."""


class Assembly:
    """Collects launches. Each waits for those that wrote what it touches."""

    def __init__(self) -> None:
        self.packings: dict[str, Packing] = {}
        self.launches: list[p.Launch] = []
        self.storages: dict[Storage, int] = {}
        self._faults: list[str] = []
        self._writers: dict[Contents, set[int]] = defaultdict(set)

    def add(self, work: Work, choice: Choice) -> "Encoding":
        call = work.task.call(choice.config)
        encoding = Encoding(self, work, call, choice)
        touched = encoding.reads + encoding.writes
        after = self._producers([tensor.contents for tensor in touched])
        if 0 < work.behind <= len(self.launches):
            after.add(len(self.launches) - work.behind)
        launch = p.Launch(
            encoding.kernel,
            (*call.grid, 1, 1)[:3],  # type: ignore[arg-type]
            tuple(encoding.arguments),
            reads=frozenset([self.storages[tensor.storage] for tensor in encoding.reads]),
            writes=frozenset([self.storages[tensor.storage] for tensor in encoding.writes + encoding.private]),
            after=tuple(sorted(after)),
            names=work.names,
            label=work.label,
            flops=work.task.flops,
            traffic=sum({(tensor.storage, tensor.layout): tensor.nbytes for tensor in touched}.values()),
            shared=call.shared,
            cluster=call.cluster,
            regions=(*self._regions(encoding.reads, False), *self._regions(encoding.writes, True)),
        )
        for tensor in encoding.writes:
            self._writers[tensor.contents].add(len(self.launches))
        self.launches.append(launch)
        return encoding

    def buffer(self, storage: Storage) -> int:
        if storage.packing:
            self.packings[storage.packing.key] = storage.packing
        return self.storages.setdefault(storage, len(self.storages))

    def fault(self, message: str) -> int:
        self._faults.append(message)
        return len(self._faults) - 1

    def finish(self, inputs: Mapping[str, Tensor], outputs: Mapping[str, Tensor]) -> p.Plan:
        def ports(tensors: Mapping[str, Tensor]) -> tuple[p.Port, ...]:
            return tuple(
                p.Port(name, t.element.for_callers, t.shape, self.buffer(t.storage)) for name, t in tensors.items()
            )

        inlets, outlets = ports(inputs), ports(outputs)
        buffers = tuple(p.Buffer(s.kind, s.nbytes, key=s.packing.key if s.packing else "") for s in self.storages)
        plan = allocate(p.Plan(buffers, tuple(self.launches), inlets, outlets, tuple(self._faults)))
        check(plan)
        return plan

    def _regions(self, tensors: Iterable[Tensor], written: bool) -> Iterator[p.Region]:
        """From layouts alone, so that the checks do not lean on the `Contents` that the waits come from."""
        for tensor in tensors:
            if tensor.storage.kind in ("arena", "output") and tensor.nbytes:
                layout, size = tensor.layout, tensor.element.size
                modes = _byte_modes(layout, tensor.padded_to, size)
                yield p.Region(self.storages[tensor.storage], layout.offset * size, modes, written)

    def _producers(self, contents: Iterable[Contents]) -> set[int]:
        return {launch for whole in contents for part in whole.all() for launch in self._writers[part]}


@functools.lru_cache(maxsize=1024)
def _byte_modes(layout: Layout, padded_to: int, size: int) -> tuple[tuple[int, int], ...]:
    axes = list(layout.axes)
    if padded_to:
        axes[1] = (Mode(padded_to, 1),)
    return (*((n, stride * size) for modes in axes for n, stride in modes), (size, 1))


class Encoding:
    """One call's arguments, as a kernel and a launch's values.

    Most calls of a plan, and of the next shape's, are of a kernel that has been met before. So parameters are first
    written as a signature of plain tuples, each a class and its fields, by which that kernel is found.
    """

    def __init__(self, assembly: Assembly, work: Work, call: c.Call, choice: Choice) -> None:
        self._assembly, self._work, self._specialized, self._planes = assembly, work, choice.specialized, choice.planes
        self._takes_any_box = call.function.is_gluon()
        self._largest = 0
        """The largest size or count of elements."""
        self.arguments: list[p.Argument] = [_FLAGS]
        self.reads: list[Tensor] = []
        self.writes: list[Tensor] = []
        self.private: list[Tensor] = []
        names, source, items = call.function.arg_names, "", []
        assert call.arguments.keys() == set(names[1:]), f"{call.function.__name__} takes {names}"
        for name in names[1:]:
            if isinstance(argument := call.arguments[name], (Reader, Epilogue)):
                code = Code(name, argument)
                source, argument = source + code.source, tuple(code.items)
            items.append(argument)
        signature = Group, ((c.Size, 1, None), *self._encode(items)), tuple(names)
        if wide := self._largest >= _WIDE:
            self.arguments = [replace(x, type="i64") if _is_size(x) or x is _FLAGS else x for x in self.arguments]  # type: ignore[arg-type,call-arg]
        elif choice.specialized:
            self.arguments = [x for x in self.arguments if not _is_size(x)]
        function = f"{call.function.__module__.removeprefix('weldnn.kernels.')}:{call.function.__name__}"
        vector = max([tensor.element.vector for tensor in self.reads + self.writes], default=1)
        self.kernel = _kernel(function, signature, wide, vector, source, call.warps, call.stages, call.cached)

    def _encode(self, arguments: Iterable[Any]) -> tuple[_Signature, ...]:
        signatures: list[_Signature] = []
        for argument in arguments:
            kind = type(argument)
            if kind in _PLAIN:
                signatures.append((Fixed, argument, kind))
            elif kind is c.Size or kind is c.Aligned:
                value = argument.value
                if not -self._largest <= value <= self._largest:
                    self._largest = abs(value)
                self.arguments.append(_size(value))
                if self._planes and value % self._planes[0] == 0:
                    value = value // self._planes[0] * self._planes[1]
                multiple = math.gcd(value, 16) if kind is c.Aligned else 1
                signatures.append((c.Size, multiple, value if self._specialized else None))
            elif isinstance(argument, tuple):
                signatures.append((Group, self._encode(argument), getattr(argument, "_fields", ())))
            else:
                signatures.append(self._encode_other(argument))
        return tuple(signatures)

    def _encode_other(self, argument: Any) -> _Signature:
        match argument:
            case Tensor():
                return self._pointer(argument, self.reads)
            case Generated():
                return Generated, argument.name
            case c.Written():
                return self._pointer(argument.tensor, self.writes)
            case Element():
                return Fixed, argument.name, str
            case c.TensorMap():
                self.reads.append(tensor := argument.tensor)
                stored, geometry = tensor.element.stored_as, (argument.shape, argument.strides, argument.steps)
                box = argument.box if self._takes_any_box else ()
                self.arguments.append(p.Descriptor(self._address(tensor), stored, *geometry, box))
                return Variable, f"tensormap<{stored}>" if box else f"tensordesc<{stored}{list(argument.box)}>"
            case c.Scratch(element, count):
                return self._pointer(Tensor.allocate("arena", element, (count,)), self.private)
            case c.Counters(count):
                return self._pointer(Tensor.allocate("counter", I32, (count,)), self.private)
            case c.Real(value):
                self.arguments.append(p.Scalar("fp32", value))
                return Variable, "fp32"
            case c.Fault(reason):
                self.arguments.append(p.FaultFlag(self._assembly.fault(f"{self._work.where}: {reason}")))
                return Variable, "*i32", 4
        assert isinstance(argument, bool | int | float | str), f"{argument!r} is not an argument"
        return Fixed, argument, repr(argument)  # 0.0 equals -0.0.

    def _address(self, tensor: Tensor) -> p.Pointer:
        return _pointer(self._assembly.buffer(tensor.storage), tensor.layout.offset * tensor.element.size)

    def _pointer(self, tensor: Tensor, role: list[Tensor]) -> _Signature:
        role.append(tensor)
        self._largest = max(self._largest, tensor.storage.nbytes // tensor.element.size, math.prod(tensor.layout.shape))
        self.arguments.append(pointer := self._address(tensor))
        return Variable, "*" + tensor.element.stored_as, math.gcd(pointer.offset, 16)


def _is_size(argument: p.Argument) -> bool:
    return isinstance(argument, p.Scalar) and argument.type == "i32"


@functools.lru_cache(maxsize=2048)
def _kernel(function: str, signature: _Signature, wide: bool, vector: int, *rest: Any) -> Kernel:
    def parameter(kind: type, *fields: Any) -> Any:
        if kind is Group:
            return Group(tuple(parameter(*item) for item in fields[0]), fields[1])
        if kind is c.Size:
            multiple, value = min(fields[0], vector), fields[1]
            return Variable("i64" if wide else "i32", multiple) if value is None or wide else Fixed(value)
        return Fixed(fields[0]) if kind is Fixed else kind(*fields)

    return Kernel(function, parameter(*signature), *rest)
