"""What `weldnn inspect --dump` writes: numbered text files that can be compared with diff."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from weldnn.errors import InputError
from weldnn.graph.core import Graph
from weldnn.plan.kernel import Fixed, Generated, Group, Parameter, Variable
from weldnn.plan.plan import Plan

_FILES = ("graph-[0-9]*.txt", "launches.txt", "buffers.txt", "kernel-[0-9]*.py")


class Stages:
    """Writes each graph as soon as it exists, so that those before a failing pass can be read."""

    def __init__(self, folder: Path | None) -> None:
        self._folder, self._count = folder, 0
        if folder:
            folder.mkdir(parents=True, exist_ok=True)
            earlier = {path for pattern in _FILES for path in folder.glob(pattern)}
            is_dump = any(folder.glob("graph-0*-as-read.txt"))
            if set(folder.iterdir()) - (earlier if is_dump else set()):
                raise InputError(f"--dump {folder} holds other files: give a new or empty folder")
            for path in earlier:
                path.unlink()

    def add(self, name: str, graph: Graph) -> None:
        if self._folder:
            _write(self._folder / f"graph-{self._count:02}-{name.replace(' ', '-')}.txt", [str(graph)])
            self._count += 1


def write_plan(folder: Path, plan: Plan, configs: Sequence[object]) -> None:
    files = {kernel: f"kernel-{index:03}-{kernel.name}.py" for index, kernel in enumerate(plan.kernels)}
    for kernel, name in files.items():
        heading = f"# weldnn.kernels.{kernel.function}, with {kernel.warps} warps and {kernel.stages} stages"
        parameters = zip(kernel.parameters.fields, kernel.parameters.items, strict=True)
        _write(folder / name, [heading, *(f"#   {key} = {_spell(value)}" for key, value in parameters), kernel.source])
    _write(
        folder / "launches.txt",
        [
            f"{index}: {launch.label}  # {'+'.join(launch.names)}\n"
            f"    {files[launch.kernel]} on grid {launch.grid} with {config}\n"
            f"    reads {sorted(launch.reads)}, writes {sorted(launch.writes)}, after {list(launch.after)}"
            for index, (launch, config) in enumerate(zip(plan.launches, configs, strict=True))
        ],
    )
    _write(folder / "buffers.txt", list(_buffers(plan)))


def _buffers(plan: Plan) -> Iterator[str]:
    users: list[list[int]] = [[] for _ in plan.buffers]
    for index, launch in enumerate(plan.launches):
        for buffer in launch.reads | launch.writes:
            users[buffer].append(index)
    for index, one in enumerate(plan.buffers):
        place = "" if one.kind == "constant" else f" @ {one.offset}"
        yield f"{index}: {one.kind}{place}, {one.nbytes} bytes, in launches {users[index]}"


def _spell(parameter: Parameter) -> str:
    match parameter:
        case Variable(type, multiple):
            return f"<{type}>" if multiple == 1 else f"<{type}, a multiple of {multiple}>"
        case Fixed(value):
            return repr(value)
        case Generated(name):
            return name
        case Group(items, fields):
            labels = [f"{field}=" for field in fields] or [""] * len(items)
            return f"({', '.join(label + _spell(item) for label, item in zip(labels, items, strict=True))})"


def _write(path: Path, lines: list[str]) -> None:
    path.write_text("\n".join(lines) + "\n", encoding="utf-8")
