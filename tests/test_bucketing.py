"""Sequences share plans only where padding provably changes nothing."""

import numpy as np
import pytest

import layerbook as lb
from layerbook import bucketing
from layerbook import layers as L
from tests.cases import CASES
from tests.helpers.checks import assert_close, outputs

RNG = np.random.default_rng(0)
LENGTHS = range(9, 17)


def encoder(*after, requires=(), **attention):
    """Ids and a mask through attention, and then through these layers."""
    ports = [{"name": name, "dtype": "int64", "shape": ["N", "T"]} for name in ("ids", "mask")]
    attention = {"heads": 2, "qkv": 24, "mask": "Keys"} | attention
    links = {"words": ["ids"], "attention": ["words", "mask"][: 1 + bool(attention["mask"])]}
    layers = [
        L.EmbeddingLayer(name="words", entries=9, outputs=8),
        L.AttentionLayer(name="attention", **attention),
        *after,
    ]
    if any(layer.name == "weights" for layer in after):
        links |= {"weights": ["mask"], "masked": ["attention", "weights"]}
    signature = {"inputs": ports, "requires": list(requires)}
    return L.DAGNetwork(
        inputs=["ids", "mask"], layers=layers, links=links, signature=signature
    ).initialized()


def masked(mode):
    return (
        L.ReshapeLayer(name="weights", shape=("N", "T", 1)),
        L.ProductLayer(name="masked"),
        L.ReductionLayer(mode=mode, axis=1),
    )


def tokens(length, batch=2):
    mask = RNG.integers(0, 2, (batch, length))
    mask[1:] = 0  # which leaves a query nothing to attend to
    return RNG.integers(1, 9, (batch, length)), mask


def plans_for_lengths(model):
    run, exact = model.compile("cpu"), model.compile("reference")
    for length in LENGTHS:
        assert_close(run(*(x := tokens(length))), exact(*x))
    assert len(exact.prepared) == len(LENGTHS)
    return len(run.prepared)


@pytest.mark.parametrize(
    "model",
    [
        encoder(),
        encoder(*masked("Sum")),
        encoder(L.SliceLayer(axis=1, stop=1), L.ActivationLayer(mode="GELU")),
        encoder(mask=None, causal=True, rotary="Halves"),
    ],
    ids=["every token", "masked sum", "first token", "causal"],
)
def test_nearby_lengths_share_a_plan(model):
    assert plans_for_lengths(model) == len(LENGTHS) // 2


@pytest.mark.parametrize(
    "model",
    [
        encoder(mask=None),
        encoder(masked_score=-1e4),
        encoder(L.ReductionLayer(mode="Sum", axis=1)),
        encoder(*masked("Avg")),
        encoder(*masked("Max")),
        encoder(L.SliceLayer(axis=1, start=-1)),
        encoder(L.SoftmaxLayer(axis=1)),
        encoder(L.FlattenLayer()),
        encoder(L.ArgMaxLayer(axis=2)),
    ],
    ids=["no mask", "soft mask", "sum", "mean", "max", "last", "softmax", "merged", "hides NaN"],
)
def test_a_model_that_padding_could_change_plans_every_length(model):
    assert plans_for_lengths(model) == len(LENGTHS)


def test_a_large_batch_is_not_padded():
    run = encoder().compile("cpu")
    run(*tokens(9, 5)), run(*tokens(10, 5))
    assert len(run.prepared) == 2


@pytest.mark.parametrize("filler", [np.nan, np.inf])
def test_filler_that_is_not_finite_changes_nothing(filler):
    model = encoder(*masked("Sum"))
    table = model.parameters()["words.weight"].array.copy()
    table[0] = filler
    model, x = model.with_parameters({"words.weight": table}), tokens(9)
    y = model.compile("cpu")(*x)
    assert np.isfinite(y).all()
    assert_close(y, model.compile("reference")(*x))


def test_requirements_hold_for_the_real_length():
    run = encoder(requires=["T >= 10", "T <= 13"]).compile("cpu")
    assert run(*tokens(13)).shape == (2, 13, 8)
    with pytest.raises(lb.ShapeError, match="T >= 10"):
        run(*tokens(9))


def test_a_failed_check_still_fails():
    ids, mask = tokens(9)
    ids[0, -1] = 9
    with pytest.raises(lb.LayerbookError, match="ids must be whole numbers from 0 to 8"):
        encoder().compile("cpu")(ids, mask)


def test_names_and_several_outputs_survive():
    model, (ids, mask) = encoder(), tokens(11)
    run = model.compile("cpu", outputs=["words", "attention"])
    y = run({"mask": mask, "ids": ids})
    assert y["words"].shape == (2, 11, 8) and y["attention"].flags.c_contiguous
    assert_close(y["attention"], model.compile("reference")(ids, mask))
    run(*tokens(12))
    assert len(run.prepared) == 1


def test_what_is_proved_of_any_layer_is_true():
    """Each axis of each case is padded, together with the other inputs' axes of its length."""
    proved = 0
    for case in (case for case in CASES if not case.options):
        run, inputs = case.layer.compile("reference"), case.inputs()
        for length in {n for x in inputs for n in x.shape[1:] if n > 1}:
            pattern = tuple(
                (tuple(-1 if i and n == length else n for i, n in enumerate(x.shape)), x.dtype)
                for x in inputs
            )
            proof = bucketing._proved(run.program, pattern)
            if bucket := proof and proof.bucket(pattern, length, length + 2):
                try:
                    padded = outputs(run(*bucket.padded(inputs)))
                except lb.LayerbookError:  # 0 is not allowed, so the exact call would be run
                    continue
                for y, expected in zip(bucket.cut(padded) or (), outputs(run(*inputs))):
                    assert_close(y, expected)
                    proved += 1
    assert proved > 100
