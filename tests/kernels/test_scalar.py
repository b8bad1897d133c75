"""Every scalar function and cast, on ordinary values and special ones. One launch computes many of them."""

import numpy as np
import pytest

from tests.harness import Case
from weldnn.graph.evaluate import evaluate
from weldnn.graph.scalar import FUNCTIONS

SPECIAL = [0.0, 1e-20, 1e-4, 0.29, 0.31, 0.5, 1.0, 1.5, 2.0, 2.5, 3.0, 7.0, 19.0, 21.0, 50.0, 100.0, 1e4, 1e30, np.inf]
FLOATS = np.float32([*SPECIAL, *np.negative(SPECIAL), np.nan, *np.linspace(-9, 9, 25)])


def functions_on(values):
    """Each function's name with its results and the reference's, for all pairs of the values."""
    names = [name for name, function in FUNCTIONS.items() if values.dtype.kind in function.kinds]

    def draw(t):
        a, b = (t.given(grid.copy()) for grid in np.meshgrid(values, values))
        same = t.map("equal", a, b)
        start = t.map("where", same, b, a) if values.dtype.kind != "f" else a * 1  # All join this one's launch.
        operands = {1: (start,), 2: (start, b), 3: (t.map("equal", start, b), start, b)}
        return [t.map(name, *operands[FUNCTIONS[name].arity]) for name in names]

    return names, Case(draw)


@pytest.fixture(scope="module")
def float_results():
    names, case = functions_on(FLOATS)
    exact, results = evaluate(case.graph, case.feeds, np.float64), {}

    def result(device, name):
        if device not in results:
            results[device] = case.run(device)
        key = f"y{names.index(name)}"
        return results[device][key], exact[key]

    return result


EXACT = {"add", "sub", "mul", "div", "fmod", "max", "min", "neg", "abs", "floor", "ceil", "round", "sqrt", "where"}


@pytest.mark.parametrize("name", [name for name, function in FUNCTIONS.items() if "f" in function.kinds])
def test_float_function(kernel_device, float_results, name):
    actual, expected = float_results(kernel_device, name)
    with np.errstate(over="ignore"):
        expected = expected.astype(actual.dtype)
    if name in EXACT or FUNCTIONS[name].predicate:
        np.testing.assert_array_equal(actual, expected)
    else:
        # An exponential multiplies its argument's rounding by that argument, which is at most 88 in float32.
        relative = 2.0**-23 * (128 if name in ("exp", "pow", "sigmoid", "softplus", "swish", "mish") else 16)
        np.testing.assert_allclose(actual, expected, rtol=relative, atol=1e-36)


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int32", "uint32", "int64", "bool"])
def test_integer_functions(kernel_device, dtype):
    if dtype == "bool":
        values = np.array([False, True])
    else:
        info = np.iinfo(dtype)
        values = np.array([n for n in (info.min + 1, -7, -2, -1, 0, 1, 2, 7, info.max) if n >= info.min], dtype)
    names, case = functions_on(values)
    exact = evaluate(case.graph, case.feeds)
    for name, actual, expected in zip(names, case.run(kernel_device).values(), exact.values(), strict=True):
        np.testing.assert_array_equal(actual, expected, err_msg=name, strict=True)


@pytest.mark.parametrize("source", ["float32", "float16", "int64", "uint8", "bool"])
def test_casts(kernel_device, source):
    values = np.array([0, 0.4, 1, 1.5, 2.7, 100, 127]).astype(source)

    def draw(t):
        x = t.map("where", t.given(np.ones(7, bool)), t.given(values), t.given(values))
        return [t.cast(x, dtype) for dtype in ("float32", "float16", "int8", "int32", "uint64", "bool")]

    for result in Case(draw).run(kernel_device).values():
        np.testing.assert_array_equal(result, values.astype(result.dtype))


def test_whole_powers_of_whole_numbers_are_exact(kernel_device):
    bases, exponents = np.meshgrid(np.float32([-10, -3, -2, 2, 3, 7, 10]), np.float32([0, 1, 2, 3, 4, 5]))
    (result,) = Case(lambda t: t.map("pow", t.given(bases), t.given(exponents))).run(kernel_device).values()
    np.testing.assert_array_equal(result, bases.astype(np.float64) ** exponents)


def test_rough_functions_on_special_values(kernel_device):
    values = np.float16([n for n in FLOATS if not abs(n) > 6e4])

    def draw(t):
        x = t.given(values) * 1
        return [t.map(name, x) for name in ("tanh", "erf", "swish", "mish")]

    case = Case(draw)
    exact = evaluate(case.graph, case.feeds, np.float64)
    for name, actual in case.run(kernel_device, "fp16").items():
        np.testing.assert_allclose(actual, exact[name], rtol=2.0**-9, atol=2.0**-9, err_msg=name)
    for precision in "fp16", "fp32":  # A float16 model gets them only when asked.
        assert any("approx_" in kernel.source for kernel in case.plan(precision).kernels) == (precision == "fp16")
