"""Many runs from threads that share a network, and many loads: are the answers right, and does memory stay flat?

usage: python -m benchmarks.soak [--runs 100000] [--cycles 200] [--network resnet50]

It reads the whole GPU's free memory, so nothing else may use the GPU meanwhile. The exit status is 1 on a wrong answer,
or if memory grows by 20 MB.
"""

import argparse
import itertools
import mmap
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from cuda.bindings import driver as cu

import weldnn
from benchmarks.networks import recipe_of
from benchmarks.ours import graph_of, only
from weldnn.runtime.gpu import Gpu, check

THREADS, INPUTS_EACH = 4, 8
MOST_GROWTH = 20e6


def small_network():
    """Quick to run and to load, but with 2 MB of weights, so that a leak of one network's shows."""
    b, random = weldnn.Builder(), np.random.default_rng(0)

    def conv(x, channels, filters, stride=1):
        weights = random.normal(size=(filters, channels, 3, 3)) / np.sqrt(4.5 * channels)
        return b.activation(b.conv(x, weights, random.normal(size=filters) / 10, stride=stride, padding=1), "relu")

    x = conv(conv(b.input("x", (1, 3, 32, 32)), 3, 64, 2), 64, 256, 2)
    x = b.flatten(b.global_pool(x + conv(x, 256, 256)))
    return b.build({"y": b.linear(x, random.normal(size=(1000, 256)) / 16)})


def memory():
    """The bytes in use on the GPU, and this process's resident bytes."""
    with Gpu.get(0):
        check(found := cu.cuMemGetInfo())
    return np.array([found[2] - found[1], int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE])


def examples(graph, net):
    """Inputs with the bytes of their answers, which are checked against the CPU's and differ from each other."""
    random, pairs = np.random.default_rng(1), []
    with weldnn.load(graph, device="cpu") as reference:
        for _ in range(THREADS * INPUTS_EACH):
            x = random.standard_normal(net.inputs[0].shape, np.float32)
            y, exact = only(net.run(x)), only(reference.run(x))
            np.testing.assert_allclose(y, exact, rtol=0, atol=0.01 * np.abs(exact).max())
            pairs.append((x, y.tobytes()))
    assert len({answer for _, answer in pairs}) == len(pairs)
    return pairs


def run_from_threads(pool, net, pairs, runs):
    """Two threads call `run`, one gives it a buffer, and one uses `map`. Gives the count of wrong answers."""

    def work(thread):
        own, count = pairs[thread::THREADS], runs // THREADS
        inputs = itertools.islice(itertools.cycle(x for x, _ in own), count)
        out = np.empty(net.outputs[0].shape, net.outputs[0].dtype) if thread == 2 else None
        results = net.map(inputs) if thread == 3 else (net.run(x, out=out) for x in inputs)
        return count - sum(only(y).tobytes() == answer for y, (_, answer) in zip(results, itertools.cycle(own)))

    return sum(pool.map(work, range(THREADS)))


def load_and_close(models, pairs, cycles):
    """From the graph and from its engine in turn. Gives the count of wrong answers."""
    wrong = 0
    for _, model, (x, answer) in zip(range(cycles), itertools.cycle(models), itertools.cycle(pairs)):
        with weldnn.load(model, device="cuda", precision="fp16") as net:
            wrong += sum(only(y).tobytes() != answer for y in (net.run(x), *net.map([x, x])))
    return wrong


def measure(title, work, count):
    """Whether all is well after a twentieth as many turns of warm-up."""
    wrong = work(max(count // 20, THREADS))
    before, start = memory(), time.perf_counter()
    wrong += work(count)
    seconds, growth = time.perf_counter() - start, memory() - before
    print(
        f"{count} {title} in {seconds:.1f} s: {wrong} wrong; "
        f"memory grew by {growth[0] / 1e6:.1f} MB on the GPU and {growth[1] / 1e6:.1f} MB on the host",
        flush=True,
    )
    return not wrong and growth.max() < MOST_GROWTH


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--runs", type=int, default=100_000)
    parser.add_argument("--cycles", type=int, default=200)
    parser.add_argument("--network", help="one of the benchmark's with one output, in place of a small one")
    arguments = parser.parse_args()
    graph = graph_of(recipe_of(arguments.network, 1)) if arguments.network else small_network()
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(THREADS) as pool:
        with weldnn.load(graph, device="cuda", precision="fp16") as net:
            net.save(engine := Path(folder, "soak.weldnn"))
            pairs = examples(graph, net)
            title = f"runs from {THREADS} threads"
            well = measure(title, lambda runs: run_from_threads(pool, net, pairs, runs), arguments.runs)
        title = "cycles of load and close"
        well &= measure(title, lambda cycles: load_and_close([graph, engine], pairs, cycles), arguments.cycles)
    sys.exit(0 if well else 1)


if __name__ == "__main__":
    main()
