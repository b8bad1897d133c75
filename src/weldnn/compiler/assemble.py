"""Tasks with their configurations to a plan."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from weldnn.compiler.lowering import Work
from weldnn.graph.elements import I32, Element
from weldnn.kernels.common import call as c
from weldnn.kernels.common.access import Epilogue, Reader
from weldnn.kernels.common.codegen import Code
from weldnn.kernels.common.layout import Mode
from weldnn.kernels.common.tensor import Contents, Packing, Storage, Tensor
from weldnn.plan import plan as p
from weldnn.plan.arena import allocate
from weldnn.plan.checks import check
from weldnn.plan.kernel import Fixed, Generated, Group, Kernel, Parameter, Variable

_WIDE = (1 << 31) - (1 << 24)
"""From this many elements on, offsets need 64 bits: a tile's masked lanes can reach 2**24 past a tensor's end."""


@dataclass(frozen=True)
class Choice:
    config: Any
    specialized: bool = False
    """Whether sizes are compiled in."""


class Assembly:
    """Collects launches. Each waits for those that wrote what it touches."""

    def __init__(self) -> None:
        self.packings: dict[str, Packing] = {}
        self.launches: list[p.Launch] = []
        self.storages: dict[Storage, int] = {}
        self._faults: list[str] = []
        self._writers: dict[Contents, set[int]] = defaultdict(set)

    def add(self, work: Work, choice: Choice, schedule: int = 0) -> "Encoding":
        call = work.task.call(choice.config)
        encoding = Encoding(self, work, choice.specialized)
        parameters = encoding.encode_call(call)
        function = f"{call.function.__module__.removeprefix('weldnn.kernels.')}:{call.function.__name__}"
        touched = [*encoding.reads, *encoding.writes]
        after = self._producers(tensor.contents for tensor in touched)
        if 0 < work.behind <= len(self.launches):
            after.add(len(self.launches) - work.behind)
        launch = p.Launch(
            Kernel(function, parameters, encoding.source, call.warps, call.stages, call.cached),
            (*call.grid, 1, 1)[:3],  # type: ignore[arg-type]
            tuple(encoding.arguments),
            reads=frozenset(self.buffer(tensor.storage) for tensor in encoding.reads),
            writes=frozenset(self.buffer(tensor.storage) for tensor in encoding.writes + encoding.private),
            after=tuple(sorted(after)),
            schedule=schedule,
            names=work.names,
            label=work.label,
            flops=work.task.flops,
            traffic=sum({(tensor.storage, tensor.layout): tensor.nbytes for tensor in touched}.values()),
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
            return tuple(p.Port(name, t.element.dtype, t.shape, self.buffer(t.storage)) for name, t in tensors.items())

        inlets, outlets = ports(inputs), ports(outputs)
        buffers = tuple(p.Buffer(s.kind, s.nbytes, key=s.packing.key if s.packing else "") for s in self.storages)
        plan = allocate(p.Plan(buffers, tuple(self.launches), inlets, outlets, tuple(self._faults)))
        check(plan)
        return plan

    def _regions(self, tensors: Iterable[Tensor], written: bool) -> Iterator[p.Region]:
        """From layouts alone, so that the checks do not lean on the `Contents` that the waits come from."""
        for tensor in tensors:
            if tensor.storage.kind in ("arena", "output") and tensor.nbytes:
                axes, size = list(tensor.layout.axes), tensor.element.size
                if tensor.padded_to:
                    axes[1] = (Mode(tensor.padded_to, 1),)
                modes = (*((n, stride * size) for modes in axes for n, stride in modes), (size, 1))
                yield p.Region(self.buffer(tensor.storage), tensor.layout.offset * size, modes, written)

    def _producers(self, contents: Iterable[Contents]) -> set[int]:
        pending, seen = list(contents), set[Contents]()
        while pending:
            if (one := pending.pop()) not in seen:
                seen.add(one)
                pending += one.parts
        return {launch for one in seen for launch in self._writers[one]}


class Encoding:
    """One call's arguments, as a kernel's parameters and a launch's values."""

    def __init__(self, assembly: Assembly, work: Work, specialized: bool) -> None:
        self._assembly, self._work, self._specialized, self._wide = assembly, work, specialized, False
        self.arguments: list[p.Argument] = []
        self.reads: list[Tensor] = []
        self.writes: list[Tensor] = []
        self.private: list[Tensor] = []
        self.source = ""

    def encode_call(self, call: c.Call) -> Group:
        names = call.function.arg_names
        assert set(names[1:]) == set(call.arguments), f"{call.function.__name__} takes {names}"
        arguments = [self._expand(name, call.arguments[name]) for name in names[1:]]
        self._wide = any(map(_needs_wide_offsets, arguments))
        self.arguments.append(p.ScheduleFlags("i64" if self._wide else "i32"))
        schedule = Variable("i64" if self._wide else "i32")
        return Group((schedule, *map(self._encode, arguments)), tuple(names))

    def _expand(self, name: str, argument: Any) -> Any:
        if not isinstance(argument, Reader | Epilogue):
            return argument
        code = Code(name, argument)
        self.source += code.source
        return tuple(code.items)

    def _encode(self, argument: Any) -> Parameter:
        match argument:
            case c.Size(value) if self._specialized and not self._wide:
                return Fixed(value)
            case c.Size(value):
                scalar = p.Scalar("i64" if self._wide else "i32", value)
                self.arguments.append(scalar)
                return Variable(scalar.type, math.gcd(value, 8) if isinstance(argument, c.Aligned) else 1)
            case tuple():
                return Group(tuple(map(self._encode, argument)), getattr(argument, "_fields", ()))
            case Element(name):
                return Fixed(name)
            case Generated():
                return argument
            case Tensor():
                return self._pointer(argument, self.reads)
            case c.Written(tensor):
                return self._pointer(tensor, self.writes)
            case c.Scratch(element, count):
                return self._pointer(Tensor.allocate("arena", element, (count,)), self.private)
            case c.Counters(count):
                return self._pointer(Tensor.allocate("counter", I32, (count,)), self.private)
            case c.Real(value):
                self.arguments.append(p.Scalar("fp32", value))
                return Variable("fp32")
            case c.Fault(reason):
                self.arguments.append(p.FaultFlag(self._assembly.fault(f"{self._work.where}: {reason}")))
                return Variable("*i32", 4)
            case c.TensorMap(tensor, shape, strides, box, steps):
                self.reads.append(tensor)
                stored = tensor.element.stored_as
                self.arguments.append(p.Descriptor(self._address(tensor), stored, shape, strides, steps))
                return Variable(f"tensordesc<{stored}{list(box)}>")
        assert argument is None or isinstance(argument, bool | int | float | str), f"{argument!r} is not an argument"
        return Fixed(argument)

    def _address(self, tensor: Tensor) -> p.Pointer:
        return p.Pointer(self._assembly.buffer(tensor.storage), tensor.layout.offset * tensor.element.size)

    def _pointer(self, tensor: Tensor, role: list[Tensor]) -> Variable:
        role.append(tensor)
        self.arguments.append(pointer := self._address(tensor))
        return Variable("*" + tensor.element.stored_as, math.gcd(pointer.offset, 16))


def _needs_wide_offsets(argument: Any) -> bool:
    match argument:
        case tuple():
            return any(map(_needs_wide_offsets, argument))
        case c.Size(value) | c.Scratch(_, value):
            return abs(value) >= _WIDE
        case c.Written(tensor) | (Tensor() as tensor):
            return max(tensor.storage.nbytes // tensor.element.size, math.prod(tensor.shape)) >= _WIDE
    return False
