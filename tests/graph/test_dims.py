"""Polynomials and symbolic dims, held to plain arithmetic."""

import math
import random

import numpy as np
import pytest

from onnx_gpt2_tools.graph.dims import Symbols, never_negative, reshape_target
from onnx_gpt2_tools.graph.polynomial import divide_exactly, is_small, symbol, terms

a, b, c = map(symbol, range(3))


def at(polynomial, point):
    return sum(factor * math.prod(point[index] for index in key) for key, factor in terms(polynomial).items())


@pytest.mark.parametrize("seed", range(20))
def test_arithmetic_agrees_with_that_of_numbers(seed):
    chance = random.Random(seed)
    point = [chance.randrange(-9, 9) for _ in range(3)]
    pool = [*zip((a, b, c), point), (2, 2), (-3, -3)]
    for _ in range(12):
        (p, x), (q, y) = chance.choices(pool, k=2)
        pool.append(chance.choice([(p + q, x + y), (p - q, x - y), (p * q, x * y), (-p, -x)]))
    assert [at(polynomial, point) for polynomial, _ in pool] == [number for _, number in pool]


def test_equal_expressions_are_equal_and_a_constant_is_a_number():
    assert {(a + b) * (a - b), a * a - b * b} == {a * a - b * b}
    assert type(a + 3 - a) is int
    assert a * 0 == 0 and a != b and a + 1 != a


def test_exact_division():
    assert divide_exactly(6 * a * b + 4 * a, 2 * a) == 3 * b + 2
    assert divide_exactly(a + b, a + b) == 1
    assert [divide_exactly(*pair) for pair in [(3 * a, 2), (a + 1, a), (a, 0), (0, 0), (a, a + b)]] == [None] * 5


def test_repeated_products_stop_being_small():
    assert is_small(a * b + c) and not is_small(math.prod([a + b + c] * 4))
    assert len(terms(Symbols().product([a + b + c] * 9))) == 1


def test_never_negative():
    assert never_negative(a * b + 2) and not never_negative(a - 1) and not never_negative(a - b)


def test_broadcasts():
    symbols = Symbols()
    n, m = symbols.of("n"), symbols.of("m")
    both = symbols.broadcast(n, m)
    assert (symbols.broadcast(n, 1), symbols.broadcast(n, 5), symbols.broadcast(n, n)) == (n, 5, n)
    assert both not in (n, m) and both == symbols.broadcast(m, n) == symbols.broadcast(both, n)
    assert symbols.covers([both, 4], [n, 1]) and not symbols.covers([n], [m]) and not symbols.covers([1], [n])


def test_dims_with_one_product_agree_only_if_none_can_make_up_for_another():
    symbols = Symbols()
    n = symbols.of("n", may_vanish=False)
    m = symbols.of("m", may_vanish=False)
    both = symbols.broadcast(n, m)
    assert symbols.agree([12 * both, both], [12 * n, m])
    assert not symbols.agree([2 * n, 2 * m], [4 * n, m])
    assert not symbols.agree([2 * n, 2 * m], [2 * m, 2 * n])
    assert symbols.as_reshaped((2 * n, 2 * m), (4 * n, m)) == (2 * n, 2 * m)


def test_quotients_and_slices():
    symbols = Symbols()
    n, m = symbols.of("n", may_vanish=False), symbols.of("m", may_vanish=False)
    assert symbols.quotient([n, m, 12], [m, 4]) == 3 * n
    assert symbols.quotient([n], [2]) == symbols.quotient([n], [2]) != n
    assert (symbols.sliced(10, 1, -1, 3), symbols.sliced(n, 0, 2**63 - 1, 1), symbols.sliced(n + m, m, n + m, 1)) == (
        3,
        n,
        n,
    )
    assert symbols.may_vanish(symbols.sliced(n, 1, 5, 1)) and not symbols.may_vanish(n)
    assert symbols.sliced(4, -1, 1 - 2**63, -1) == 4 != symbols.sliced(4, -1, -3, -1)


@pytest.mark.parametrize(
    "source, wanted, target",
    [
        ((a, b, 12), (a, b, 3, 4), [0, 0, 3, 4]),
        ((a, b, 4), (a * b, 4), [-1, 4]),
        ((a, b, 4), (a, 4 * b), None),
        ((a, b), (b, a), None),
        ((0, 3), (3, 0), None),
    ],
)
def test_reshape_targets(source, wanted, target):
    assert reshape_target(source, wanted) == target
    for point in [(2, 5), (1, 1)] if target else []:
        before, after = ([at(dim, point) for dim in dims] for dims in (source, wanted))
        assert list(np.empty(before).reshape([size or before[axis] for axis, size in enumerate(target)]).shape) == after


def test_what_may_be_empty_when_no_input_is():
    symbols = Symbols()
    n, m = symbols.of("n", may_vanish=False), symbols.of("m", may_vanish=False)
    found = symbols.of("found")
    for dim in (found, found * n, symbols.divide(n, 2), symbols.sliced(64, m, m + n, 1), symbols.broadcast(n, found)):
        assert symbols.may_vanish(dim)
    ends = symbols.sliced(n, -1, 2**63 - 1, 1), symbols.sliced(n, 0, 3, 2), symbols.sliced(64, 0, n, 1)
    assert not symbols.may_vanish(found + 1, found + n, symbols.quotient([n], [2]), *ends)


def test_the_columns_of_a_causal_mask_keep_its_rows_inside_the_table():
    symbols = Symbols()
    new, past = symbols.of("new"), symbols.of("past")
    rows, columns = symbols.sliced(64, past, past + new, 1), symbols.sliced(64, 0, past + new, 1)
    assert symbols.broadcast(new, rows) != new
    assert symbols.broadcast_shapes((new, past + new), (rows, columns)) == (new, past + new)
