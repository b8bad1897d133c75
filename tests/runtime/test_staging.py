"""Large host inputs are copied by several threads."""

import weakref
from queue import SimpleQueue

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import weldnn
from tests.net.support import doubler, frame
from weldnn.runtime import staging

LAYOUTS = {
    "dense": lambda x: x,
    "one picture, channels moved": lambda x: x.reshape(1, -1, 3).transpose(0, 2, 1),
    "reversed": lambda x: x[::-1, ::-1],
    "repeated": lambda x: np.broadcast_to(x[:1], x.shape),
    "fortran": np.asfortranarray,
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("rows", [3, 300, 6000])
def test_each_piece_is_whole_when_it_is_reported(layout, rows):
    source = LAYOUTS[layout](frame(0, (rows, 1001)))
    target, sent = np.full(source.shape, np.nan, np.float32), bytearray()

    def written(offset, nbytes):
        assert offset == len(sent)
        sent.extend(target.reshape(-1).view(np.uint8)[offset : offset + nbytes])

    staging.copy_in_pieces(target, source, written)
    assert sent == source.tobytes()


def test_no_thread_keeps_the_arrays():
    source = frame(0, (3000, 1001))
    target = np.empty_like(source)
    staging.copy_in_pieces(target, source, lambda offset, nbytes: None)
    references = weakref.ref(source), weakref.ref(target)
    del source, target
    assert [reference() for reference in references] == [None, None]


def test_a_late_thread_writes_nothing_after_a_ctrl_c(monkeypatch):
    def interrupt(offset, nbytes):
        raise KeyboardInterrupt

    waiting, source = SimpleQueue(), frame(0, (3000, 1001))
    monkeypatch.setattr(staging, "_HELPERS", 1)
    monkeypatch.setattr(staging, "_helpers", lambda: waiting)
    with pytest.raises(KeyboardInterrupt):
        staging.copy_in_pieces(target := np.empty_like(source), source, interrupt)
    target[...] = 0
    assert not waiting.empty()
    while not waiting.empty():
        waiting.get().copy()
    assert not target.any()


@pytest.mark.parametrize("order", ["C", "F"])
def test_run_takes_large_inputs(fast_device, order):
    with weldnn.load(doubler(), device=fast_device) as net:
        for seed in range(4):
            x = np.asarray(frame(seed, (3, 1_500_001)), order=order)
            assert_array_equal(net.run(x)["y"], x * 2)
