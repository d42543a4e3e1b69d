"""Symbolic lengths agree with plain integers, and prove only what is true."""

import itertools
import operator

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis.strategies import integers

from layerbook import dims
from layerbook.dims import Facts, UndecidedError, evaluated, named
from layerbook.dims.algebra import lowest, substituted
from layerbook.dims.cases import each_case
from layerbook.dims.facts import supposing
from layerbook.dims.solving import always_equal, solve
from tests.helpers.strategies import pick, whole

H, W = named("H"), named("W")
GRID = dict(zip("HW", np.mgrid[1:41, 1:41].reshape(2, -1)))
seeds = given(integers(0, 2**32))


def expression(rng, depth=4):
    """A random Dim or int, and its values on the grid, worked out by NumPy alone."""
    if not depth or not whole(rng, 0, 5):
        number = whole(rng, -9, 9)
        return pick(
            rng, (H, GRID["H"]), (H, GRID["H"]), (W, GRID["W"]), (number, 0 * GRID["H"] + number)
        )
    (a, x), (b, y), k = expression(rng, depth - 1), expression(rng, depth - 1), whole(rng, 1, 6)
    return pick(
        rng,
        *(lambda f=f: (f(a, b), f(x, y)) for f in (operator.add, operator.sub, operator.mul)),
        *(lambda f=f: (f(a, k), f(x, k)) for f in (operator.floordiv, operator.mod, operator.mul)),
        lambda: (a // (W + k), x // (GRID["W"] + k)),
        lambda: (dims.minimum(a, b), np.minimum(x, y)),
        lambda: (dims.maximum(a, b), np.maximum(x, y)),
    )()


@settings(max_examples=500)
@seeds
def test_arithmetic_bounds_and_text_are_right(seed):
    length, values = expression(np.random.default_rng(seed))
    assert (substituted(length, GRID) == values).all()
    assert lowest(length) <= values.min() and values.max() <= -lowest(-length)
    if len(repr(length)) < 400:
        assert (substituted(evaluated(repr(length)), GRID) == values).all()


@settings(max_examples=300)
@seeds
def test_what_follows_from_requirements_is_true(seed):
    rng = np.random.default_rng(seed)
    (a, x), (b, y), (c, z) = (expression(rng, 2) for _ in range(3))
    with Facts().active() as facts:
        possible = dims.expect_at_least(a, 3) and dims.expect_equal(b, 2)
        meets = (x >= 3) & (y == 2)
        if meets.any():
            assert possible and solve(facts, "HW").sizes
            for length, values in (a, x), (c, z), (a + c, x + z):
                assert lowest(length) <= values[meets].min()


@pytest.mark.parametrize(
    ("text", "canonical"),
    [
        ("((H - 1) // 2 + 1 - 1) // 2 + 1", "(H + 3)//4"),
        ("(2*H + 4) // 2 - H", "2"),
        ("H + (4 - H % 4) % 4", "4*((H + 3)//4)"),
        ("3*(H + 1)*(W - 2) // (W - 2)", "3*H + 3"),
        ("max(H, 2*(H // 2))", "H"),
        ("max(H, min(H, 512))", "H"),
        ("min(H % 4, 3) + 4*(H // 4)", "H"),
        ("scaled(H, 1.5)", "H + H//2"),
    ],
)
def test_equal_lengths_get_one_form(text, canonical):
    assert repr(evaluated(text)) == canonical


def test_a_comparison_is_proved_or_raises():
    assert H > 0 and H + 1 != H and 2 * H != 2 * W + 1 and H % 3 < 3
    for undecided in (lambda: H == 1), (lambda: H < W), (lambda: range(H)), (lambda: 1 / H):
        with pytest.raises(UndecidedError, match="H"):
            undecided()
    with Facts().active():
        dims.expect_at_least((H - 7) // 2, 1)
        assert H >= 9


@pytest.mark.parametrize(
    "text", ["H ** 2", "H / 2", "f(H)", "H.real", "1.5", "", "[H]", "H" * 5000]
)
def test_other_text_is_refused(text):
    with pytest.raises(ValueError, match="got"):
        evaluated(text)


@pytest.mark.parametrize(
    ("equations", "expected"),
    [
        ([("H % 32", 0), ("W", "H + 1")], {"H": 32, "W": 33}),
        ([("H // 160", 30_000)], {"H": 4_800_000}),
        ([("(H + 1)*(W + 1)", 49)], {"H": 6, "W": 6}),
        ([("H % 2", 0), ("H % 4", 1)], None),
        ([("(H + 1)*(W + 1)", 47)], None),
    ],
)
def test_sizes_are_found_or_shown_not_to_exist(equations, expected):
    with Facts().active() as facts:
        assert all(dims.expect_equal(evaluated(a), evaluated(str(b))) for a, b in equations)
    found = solve(facts)
    assert found.sizes == expected and bool(found.conflict) == (expected is None)


def test_every_branch_is_followed():
    def kind():
        return "one" if H == 1 else "large" if H > 9 else "small"

    assert [result for _, result in each_case(kind)] == ["large", "small", "one"]
    assert [n for _, n in itertools.islice(each_case(lambda: int(2 * H)), 3)] == [2, 4, 6]


def test_equality_is_proved_for_each_remainder():
    half = (dims.named("H") + 1) // 2
    assert always_equal(half // 3 + (half + 1) // 3 + (half + 2) // 3, half)
    assert not always_equal(half // 3 + (half + 1) // 3 + (half + 1) // 3, half)


def test_what_is_supposed_is_not_kept():
    length = dims.named("T")
    with dims.Facts().active() as facts:
        with supposing(length - 7):
            assert dims.known_at_least(length, 7)
        assert not dims.known_at_least(length, 7) and not facts.constraints


@pytest.mark.parametrize("step", [operator.mul, operator.floordiv])
def test_numbers_in_an_expression_cannot_grow_without_end(step):
    with pytest.raises(UndecidedError, match="too intricate"):
        list(itertools.accumulate([2**30] * 20, step, initial=H))


def test_a_shift_modulo_a_longer_axis_needs_no_division():
    n = dims.named("n")
    assert [repr(shift % (n + 3)) for shift in (3, -4)] == ["3", "n - 1"]
    assert all(isinstance(shift // (n + 3), dims.Dim) for shift in (4, -5))


@pytest.mark.parametrize("text", ["-" * 3000 + "1", "1+" * 1500 + "1", "(" * 999 + "1" + ")" * 999])
def test_a_deeply_nested_expression_is_refused(text):
    with pytest.raises(ValueError, match=r"nested|needs whole numbers"):
        dims.evaluated(text)


def test_trimming_both_ends_keeps_a_length_short():
    length = H
    for _ in range(9):
        length = dims.maximum(dims.maximum(length - 1, 0) - dims.minimum(length, 1), 0)
    assert repr(length) == "max(0, H - 18)"
