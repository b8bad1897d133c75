"""What runs lend out comes back once, and only when its loan has gone."""

import itertools
import sys

from weldnn.runtime.pool import Pool


class Thing:
    def __init__(self, numbers):
        self.number = next(numbers)


def numbered(*settling):
    numbers = itertools.count()
    return Pool(lambda: Thing(numbers), *settling)


def test_a_thing_comes_back_when_its_loan_goes_and_no_python_runs_then():
    pool, calls = numbered(), []
    first, second = pool.lend(), pool.lend()
    assert (pool.lent, first.number, second.number) == (2, 0, 1)
    tracer = sys.gettrace()
    sys.settrace(lambda *arguments: calls.append(arguments))
    del second
    sys.settrace(tracer)
    assert not calls and pool.lent == 1
    again, new = pool.lend(), pool.lend()
    assert (again.number, new.number) == (1, 2)
    assert sorted(thing.number for thing in pool.close()) == [0, 1, 2]
    del first
    assert pool.lent == 0 and pool.lend().number == 3


def test_things_that_need_settling_are_used_again_only_after_it():
    events = []
    pool = numbered(lambda: events.append("settled"), 2)
    for _ in range(5):
        events.append(pool.lend().number)
    assert events == [0, 1, "settled", 1, 0, "settled", 0]
