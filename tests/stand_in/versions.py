"""Which driver a call of the installed cuda-bindings needs, going by the CUDA header that comes with Triton."""

import functools
import re
from collections import defaultdict
from pathlib import Path

import triton
from cuda.bindings import driver as cu

CALLS = [name for name in dir(cu) if re.match("cu[A-Z]", name)]


@functools.cache
def entry_points():
    """For each call, the CUDA versions that brought its first form and each later one."""
    header = Path(triton.__file__).parent / "backends" / "nvidia" / "include" / "cudaTypedefs.h"
    versions = defaultdict(set)
    for name, version in re.findall(r"\*\s*PFN_(cu\w+?)_v(\d{4,})\)", header.read_text()):
        versions[name].add(int(version))
    return {name: sorted(found) for name, found in versions.items()}


@functools.cache
def needed_by(name):
    """The bindings ask for the newest form that they know of, but for those that they offer as `_v2` and so on."""
    if name == "cuGraphInstantiate":  # The header defines it so.
        name = "cuGraphInstantiateWithFlags"
    plain = re.sub(r"_v\d$", "", name)
    names = [plain, *(f"{plain}_v{n}" for n in range(2, 6) if hasattr(cu, f"{plain}_v{n}"))]
    known = [version for version in entry_points().get(plain, ()) if version <= cu.CUDA_VERSION]
    known += [cu.CUDA_VERSION] * (len(names) - len(known))  # Forms that are newer than the header.
    return dict(zip(names, known[-len(names) :], strict=True)).get(name, cu.CUDA_VERSION)
