"""What every layer promises, checked on every row of the table of cases."""

import pickle

import numpy as np
import pydantic
import pytest

import layerbook as lb
from layerbook.layers.base import REGISTRY
from layerbook.layers.fields import choices
from layerbook.layers.tree import Tree
from tests.cases import CASES
from tests.helpers.checks import assert_close, assert_engines_agree, outputs
from tests.helpers.sweeps import layer_class, sampled

every_case = pytest.mark.parametrize("case", CASES, ids=repr)
DTYPES = {"Double": np.float64, "Float": np.float32, "Half": np.float16}


def reference(layer, case, inputs):
    return outputs(layer.compile("reference")(*inputs, **case.options))


def test_every_layer_and_mode_has_a_case():
    ours = {
        name: kind for name, kind in REGISTRY.items() if kind.__module__.startswith("layerbook")
    }
    needed = {(name, mode) for name, kind in ours.items() for mode in choices(kind, "mode")}
    layers = [layer for case in CASES for layer in Tree(case.architecture).layers.values()]
    assert needed - {(type(layer).__name__, layer.mode) for layer in layers} == set()
    assert set(ours) <= set(lb.layers.__all__)


@every_case
def test_round_trips(case):
    for layer in case.architecture, case.layer:
        text = layer.to_json()
        again = lb.from_json(text)
        assert again == layer and hash(again) == hash(layer) and again.to_json() == text
        assert type(layer).from_json(layer.to_json(defaults=True)) == layer
        assert type(layer).model_validate(layer.model_dump()) == layer
        assert pickle.loads(pickle.dumps(layer)) == layer


@every_case
def test_is_frozen_and_checks_its_mode(case):
    layer = case.architecture
    assert layer.replace(mode=layer.mode.upper()) == layer
    with pytest.raises(pydantic.ValidationError):
        layer.alpha = 2.0
    with pytest.raises(pydantic.ValidationError):
        layer.replace(mode="Unheard")


@every_case
def test_shapes_follow_without_data_or_weights(case):
    shapes = tuple(y.shape for y in reference(case.layer, case, case.inputs()))
    assert case.architecture.output_shape(*case.shapes) == (shapes if shapes[1:] else shapes[0])


@every_case
def test_alpha_scales_the_output_once(case):
    plain = reference(case.layer, case, case.inputs())
    scaled = reference(case.layer.replace(alpha=-2.5), case, case.inputs())
    for y, expected in zip(scaled, plain, strict=True):
        assert_close(y, np.asarray(-2.5 * expected))


@every_case
@pytest.mark.parametrize("precision", DTYPES)
def test_precision_decides_the_type(case, precision):
    dtype = DTYPES[precision]
    weights = {key: w.array.astype(dtype) for key, w in case.layer.parameters().items()}
    layer = case.layer.with_parameters(weights) if precision == "Half" else case.layer
    own = reference(layer.replace(precision=precision), case, case.inputs())
    forced = layer.compile("reference", precision=precision)(*case.inputs(), **case.options)
    takes_floats = any(x.dtype.kind == "f" for x in case.inputs())
    inferred = reference(layer, case, case.inputs(dtype)) if takes_floats else own
    for y, *others in zip(own, outputs(forced), inferred, strict=True):
        assert y.dtype == dtype
        for other in others:
            np.testing.assert_array_equal(other, y, strict=True)


@pytest.mark.parametrize("case", [case for case in CASES if not case.mixes_samples], ids=repr)
@pytest.mark.parametrize("device", ["reference", "cpu"])
def test_samples_are_independent(case, device):
    run, inputs = case.layer.compile(device), case.inputs(np.float32)
    together = outputs(run(*inputs))
    for part in slice(0, 1), slice(1, None), slice(0, 0):
        for y, expected in zip(outputs(run(*(x[part] for x in inputs))), together, strict=True):
            assert_close(y, expected[part])


@every_case
def test_cpu_agrees_with_reference(case):
    layer = case.layer.replace(precision="Float")
    assert_engines_agree(layer, case.inputs(np.float32), **case.options)


@pytest.mark.parametrize("case", sampled(CASES, layer_class), ids=repr)
def test_cpu_agrees_with_reference_in_double(case):
    layer = case.layer.replace(precision="Double")
    assert_engines_agree(layer, case.inputs(np.float64), **case.options)


@pytest.mark.parametrize("case", {type(c.architecture): c for c in CASES}.values(), ids=repr)
def test_cpu_agrees_with_reference_in_half(case):
    layer = case.layer.replace(precision="Half", alpha=-1.5)
    assert_engines_agree(layer, case.inputs(np.float16), **case.options)


@every_case
def test_gradients_match_finite_differences(case):
    rng, step = np.random.default_rng(3), 1e-6
    layer, inputs = case.layer.replace(alpha=1.5, precision="Double"), case.inputs()
    y, backward = layer.compile("reference").vjp(*inputs, **case.options)
    seeds = [rng.normal(size=each.shape) for each in outputs(y)]
    gradients = backward(*seeds)
    statistics = {key for key in layer.parameters() if "running" in key}
    assert set(gradients.parameters) == set(layer.parameters()) - statistics

    def objective(changed_layer, changed_inputs):
        return sum(
            np.vdot(*pair) for pair in zip(reference(changed_layer, case, changed_inputs), seeds)
        )

    def moving_input(i):
        return lambda by: objective(layer, [*inputs[:i], inputs[i] + by, *inputs[i + 1 :]])

    def moving_weight(key):
        weight = layer.parameters()[key].array
        return lambda by: objective(layer.with_parameters({key: weight + by}), inputs)

    floats = [i for i, x in enumerate(inputs) if x.dtype.kind == "f"]
    pairs = [(moving_input(i), gradients.inputs[i]) for i in floats]
    pairs += [(moving_weight(key), gradient) for key, gradient in gradients.parameters.items()]
    for moved, gradient in pairs:
        for direction in rng.normal(size=(3, *gradient.shape)):
            slope = (moved(step * direction) - moved(-step * direction)) / (2 * step)
            assert np.vdot(gradient, direction) == pytest.approx(slope, rel=1e-5, abs=1e-6)
