"""A model's inputs and outputs have names, and its lengths may too."""

import pickle

import numpy as np
import pydantic
import pytest

import layerbook as lb
from layerbook import layers as L

TEXT = """{
  "format": 1,
  "class": "DAGNetwork",
  "signature": {"inputs": [
    {"name": "tokens", "dtype": "float32", "shape": ["N", "T", 2]},
    {"name": "mask", "dtype": "float32", "shape": ["N", "T", 1]}
  ], "outputs": [
    {"name": "hidden", "dtype": "float32", "shape": ["N", "T", 2]},
    {"name": "half", "shape": ["N", "T // 2", 2]}
  ]},
  "inputs": ["tokens", "mask"],
  "outputs": ["masked", "cut"],
  "layers": [
    {"class": "ConstantLayer", "name": "table", "value": {"dtype": "float32", "shape": [4, 1], "data": [0.0, 1.0, 2.0, 3.0]}},
    {"class": "SliceLayer", "name": "positions", "axis": 0, "stop": "T"},
    {"class": "SumLayer", "name": "add", "mode": "Sum"},
    {"class": "ProductLayer", "name": "masked", "mode": "Product"},
    {"class": "SliceLayer", "name": "cut", "stop": "T // 2"}
  ],
  "links": {"add": ["tokens", "positions"], "masked": ["add", "mask"]}
}
"""  # noqa: E501
MODEL = lb.from_json(TEXT)
TOKENS, MASK = np.zeros((1, 3, 2), "f"), np.float32([[[1], [1], [0]]])


def test_it_is_written_as_it_was_read():
    assert MODEL.check().to_json() == TEXT
    assert MODEL.input_shape == ((None, 2), (None, 1))
    assert lb.from_json(TEXT.replace('"inputs": ["tokens", "mask"],', "")) == MODEL


@pytest.mark.parametrize("device", ["cpu", "reference"])
def test_inputs_and_outputs_go_by_name_or_in_order(device):
    run = MODEL.compile(device)
    y = run({"mask": MASK, "tokens": TOKENS})
    assert isinstance(y, tuple) and y["hidden"] is y[0] and y["half"] is y[1]
    assert y["hidden"][0, :, 0].tolist() == [0, 1, 0] and y["half"].shape == (1, 1, 2)
    np.testing.assert_array_equal(run(TOKENS, MASK)[0], pickle.loads(pickle.dumps(y))["hidden"])
    gradients = run.vjp({"mask": MASK, "tokens": TOKENS})[1](dict(y))
    assert gradients.inputs["mask"].shape == MASK.shape


def test_a_network_without_one_has_the_names_of_its_wiring():
    layers = [L.SumLayer(name="total"), L.ActivationLayer(name="positive")]
    inner = L.DAGNetwork(inputs=["a", "b"], outputs=["total", "positive"], layers=layers)
    for model in inner, L.PipelineNetwork(layers=[inner]):
        y = model({"b": np.float32([1]), "a": np.float32([-3])})
        assert (y["total"].item(), y["positive"].item()) == (-2, 0)
    assert inner.compile(outputs=["positive", "total"])(*[np.float32([-1])] * 2)["total"] == -2


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: MODEL({"token": TOKENS, "mask": MASK}), "no input token; did you mean tokens"),
        (lambda: MODEL({"tokens": TOKENS}), "mask is missing"),
        (lambda: MODEL(TOKENS, MASK)["hiden"], "did you mean hidden"),
        (lambda: MODEL(TOKENS, MASK[:, :1]), r"mask of shape \(N, T, 1\) with T = 3, got"),
        (lambda: L.SliceLayer(stop="T")(TOKENS), "has a length named T"),
        (lambda: lb.from_json(TEXT.replace('"stop": "T"', '"stop": "T**2"')), "stop: needs whole"),
        (lambda: lb.from_json(TEXT.replace('"T // 2", 2', '"T // 2", 3')).check(), "gives half"),
        (lambda: lb.from_json(TEXT.replace('"half",', '"half", "dtype": "int8",')).check(), "int8"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises(lb.LayerbookError, match=message):
        call()


def test_a_name_is_given_once():
    with pytest.raises(pydantic.ValidationError, match="more than one has the name x"):
        L.Signature(inputs=[{"name": "x"}, {"name": "x"}])


@pytest.mark.parametrize("any_batch", [False, True])
def test_a_fixed_first_axis_holds_unless_any_batch_is_allowed(any_batch):
    ports = [{"name": "x", "shape": [5, 2]}, {"name": "scale", "shape": []}]
    model = L.ProductLayer(signature={"inputs": ports, "any_batch": any_batch}).check()
    assert model.output_shape((5, 2), ()) == (5, 2)
    if any_batch:
        assert model.output_shape((7, 2), ()) == (7, 2)
    else:
        with pytest.raises(lb.ShapeError, match=r"x of shape \(5, 2\)"):
            model.output_shape((7, 2), ())


def test_an_edited_model_keeps_only_what_is_still_true():
    longer = MODEL.replace(layers=[*MODEL.layers[:-1], L.SliceLayer(name="cut", stop=1)]).check()
    assert longer(TOKENS, MASK)["half"].shape == (1, 1, 2)
    fixed = lb.from_json(MODEL.replace(input_shape=((3, 2), (3, 1))).to_json()).check()
    assert fixed(TOKENS, MASK)["half"].shape == (1, 1, 2)
    with pytest.raises(lb.ShapeError):
        fixed(TOKENS[:, :2], MASK[:, :2])
    assert MODEL.with_parameters({}) == MODEL


def test_compile_and_jobs_pick_an_output_by_its_name(tmp_path):
    y = MODEL.compile("reference", outputs=["half", "add"])(TOKENS, MASK)
    assert y["half"].tolist() == [[[0, 0]]] and y["add"][0, :, 0].tolist() == [0, 1, 2]
    two = L.DAGNetwork(
        signature={"outputs": [{"name": "same"}, {"name": "doubled"}]},
        outputs=["a", "b"],
        layers=[L.FlattenLayer(name="a"), L.FlattenLayer(name="b", alpha=2.0)],
    )
    np.save(tmp_path / "x.npy", np.float32([[1], [2]]))
    for model in two, L.PipelineNetwork(layers=[two]):
        job = lb.run(model=model, inputs=tmp_path / "x.npy", features="doubled", device="reference")
        assert [row.values.tolist() for row in job.rows] == [[2], [4]] and job.batch_size == 2


def test_a_boolean_output_needs_no_gradient():
    layers = [L.ComparisonLayer(name="same"), L.ProductLayer(name="product")]
    model = L.DAGNetwork(
        inputs=["a", "b"], outputs=["same", "product"], layers=layers, links={"product": ["a", "b"]}
    )
    _, backward = model.compile("reference").vjp(np.float32([[2]]), np.float32([[3]]))
    assert backward({"product": np.float32([[1]])}).inputs["a"].tolist() == [[3]]
