"""One thread's planning holds up no other thread's prepared shapes."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import weldnn


@pytest.fixture
def slow(cpu_or_gpu, monkeypatch):
    """A network prepared for 2 elements, whose further planning waits for `slow.go`."""
    b = weldnn.Builder()
    with weldnn.load(b.build(b.input("x", (None,)) * 2), device=cpu_or_gpu, shapes=(2,)) as net:
        device = net._programs.device
        net.planning, net.go, net.plans, prepare = threading.Event(), threading.Event(), [], device.prepare

        def waiting(graph, tune):
            net.plans.append(graph)
            net.planning.set()
            assert net.go.wait(60)
            return prepare(graph, tune)

        with monkeypatch.context() as patch:
            patch.setattr(device, "prepare", waiting)
            yield net


WAYS = {"run": lambda net, x: net.run(x), "map": lambda net, x: next(net.map([x]))}


@pytest.mark.parametrize("way", WAYS)
def test_prepared_shapes_run_while_a_new_one_is_planned_once(slow, way):
    def doubled(count):
        return WAYS[way](slow, np.ones(count, np.float32))["output"].tolist()

    with ThreadPoolExecutor(3) as pool:
        new = [pool.submit(doubled, 3) for _ in range(2)]
        assert slow.planning.wait(60)
        try:
            assert pool.submit(doubled, 2).result(60) == [2, 2]
        finally:
            slow.go.set()
        assert [one.result() for one in new] == [[2, 2, 2]] * 2
    assert len(slow.plans) == 1


def test_closing_waits_for_planning_and_keeps_nothing_of_it(slow):
    with ThreadPoolExecutor(2) as pool:
        new = pool.submit(slow.run, np.ones(3, np.float32))
        assert slow.planning.wait(60)
        closing = pool.submit(slow.close)
        slow.go.set()
        closing.result(60)
        assert "closed" in str(new.exception(60)) if new.exception(60) else new.result()["output"].tolist() == [2] * 3
    assert not slow._programs._recent
    with pytest.raises(weldnn.InputError, match="closed"):
        slow.run(np.ones(3, np.float32))
