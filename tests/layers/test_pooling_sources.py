"""The recorded answers of Veles, Torch7, Quagga, KelpNet and the standard frameworks."""

import json

import numpy as np
import pytest

from layerbook import layers as L

ACTIVATIONS = {"leaky_relu": "LeakyReLU", "clipped_relu": "ClippedReLU"}


def array(entry, dtype="float64"):
    return np.array(entry["data"], dtype).reshape(entry["shape"])


def affine_layer(name, params):
    settings = {key: params[key] for key in ("slope", "cap") if key in params}
    mode = ACTIVATIONS.get(params["activation"], params["activation"])
    weight = array(params["weight"])
    fields = {
        "weight": weight,
        "bias": array(params["bias"]) if params["bias"] else False,
        "activation": L.ActivationLayer(mode=mode, **settings),
    }
    if name.startswith("linear"):
        return L.FullyConnectedLayer(outputs=len(weight), **fields)
    fields |= {"window": weight.shape[2:], "stride": params["stride"], "padding": params["pad"]}
    if name.startswith("conv"):
        return L.ConvolutionLayer(bands=len(weight), **fields)
    return L.TransposedConvolutionLayer(bands=weight.shape[1], **fields)


def layer_for(case):
    name, feature, params = case["name"], case["feature"], case["params"]
    window = {"window": params.get("kernel"), "stride": params.get("stride")}
    if "weight" in params:
        return affine_layer(name, params)
    if name.startswith("dropout"):
        return L.DropoutLayer(mode="Shared", ratio=params["ratio"])
    if name.startswith("mean"):
        return L.MeanPoolingLayer(axis=params["axis"])
    if name.startswith("adaptive"):
        return L.AdaptivePoolingLayer(mode=name.split("_")[1], **params)
    if name.startswith("fractional"):
        sizes = {key: value for key, value in params.items() if key != "kernel"}
        return L.FractionalMaxPoolingLayer(window=params["kernel"], **sizes)
    if any(word in name for word in ("stochastic", "depool", "expectation")):
        mode = "Abs" if "abs" in name else "Positive"
        return L.StochasticPoolingLayer(mode=mode, depool="depool" in name, **window)
    return L.PoolingLayer(
        mode=next(mode for mode in ("maxabs", "max", "avg", "lp") if mode in name),
        padding=f"Same{params['same']}" if "same" in params else params.get("pad", 0),
        dilation=params.get("dilation", 1),
        ceil=feature.startswith("veles") or params.get("ceil_mode", params.get("cover_all", False)),
        count_padding=params.get("count_include_pad", False),
        p=params.get("p", 2),
        **window,
    )


@pytest.fixture(scope="module")
def cases(shared):
    found = json.loads((shared / "pooling" / "cases.json").read_bytes())
    assert len(found) == 60
    return found


@pytest.mark.parametrize("number", range(60))
@pytest.mark.parametrize("device", ["reference", "cpu"])
def test_recorded_answer(cases, number, device):
    case = cases[number]
    run = layer_for(case).replace(name="it").compile(device)
    x = array(case["input"], case["dtype"])
    options = {"training": True, "draws": {"it": array(case["random"])}} if case["random"] else {}
    y, backward = run.vjp(x, **options)
    gradients = backward(array(case["output_grad"], case["dtype"]))
    actual = {"output": y, "input_grad": gradients.inputs[0]}
    actual |= {f"{key[3:]}_grad": value for key, value in gradients.parameters.items()}
    tolerance = 0 if "indices" in case else 1e-9
    for key, value in [*actual.items(), ("output", run(x, **options))]:
        expected = array(case[key], case["dtype"])
        np.testing.assert_allclose(value, expected, 0, tolerance, err_msg=case["name"], strict=True)
