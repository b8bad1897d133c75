"""Checks that no untuned kernel of the benchmark spills registers on other GPUs. It needs no GPU.

python -m benchmarks.spills [--arch 86 120] [resnet50:64:tf32 ...]
"""

import argparse
import functools
import multiprocessing
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

from benchmarks.cases import GROUPS, Case
from benchmarks.ours import feeds_of, graph_of
from weldnn import formats
from weldnn.compiler import planner
from weldnn.graph.options import Options
from weldnn.graph.trace import specialize
from weldnn.kernels.common.call import Target
from weldnn.plan.cards import CARDS
from weldnn.toolchain import build, triton_internals


def untuned_kernels(graph, precision, arch):
    """Each with a layer that launches it."""
    target = Target(arch, *CARDS[arch])
    lowered = planner.lower(graph, Options(precision), target)
    choices = planner.untuned(lowered, target)
    launches = planner.assemble(lowered, choices).plan.launches
    return {one.kernel: f"{one.label}, {choice.config}" for one, choice in zip(launches, choices, strict=True)}


def graphs_of(case):
    """An operator is taken in both layouts."""
    recipe = case.recipe()
    if case.is_operator:
        yield from ((graph_of(recipe, x), feeds_of(recipe, x, copy=False)) for x in (False, True))
        return
    from benchmarks.torch_network import write_export

    with tempfile.TemporaryDirectory() as folder:
        write_export(case.name, path := Path(folder, "model.onnx"))
        yield formats.read(path), feeds_of(recipe, copy=False)


def kernels_of(case, archs):
    """By generation."""
    kernels = {arch: {} for arch in archs}
    for model, feeds in graphs_of(case):
        graph = specialize(model, {name: x.shape for name, x in feeds.items()})
        for arch, known in kernels.items():
            known |= {k: f"{case} {layer}" for k, layer in untuned_kernels(graph, case.precision, arch).items()}
    return kernels


def faults(kernels, arch):
    def fault(kernel, binary):
        if isinstance(binary, str):
            return f"{kernels[kernel]}: {binary}"
        if binary.shared > CARDS[arch].shared_memory:
            return f"{kernels[kernel]}: needs {binary.shared} bytes of shared memory"
        spilled = triton_internals.resources(binary.cubin)["STACK"]
        return f"{kernels[kernel]}: spills {spilled} bytes" if spilled else None

    built = build.build(kernels, arch)
    with ThreadPoolExecutor(build.jobs()) as pool:
        return sorted(filter(None, pool.map(fault, built, built.values())))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    floats = [case for group in GROUPS.values() for case in group if case.has_peers]
    parser.add_argument("cases", nargs="*", type=Case.parse, default=floats)
    parser.add_argument("--arch", nargs="+", type=int, choices=CARDS, default=[80, 86, 89, 120])
    arguments = parser.parse_args()
    with ProcessPoolExecutor(build.jobs(), multiprocessing.get_context("spawn")) as pool:
        planned = list(pool.map(functools.partial(kernels_of, archs=arguments.arch), arguments.cases))
    failed = False
    for arch in arguments.arch:
        kernels = {kernel: layer for case in planned for kernel, layer in case[arch].items()}
        found = faults(kernels, arch)
        print(f"sm_{arch}: {len(found)} of {len(kernels)} kernels spill or do not fit", *found, sep="\n  ", flush=True)
        failed |= bool(found)
    return failed


if __name__ == "__main__":
    sys.exit(main())
