"""Simplifying an index never changes its value, and what is proved of it holds."""

import itertools
import operator

from hypothesis import given, settings
from hypothesis import strategies as st

from tcc.relay_ir.indexing import counters, flatten_index, reshape_index
from tcc.relay_ir.symbolic import Symbol, at_most, bounds, counter, maximum, minimum, recombine, substitute

N = Symbol("n", 1, 5, 3)
SYMBOLS = (N, counter("i", 6), counter("j", 4), counter("k", N))
POINTS = [point for point in itertools.product((1, 2, 5), range(6), (0, 1, 3), range(5)) if point[3] < point[0]]
DIVISORS = [lambda s: 2, lambda s: 3, lambda s: 4, lambda s: 12, lambda s: s[0], lambda s: 2 * s[0], lambda s: s[0] + 1]


def least(a, b):
    return min(a, b) if isinstance(a, int) and isinstance(b, int) else minimum(a, b)


def greatest(a, b):
    return max(a, b) if isinstance(a, int) and isinstance(b, int) else maximum(a, b)


def applied(function, a, b):
    return lambda symbols: function(a(symbols), b(symbols))


# An expression is a function of the symbols, so the same one can be worked out in plain integers.
EXPRESSIONS = st.recursive(
    st.integers(0, 3).map(operator.itemgetter) | st.integers(-7, 13).map(lambda n: lambda s: n),
    lambda inner: (
        st.builds(applied, st.sampled_from([operator.add, operator.sub, operator.mul, least, greatest]), inner, inner)
        | st.builds(applied, st.sampled_from([operator.floordiv, operator.mod]), inner, st.sampled_from(DIVISORS))
    ),
    max_leaves=8,
)


@settings(max_examples=400, derandomize=True, deadline=None)
@given(EXPRESSIONS, EXPRESSIONS)
def test_an_expression_keeps_its_value_and_its_bounds_hold(first, second):
    dim, ordered = first(SYMBOLS), at_most(first(SYMBOLS), second(SYMBOLS))
    low, high = bounds(dim)
    for point in POINTS:
        at = dict(zip(SYMBOLS, point, strict=True))
        assert low <= first(point) == substitute(dim, at) == substitute(recombine(dim), at) <= high
        assert not ordered or first(point) <= second(point)


def test_a_reshape_of_dense_memory_leaves_no_division():
    for shape, into in [((6, N, 4), (2, 3, 4 * N)), ((24,), (2, 3, 4)), ((N * 8, 3), (N, 2, 12))]:
        index = counters("i", shape)
        assert flatten_index(reshape_index(index, shape, into), into) == flatten_index(index, shape)
