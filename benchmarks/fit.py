"""Fits the untuned cost estimate to the tuner's timings, and prints the numbers for `kernels/conv/costs.py`.

    python -m benchmarks networks int8 --peers none --launches --keep MODELS --output FOLDER
    python -m benchmarks.fit MODELS FOLDER/trials.txt

The second command needs SciPy and no GPU. The loss is how much slower the candidate that the estimate ranks first is
than the fastest, as a geometric mean over the layers. The tuner times few tiles of the kernels that wgmma's beats, so
their numbers are fitted only with --all, which needs timings in fp32 too.
"""

import collections
import functools
import re
import sys
from pathlib import Path

import numpy as np
from scipy.optimize import least_squares

import weldnn
from benchmarks.cases import Case
from benchmarks.networks import pictures_for
from weldnn import formats
from weldnn.compiler import fusion, planner
from weldnn.graph.options import EIGHT_BITS, Options
from weldnn.graph.trace import specialize
from weldnn.kernels.common.call import Target
from weldnn.kernels.conv import choice
from weldnn.kernels.conv.costs import COSTS
from weldnn.kernels.conv.dense import FusedConfig, Layers
from weldnn.kernels.conv.implicit_gemm import Convolution
from weldnn.kernels.conv.problem import ConvConfig, WgmmaConfig

TARGET = Target()
KINDS = {kind.__name__: kind for kind in (ConvConfig, WgmmaConfig, FusedConfig)}
TRIAL = re.compile(
    r"(\S+) \S+: (node .*), Choice\(config=(ConvConfig|WgmmaConfig|FusedConfig)\((.*)\), specialized=False\): (\S+) us"
)


def works_of(case, models):
    """By the words that the tuner's log has for each."""
    model, picture = formats.read(models / f"{case.name}.onnx"), pictures_for(case.name, 1)
    options = Options(case.precision)
    if case.precision in EIGHT_BITS:
        options = weldnn.load(model, device="cpu", precision=case.precision, calibration=[picture])._options
    lowered = planner.lower(specialize(model, {"x0": (case.batch, *picture.shape[1:])}), options, TARGET)
    works = collections.defaultdict(list)
    for work in *lowered.apart, *(one.work for one in fusion.offers(lowered.apart, TARGET)):
        works[f"{work.where.split(': ', 1)[-1]}, {work.label}"].append(work.task)
    return works


def config_of(kind, text):
    values = [
        [int(n) for n in re.findall(r"\d+", value)] if "(" in value else value
        for value in re.findall(r"=(\([^)]*\)|\w+)", text)
    ]
    return kind(
        *(
            tuple(v) if isinstance(v, list) else v == "True" if v.isalpha() else int(v)
            for v in values[: len(kind._fields)]
        )
    )


def read_trials(models, paths):
    """For each layer, its candidates' estimates as functions, and their microseconds."""
    layers, works = collections.defaultdict(list), functools.cache(works_of)
    for line in (line for path in paths for line in path.read_text().splitlines()):
        if found := TRIAL.match(line):
            case, words, kind, fields, time = found.groups()
            wanted = Layers if kind == "FusedConfig" else Convolution
            if len(tasks := [task for task in works(Case.parse(case), models)[words] if isinstance(task, wanted)]) != 1:
                continue
            (task,), config = tasks, config_of(KINDS[kind], fields)
            estimate = (
                functools.partial(choice.microseconds, choice.Extents.of(task.problem))
                if wanted is Convolution
                else task.microseconds
            )
            if wanted is Convolution or task.together(config, TARGET):
                layers[case, words, wanted].append((functools.partial(estimate, config, TARGET), float(time)))
    return list(layers.values())


def errors(layers):
    return [np.log([estimate() / time for estimate, time in layer]) for layer in layers]


def report(title, layers):
    losses = [min(layer, key=lambda one: one[0]())[1] / min(time for _, time in layer) for layer in layers]
    error = np.exp(np.median(np.abs(np.concatenate(errors(layers))))) - 1
    print(f"{title}: median error {error:.1%}, loss {np.exp(np.log(losses).mean()) - 1:.1%}", flush=True)


def fit(layers, prefixes):
    """Ranking a layer's candidates matters more than its time, so their errors about its mean count again."""
    names = [name for name in vars(COSTS) if name.startswith(prefixes)]
    start = np.log([getattr(COSTS, name) for name in names])

    def residuals(logarithms):
        vars(COSTS).update(zip(names, np.exp(logarithms).tolist(), strict=True))
        found = errors(layers)
        return np.concatenate([*(0.5 * e for e in found), *(e - e.mean() for e in found), 0.2 * (logarithms - start)])

    residuals(least_squares(residuals, start, loss="soft_l1", f_scale=0.1, max_nfev=12).x)


if __name__ == "__main__":
    models, *trials = (Path(argument) for argument in sys.argv[1:] if argument != "--all")
    layers = read_trials(models, trials)
    report(f"{sum(map(len, layers))} timings of {len(layers)} layers, before", layers)
    fit(layers, "" if "--all" in sys.argv else ("wgmma", "stem", "chain", "separable", "cached"))
    report("after", layers)
    print(*(f"    {name}={value:.3g}," for name, value in vars(COSTS).items()), sep="\n")
