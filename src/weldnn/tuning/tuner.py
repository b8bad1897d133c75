"""The tuner. It checks each candidate before it times it, and caches what it finds.

Candidates are first timed with their sizes as arguments, so that layers share their kernels. The best few of each
layer are then compiled with the sizes as constants, and timed again. Last, the whole plan is timed to choose how its
launches overlap.
"""

import functools
import hashlib
import json
import logging
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from weldnn.compiler import fusion, planner
from weldnn.compiler.assemble import Choice
from weldnn.compiler.lowering import Lowered, Work
from weldnn.kernels.common.call import Target
from weldnn.plan.plan import Launch, Schedule
from weldnn.runtime.executable import Executable
from weldnn.toolchain import cache, triton_internals
from weldnn.toolchain.loader import Loader
from weldnn.tuning.progress import progress
from weldnn.tuning.trial import Bench, Candidate, Trial, comparison

FINALISTS = 2
_WITHIN = 1.15
"""A finalist is at most this much slower than the best."""
_RECORD = "index, specialized, seconds"
"""What the cache holds for a launch. It is part of the key."""

log = logging.getLogger("weldnn.tune")


@dataclass
class _Problem:
    work: Work
    layers: Sequence[Work]
    """Itself, or what it fuses."""
    target: Target
    configs: Sequence[Any]
    times: dict[Choice, float] = field(default_factory=dict)

    @functools.cached_property
    def reference(self) -> list[Candidate]:
        return [Candidate.of(work, Choice(work.task.untuned(self.target))) for work in self.layers]

    def ranking(self) -> list[Choice]:
        return sorted(self.times, key=self.times.__getitem__)

    def finalists(self) -> list[Choice]:
        near = [c for c in self.ranking() if self.times[c] <= _WITHIN * min(self.times.values())]
        return [Choice(choice.config, specialized=True) for choice in near[:FINALISTS]]


class Tuner:
    """The context must be current."""

    def __init__(self, loader: Loader) -> None:
        self._loader, self._bench = loader, Bench(loader)

    def choose(self, lowered: Lowered) -> tuple[Lowered, list[Choice]]:
        """The launches, fused or apart, and each one's kernel."""
        target = self._loader.target
        lowered = replace(lowered, fusions=fusion.worth_timing(lowered.apart, target))
        keys, chosen, problems = dict[int, str](), dict[str, tuple[Choice, float]](), dict[str, _Problem]()
        fused = [(one.work, lowered.apart[one.start : one.stop]) for one in lowered.fusions]
        for work, layers in *((work, [work]) for work in lowered.apart), *fused:
            untuned = work.task.untuned(target)
            specialized = Candidate.of(work, Choice(untuned, specialized=True))
            if not (work.task.tunable and specialized.takes_noise):
                continue
            configs = work.task.configs(target)
            key = keys[id(work)] = self._key(
                self._kernel_key(specialized.launch), specialized.launch.grid, configs, _RECORD
            )
            if stored := cache.read("tuning", key):
                index, is_specialized, seconds = json.loads(stored)
                chosen[key] = Choice(configs[index], is_specialized), seconds
            elif key not in problems:
                problems[key] = _Problem(work, layers, target, configs)

        def cost(work: Work) -> float:
            key = keys.get(id(work), "")
            if key in problems:
                return min(problems[key].times.values(), default=math.inf)
            return chosen[key][1] if key else fusion.estimate(work, target) * 1e-6

        if problems:
            self._round("Timing candidates", problems, {k: map(Choice, p.configs) for k, p in problems.items()}, 3)
            near = self._contenders(lowered, cost)
            left = {key: problems[key] for work in near if (key := keys.get(id(work), "")) in problems}
            self._round("Timing the best", left, {key: problem.finalists() for key, problem in left.items()}, 7)
        for key, problem in problems.items():
            best = (problem.ranking() or [Choice(problem.configs[0])])[0]
            chosen[key] = best, cost(problem.work)
            if problem.times:
                record = problem.configs.index(best.config), best.specialized, problem.times[best]
                cache.write("tuning", key, json.dumps(record).encode())
        works = fusion.cheapest(lowered.apart, lowered.fusions, cost)
        choices = [chosen[keys[id(w)]][0] if id(w) in keys else Choice(w.task.untuned(target)) for w in works]
        return replace(lowered, work=works), choices

    def _contenders(self, lowered: Lowered, cost: Callable[[Work], float]) -> list[Work]:
        """All the layers apart, and the fusions that may yet beat them."""
        near = (
            one
            for one in lowered.fusions
            if cost(one.work) < _WITHIN * sum(map(cost, lowered.apart[one.start : one.stop]))
        )
        return [*lowered.apart, *(one.work for one in near)]

    def schedule(self, executable: Executable) -> None:
        """Leaves the executable with the fastest way for its launches to overlap."""
        plan = executable.plan
        key = self._key([(self._kernel_key(launch), launch.grid, launch.after) for launch in plan.launches])
        if stored := cache.read("tuning", key):
            return executable.reschedule(planner.scheduled(plan, int(stored)))
        random = np.random.default_rng(0)
        feeds = {
            port.name: np.resize(random.standard_normal(4099) * (port.dtype.kind == "f"), port.shape).astype(port.dtype)
            for port in plan.inputs
        }
        times: dict[int, float] = {}

        def fastest(schedules: Sequence[int]) -> int:
            for flags in schedules:
                executable.reschedule(planner.scheduled(plan, flags))
                times[flags] = executable.gpu_seconds(feeds, runs=15)
                log.debug("schedule %r: %.1f us", Schedule(flags), times[flags] * 1e6)
            return min(times, key=times.__getitem__)

        base = planner.DEFAULT_SCHEDULE & ~planner.RELEASE_AS_SUITS
        releases = planner.RELEASE_AS_SUITS, Schedule.RELEASE_EARLY, Schedule.RELEASE_LATE, 0
        best = fastest([*(base | release for release in releases), base ^ Schedule.OVERLAP])
        for flag in Schedule.KEEP_SHARED, Schedule.BACKWARDS, Schedule.PREFETCH:
            best = fastest([best ^ flag])
        cache.write("tuning", key, b"%d" % best)
        executable.reschedule(planner.scheduled(plan, best))

    def _round(
        self, title: str, problems: Mapping[str, _Problem], choices: Mapping[str, Iterable[Choice]], runs: int
    ) -> None:
        entrants = {key: [Candidate.of(problems[key].work, choice) for choice in choices[key]] for key in problems}
        needed = [candidate for key, problem in problems.items() for candidate in (*problem.reference, *entrants[key])]
        needed += [
            comparison(element, 1)
            for element in {t.element for p in problems.values() for one in p.reference for t in one.writes}
        ]
        kernels = {candidate.launch.kernel for candidate in needed} - self._bench.functions.keys()
        with progress(f"Compiling {len(kernels)} kernels", len(kernels)) as advance:
            functions, failures = self._loader.functions(kernels, advance)
        self._bench.functions.update(functions)
        for kernel, reason in failures.items():
            log.debug("%s cannot be built: %s", kernel.name, reason)
        with progress(f"{title} for {len(problems)} layers", len(problems)) as advance:
            for key, problem in problems.items():
                built = [c for c in entrants[key] if c.launch.kernel in self._bench.functions]
                if built and all(one.launch.kernel in self._bench.functions for one in problem.reference):
                    self._time(problem, built, runs)
                advance()

    def _time(self, problem: _Problem, candidates: Sequence[Candidate], runs: int) -> None:
        trial = Trial(self._bench, problem.reference, candidates[0].writes)
        for candidate in candidates:
            if (seconds := trial.seconds(candidate, runs)) is None:
                log.warning("%s: dropped %s, whose results are off", problem.work.where, candidate.choice.config)
            else:
                problem.times[candidate.choice] = seconds
                log.debug(
                    "%s, %s, %s: %.2f us", problem.work.where, problem.work.label, candidate.choice, seconds * 1e6
                )

    def _kernel_key(self, launch: Launch) -> str:
        return triton_internals.kernel_key(launch.kernel, self._loader.gpu.arch, self._loader.host)

    def _key(self, *parts: object) -> str:
        return hashlib.sha256(repr((self._loader.gpu.name, *parts)).encode()).hexdigest()[:40]
