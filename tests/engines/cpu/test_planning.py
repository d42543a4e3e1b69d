"""What plans share, within one model and between sizes, and which of them are kept."""

import gc
import weakref

import numpy as np
import pytest

import layerbook as lb
from layerbook import layers as L
from layerbook import plans
from layerbook.engines.constants import derived
from layerbook.ops.graph import FLOAT, constant
from layerbook.ops.movement import swap_last
from layerbook.plans import LEAST_PLANS, Memory, PlanCache
from layerbook.program import Call
from tests.helpers.cpu import BLOCK, images


def call(*shape):
    return Call(((shape, FLOAT),))


@pytest.mark.parametrize(("precision", "error"), [("Float", 1e-5), ("Half", 1e-2)])
def test_blocks_that_share_their_steps_keep_their_own_weights(precision, error):
    model = L.PipelineNetwork(layers=[BLOCK] * 4).initialized(input_shape=(32, 9, 9))
    run = model.replace(input_shape=None).compile("cpu", precision=precision)
    for side in 3, 20:
        x = images(1, 32, side, side)
        expected = model.replace(input_shape=None).compile("reference")(x)
        np.testing.assert_allclose(run(x), expected, atol=error * np.abs(expected).max())


def _unit(**fields):
    dense = L.FullyConnectedLayer(outputs=3, activation="Tanh", **fields)
    return L.PipelineNetwork(layers=[dense, L.LayerNormalizationLayer()])


@pytest.mark.parametrize("odd", [{}, {"alpha": -1.0}, {"frozen": True}, {"precision": "Double"}])
def test_a_copied_block_is_what_lowering_it_would_give(odd):
    model = L.PipelineNetwork(layers=[_unit(), _unit(), _unit(**odd), _unit()])
    model, x = model.initialized(input_shape=(3,)), images(2, 3)
    run = model.compile("reference", outputs=["1.0", "2", "3"])
    # These layers are the same in training, which copies nothing.
    (copied, backward), (lowered, expected) = (run.vjp(x, training=t) for t in (False, True))
    np.testing.assert_array_equal(copied, lowered)
    np.testing.assert_equal(backward(*copied).parameters, expected(*copied).parameters)


def test_a_step_on_one_value_twice_is_not_taken_for_one_on_two_views():
    layers = [L.SumLayer(name="twice"), L.SumLayer(name="two"), L.ConcatLayer(axis=0)]
    links = {"twice": ["a", "a"], "two": ["b", "c"], "2": ["twice", "two"]}
    model = L.DAGNetwork(inputs=["a", "b", "c"], layers=layers, links=links)
    a, b, c = images(3, 2, 5)
    np.testing.assert_array_equal(model.compile("cpu")(a, b, c), np.vstack([a + a, b + c]))


def test_a_plan_holds_no_widened_copy_of_a_table():
    table = images(4096, 16).astype(np.float16)
    layer = L.EmbeddingLayer(entries=4096, outputs=16, weight=table)
    plan = layer.compile("cpu").prepared(Call((((1, 3), np.dtype("int64")),))).forward
    assert max(plan.held().values()) == table.nbytes


def test_hundreds_of_small_plans_are_kept():
    run = L.ActivationLayer().compile("cpu")
    first = [run.prepared(call(1, length)) for length in range(8, 257)]
    assert all(run.prepared(call(1, n)) is plan for n, plan in enumerate(first, 8))


def test_weights_are_counted_once_and_do_not_crowd_plans_out(monkeypatch):
    monkeypatch.setattr(plans, "BUDGET", 1 << 20)
    layer = L.FullyConnectedLayer(outputs=1024).initialized(input_shape=(512,))
    run = layer.compile("cpu")
    for batch in range(1, 2 * LEAST_PLANS + 1):
        run.prepared(call(batch, 512))
    assert len(run.prepared) == 2 * LEAST_PLANS


def test_memory_is_bounded_when_sizes_never_repeat(monkeypatch):
    monkeypatch.setattr(plans, "BUDGET", 1000)
    cache = PlanCache(lambda key: key, lambda key: Memory(5, {-1: 10**6, key // 2: 10}))
    for key in range(1000):
        cache(key)
        cache(0)
    assert 98 <= len(cache) <= 102  # each costs 5, and half of an array of 10
    assert 0 in cache._kept
    assert len(cache._holders) <= 53


def test_few_plans_are_kept_where_their_memory_is_unknown():
    run = L.ActivationLayer().compile("reference")
    for length in range(1, 2 * LEAST_PLANS):
        run(images(1, length))
    assert len(run.prepared) == LEAST_PLANS


def test_a_failed_plan_leaves_the_garbage_collector_on():
    run = L.FullyConnectedLayer(outputs=2).initialized(input_shape=(3,)).compile("reference")
    run(images(1, 3))
    with pytest.raises(lb.ShapeError):
        run(images(1, 4))
    assert gc.isenabled()


def test_refused_weights_are_examined_once_and_not_kept_alive():
    examined, weight = [], images(3, 4)

    def refuse(array):
        examined.append(array.shape)

    assert [derived(swap_last(constant(weight)), refuse) for _ in range(2)] == [None, None]
    assert examined == [(4, 3)]
    gone = weakref.ref(weight)
    del weight
    assert gone() is None
