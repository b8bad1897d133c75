"""What runs lend out comes back once, and only when its borrower has gone."""

import sys

from weldnn.runtime.loans import Loans


class Borrower:
    pass


def test_a_thing_comes_back_when_its_borrower_goes_and_no_python_runs_then():
    loans, calls = Loans(), []
    first, second = (loans.lend(thing, Borrower()) for thing in "ab")
    assert (len(loans), loans.take_back()) == (2, [])
    tracer = sys.gettrace()
    sys.settrace(lambda *arguments: calls.append(arguments))
    del second
    sys.settrace(tracer)
    assert not calls
    assert (len(loans), loans.take_back(), loans.take_back()) == (1, ["b"], [])
    loans.forget()
    del first
    assert (len(loans), loans.take_back()) == (0, [])
