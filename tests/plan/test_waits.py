"""Each wait of a real plan is dropped in turn, and the checks' verdict is held against one that lists every byte."""

import itertools
import random

import numpy as np
import pytest

from tests import networks
from tests.compiler.test_plans import addresses, random_view, without_wait
from tests.harness import Case
from weldnn.compiler import assemble, planner
from weldnn.engine import records
from weldnn.kernels.common.call import Target
from weldnn.kernels.common.layout import Layout, Mode
from weldnn.plan import races
from weldnn.plan.checks import BrokenPlan, check
from weldnn.plan.plan import Buffer, Launch, Plan, Region


def concatenations(t):
    x = t.mix(t.x(2, 16, 4, 4), 16)
    inner = t.concat([t.mix(x, 8), t.mix(x, 8, 3)])
    return t.mix(t.concat([t.concat([inner, t.mix(x, 8, 5)]), t.mix(x, 8, 16)], 2), 16)


def slices(t):
    """Two read one part each, one straddles two, and one takes every other row."""
    x = t.mix(t.x(2, 16, 4, 4), 16)
    whole = t.concat([t.mix(x, 8) for _ in range(4)])
    cuts = [t.slice(whole, 1, start, start + 8) for start in (0, 12, 24)]
    return [*(t.max_pool(cut, 2) for cut in cuts), t.max_pool(t.slice(whole, 2, None, None, -2), 2)]


def dense_block(t):
    x = t.mix(t.x(1, 16, 4, 4), 16)
    for layer in range(1, 5):
        x = t.concat([x, t.mix(t.activation(x, "relu"), 8 * layer)])
    return t.mix(x, 40)


def an_output_that_is_read(t):
    x = t.mix(t.x(1, 16, 4, 4), 16)
    whole = t.concat([t.mix(x, 8) for _ in range(3)])
    return whole, t.max_pool(whole, 2)


def split_k(t):
    x = t.x(1, 16, 2, 2)
    for _ in range(2):
        x = t.mix(x, 16, 256)
        x = t.concat([t.conv(x, t.w(8, 256, 3, 3), padding=1) for _ in range(2)])
    return x


def unpooling(t):
    x, indices = t.mix(t.x(1, 16, 4, 4), 16), t.given(np.zeros((1, 8, 4, 4), np.int64))
    return t.max_unpool(x, indices, 2), t.mix(t.max_unpool(x, indices, 3, stride=2), 8)


def normalisation_in_pieces(t):
    x = t.x(13, 2, 24, 24)
    return t.global_pool(t.concat([t.mvn(x, 1), x * 2]))


def detector(t):
    """YOLO's shape: a cross-stage block, pyramid pooling, an upsampled route, and heads joined as rows."""

    def conv(x, channels, filters, stride=1):
        return t.activation(t.conv(x, t.w(filters, channels, 3, 3), stride=stride, padding=1), "swish")

    left, right = t.split(conv(t.x(2, 3, 16, 16), 3, 32, 2), 2)
    fine = t.mix(t.concat([left, right + conv(right, 16, 16), t.mix(right, 16, 16)]), 48, 16)
    deep = conv(fine, 16, 16, 2)
    coarse = t.mix(t.concat([deep, *(t.max_pool(deep, k, stride=1, padding=k // 2) for k in (3, 5))]), 48, 16)
    fine = conv(t.concat([t.resize(coarse, scales=(2, 2)), fine]), 32, 16)
    heads = [t.concat([t.mix(x, 16, 4), t.mix(x, 16, 3)]) for x in (fine, coarse)]
    boxes, scores = t.split(t.concat([t.flatten(head, 2) for head in heads], 2), [4, 3])
    return t.concat([boxes * 8, t.softmax(scores, 1)])


NETWORKS = [concatenations, slices, dense_block, an_output_that_is_read, split_k, unpooling, normalisation_in_pieces]
NETWORKS += [detector, networks.branches]
SMALL_CACHE = Target(cache=56_000)


class Listed:
    """A plan, with the bytes that each launch reads and writes as sets of (block, address)."""

    def __init__(self, draw, precision):
        lowered, assembly = Case(draw).lower(precision, SMALL_CACHE), assemble.Assembly()
        encodings = list(map(assembly.add, lowered.work, planner.untuned(lowered, SMALL_CACHE)))
        self.plan, self._indices = assembly.finish(lowered.inputs, lowered.outputs), assembly.storages
        self.has_scratch = any(encoding.private for encoding in encodings)
        reads = [self._bytes(one.reads) for one in encodings]
        writes = [self._bytes(one.writes + one.private) for one in encodings]
        self.conflicts = {
            (a, b)
            for a, b in itertools.combinations(range(len(encodings)), 2)
            if not (writes[a].isdisjoint(reads[b]) and writes[b].isdisjoint(reads[a] | writes[a]))
        }

    def _bytes(self, tensors):
        found = set()
        for tensor in tensors:
            buffer, axes = self.plan.buffers[self._indices[tensor.storage]], list(tensor.layout.axes)
            if buffer.kind not in ("input", "constant"):
                axes[1:2] = [(Mode(tensor.padded_to, 1),)] if tensor.padded_to else axes[1:2]
                size, elements = tensor.element.size, addresses(tensor.layout._replace(axes=tuple(axes)))
                at = buffer.offset + np.unique(elements)[:, None] * size + np.arange(size)
                found.update(zip(itertools.repeat(buffer.kind), at.ravel().tolist()))
        return found

    def races(self, plan):
        earlier = []
        for launch in plan.launches:
            earlier.append(set(launch.after).union(*(earlier[index] for index in launch.after)))
        return {(a, b) for a, b in self.conflicts if a not in earlier[b]}


def complaint(plan):
    try:
        check(plan)
    except BrokenPlan as error:
        return str(error)
    return ""


@pytest.mark.parametrize("precision", ["fp16", "fp32"])
@pytest.mark.parametrize("draw", NETWORKS, ids=lambda draw: draw.__name__)
def test_dropping_any_needed_wait_is_caught(draw, precision):
    listed, needed = Listed(draw, precision), 0
    assert not listed.races(listed.plan)
    for index, launch in enumerate(listed.plan.launches):
        for dropped in launch.after:
            plan = without_wait(listed.plan, index, dropped)
            if listed.races(plan):
                needed += 1
                assert complaint(plan), f"launch {index} ({launch.label}) needs launch {dropped}"
            else:  # Reuse is checked by whole buffers, which is stricter than by bytes.
                assert "without waiting for launch" not in complaint(plan)
    assert needed >= len(listed.plan.launches) - 2


def test_the_networks_reach_what_they_are_named_for():
    assert Listed(split_k, "fp32").has_scratch
    pieces = Listed(normalisation_in_pieces, "fp16").plan.launches
    assert sum(launch.kernel.name == "moments" for launch in pieces) >= 7
    assert Case(unpooling).kernels().count("unpool_anywhere") == 6
    plan = Case(an_output_that_is_read).plan()
    assert any(len(launch.after) == 3 for launch in plan.launches)


def test_a_reader_of_a_slice_need_not_wait_for_the_other_parts():
    plan = Case(slices).plan()
    parts = plan.launches[-1].after
    readers = [index for index, launch in enumerate(plan.launches) if launch.after == parts]
    needs = [[parts.index(part) for part in parts if complaint(without_wait(plan, i, part))] for i in readers]
    assert needs == [[0], [1, 2], [3], [0, 1, 2, 3]]


def test_a_part_that_the_bookkeeping_forgets_is_caught(monkeypatch):
    real = assemble.Assembly._producers
    monkeypatch.setattr(assemble.Assembly, "_producers", lambda *given: set(sorted(real(*given))[-1:]))
    with pytest.raises(BrokenPlan, match="without waiting for launch"):
        Case(concatenations).plan()


def unordered(*regions):
    """Launches that wait for nothing, each with one region of the same output."""
    launches = (Launch(None, (1, 1, 1), (), frozenset(), frozenset(), regions=(region,)) for region in regions)
    return Plan((Buffer("output", 2 * 6**3),), tuple(launches), (), ())


@pytest.mark.parametrize(("first", "second"), list(itertools.product(["reads", "writes"], repeat=2)))
def test_only_two_reads_may_share_bytes_unordered(first, second):
    plan = unordered(*(Region(0, at, ((4, 8), (3, 1)), does == "writes") for at, does in [(0, first), (2, second)]))
    expected = f"launch 1 {second} bytes of buffer 0 without waiting for launch 0, which {first} them"
    assert complaint(plan) == ("" if first == second == "reads" else expected)


def test_races_are_just_the_views_that_share_an_element():
    outcomes = []
    for seed in range(150):
        pick, regions, elements = random.Random(seed), [], []
        for _ in range(5):
            layout = Layout.dense((6, 6, 6))
            for _ in range(8):
                layout = random_view(pick, layout, np.empty(layout.shape, bool))[0] or layout
            modes = tuple((size, 2 * stride) for modes in layout.axes for size, stride in modes)
            regions.append(Region(0, 2 * layout.offset, (*modes, (2, 1)), True))
            elements.append(set(addresses(layout).ravel().tolist()))
        found = {(a, b) for (a, _), (b, _) in races.races(unordered(*regions), [0] * 5)}
        assert found == {(a, b) for a, b in itertools.combinations(range(5), 2) if elements[a] & elements[b]}, seed
        outcomes.append(len(found))
    assert 100 < sum(outcomes) < 1400, "of the 1500 pairs, many must share elements and many must not"


def test_the_parts_of_a_wide_concatenation_are_not_compared_in_pairs(monkeypatch):
    def draw(t):
        x = t.mix(t.x(2, 8, 4, 4), 8)
        firsts = [t.mix(x, 8) for _ in range(20)]
        return t.global_pool(t.concat(firsts + [t.mix(first, 8) for first in firsts]))

    monkeypatch.setattr(races, "_addresses", lambda region: pytest.fail("a pair was compared"))
    assert len(Case(draw).plan().launches[-1].after) == 20


def test_regions_are_no_part_of_a_saved_plan():
    launch = Case(concatenations).plan().launches[-1]
    saved = records.encode(launch, None)
    assert launch.regions and "regions" not in saved["fields"]
    assert records.Decoder(None)(saved) == launch
