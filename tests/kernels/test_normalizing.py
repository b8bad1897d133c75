"""The ways in which a normalisation keeps its second reading in the cache, on a GPU made small for the purpose."""

import numpy as np
import pytest

from tests.harness import Case, Forced
from weldnn.compiler.assemble import Choice
from weldnn.kernels.reduction.two_pass import TwoPassNorm


def far(t, *shape):
    return t.given(t.random.normal(1e3, 1, shape).astype(np.float32))


def instance_norm(t):
    return t.activation(t.affine(t.mvn(t.x(2, 3, 33, 37)), t.w(3), t.w(3)) + t.x(2, 3, 33, 37), "relu")


SWEPT = {
    "with an epilogue": instance_norm,
    "far from zero": lambda t: t.mvn(far(t, 5, 3, 1111), 1),
    "centring": lambda t: t.mvn(t.x(1, 5, 32, 64), normalize_variance=False),
}


@pytest.mark.parametrize("name", SWEPT)
def test_many_groups_take_one_launch(kernel_device, name):
    forced = Forced(Case(SWEPT[name]), kernel_device, sms=4)
    task = forced.task(TwoPassNorm)
    assert len(forced.lowered.work) == 1
    forced.check(task, Choice(task.configs(forced.target)[0]), runs=2)
    forced.check(task, Choice(task.configs(forced.target)[0]._replace(columns=256), specialized=True))


def test_few_groups_are_split_between_programs():
    assert Case(instance_norm).kernels() == ["moments", "pointwise"]


PIECES = {
    "across channels": lambda t: t.mvn(far(t, 13, 2, 24, 24), 1) * t.x(13, 1, 1, 1) + t.x(2, 1, 1),
    "channels last": lambda t: t.transpose(t.mvn(t.transpose(t.x(13, 36, 32, 2), (0, 3, 1, 2))), (0, 2, 3, 1)) * 2,
}


@pytest.mark.parametrize("name", PIECES)
def test_an_input_larger_than_the_cache_goes_in_pieces(kernel_device, name):
    case = Case(PIECES[name])
    forced = Forced(case, kernel_device, cache=case.feeds["x0"].nbytes - 1)
    assert len(forced.lowered.work) == 2 * 7
    forced.check(runs=2)
