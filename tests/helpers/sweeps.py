"""Sweeps whose time goes to compiling kernels. Plain `pytest` runs a sample of each, and
`pytest -m thorough` runs the rest."""

import pytest


def thorough(*values):
    return pytest.param(*values, marks=pytest.mark.thorough)


def sampled(cases, kind=repr):
    """The cases as parameters, of which plain `pytest` takes the first of each kind."""
    first = {kind(case): case for case in reversed(cases)}.values()
    return [case if case in first else thorough(case) for case in cases]


def layer_class(case):
    return type(case.architecture)
