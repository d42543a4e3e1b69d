"""The CPU engine agrees with the reference on random layers, shapes and awkward inputs."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis.strategies import integers

from tests.helpers import strategies as random
from tests.helpers.checks import assert_engines_agree

seeds = given(integers(0, 2**32))


def check(seed, make, dtypes=("float32", "float32", "float64"), special=True):
    rng = np.random.default_rng(seed)
    shape = random.image_shape(rng)
    layer = random.fitting(rng, make, shape).initialized(seed, shape[1:])
    if random.pick(rng, *[False] * 15, True) and "Fractional" not in repr(layer):
        shape = (0, *shape[1:]) if "Reduction" not in repr(layer) else shape
    x = random.awkward_array(rng, shape, random.pick(rng, *dtypes), special)
    before = x.copy()
    assert_engines_agree(layer, [x], training=random.pick(rng, True, False), seed=seed)
    np.testing.assert_array_equal(x, before)


@settings(max_examples=100)
@seeds
def test_pooling(seed):
    check(seed, random.pooling)


@pytest.mark.thorough
@settings(max_examples=600)
@seeds
def test_many_poolings(seed):
    check(seed, random.pooling)


@settings(max_examples=120)
@seeds
def test_convolution(seed):
    check(seed, random.convolution, dtypes=["float32"])


@settings(max_examples=150)
@seeds
def test_rearrangement(seed):
    check(seed, random.rearrangement)


@settings(max_examples=40)
@seeds
def test_networks(seed):
    # In Double and without ties, so that rounding cannot change which value is the largest.
    check(seed, random.network, dtypes=["float64"], special=False)
