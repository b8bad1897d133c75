"""Plans with their cubins and packed weights. They only save time: what cannot be used is built from the graph."""

import dataclasses
import re
from collections.abc import Iterable
from typing import Any

import numpy as np

from weldnn.engine.file import Piece, Reader, Writer
from weldnn.engine.records import Decoder, encode
from weldnn.plan.kernel import Group, Kernel
from weldnn.runtime.gpu import Gpu

LAYOUT = 2
"""Change it with the fields of a plan, or with their meaning, that of a constant's key, or the way in which arguments
reach kernels. An earlier release then builds the plans anew."""
_USABLE = LAYOUT, 2212114378
"""The first layout only lacks fields, whose defaults suit it."""


def encode_plans(executables: Iterable[Any], writer: Writer) -> tuple[dict[str, Any], list[Piece]]:
    """What the plans share, and each one. They are the file's first pieces."""
    kernels: dict[Kernel, Kernel] = {}
    binaries, constants, plans = [], {}, []
    for executable in executables:
        gpu = executable.gpu
        for kernel in executable.plan.kernels:
            if kernel not in kernels:  # Once compiled, a kernel needs only its name and something to tell it by.
                kernels[kernel] = dataclasses.replace(kernel, parameters=Group(()), source=str(len(kernels)))
                binaries.append(encode(executable.functions[kernel].binary, writer))
        with gpu:
            for key, allocation in executable.constants.items():
                if key not in constants:
                    constants[key] = writer.add(allocation.download(np.uint8))
        launches = tuple(dataclasses.replace(one, kernel=kernels[one.kernel]) for one in executable.plan.launches)
        plans.append(writer.add_json(encode(dataclasses.replace(executable.plan, launches=launches), writer)))
    contents = writer.add_json({"binaries": binaries, "constants": constants})
    built_for = {"name": gpu.name, "arch": gpu.real_arch, "code": gpu.arch, "layout": LAYOUT}
    return built_for | {"contents": contents, "pieces": len(writer.pieces)}, plans


def _cuda_release(reader: Reader) -> int:
    """The newest major release of CUDA among the assemblers that signed the saved cubins. Older ones do not sign."""
    with reader.decoding():
        binaries = map(Decoder(reader), reader.json(reader.table["gpu"]["contents"])["binaries"])
        notes = (re.search(rb"compilation tools, release (\d+)", binary.cubin) for binary in binaries)
        return max((int(note[1]) for note in notes if note), default=0)


def obstacle(saved: dict[str, Any] | None, gpu: Gpu, reader: Reader) -> str | None:
    """Why saved plans cannot run on this GPU, if they cannot."""
    if not saved:
        return "holds no GPU plan"
    if (saved["arch"], saved.get("code", saved["arch"])) != (gpu.real_arch, gpu.arch):
        return f"was built for {saved['name']} (sm_{saved['arch']}), and this is {gpu.name} (sm_{gpu.real_arch})"
    if saved["layout"] not in _USABLE:
        return "has plans from another release of weldnn"
    if gpu.driver < 13000 and _cuda_release(reader) >= 13:
        return "was assembled with CUDA 13, which needs release 580 of the NVIDIA driver"
    return None
