"""Images reach a model in its own layout and type."""

import numpy as np
import pytest
from PIL import Image

import layerbook as lb
from layerbook import layers as L

PIXELS = np.random.default_rng(0).integers(0, 256, (3, 3, 3), np.uint8)
FIRST, GREY = PIXELS.transpose(2, 0, 1), np.asarray(Image.fromarray(PIXELS).convert("L"))
TO_FIRST, POOL = L.TransposeLayer(axes=(0, 3, 1, 2)), L.PoolingLayer(window=1)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("LAYERBOOK_DEVICE", "reference")
    Image.fromarray(PIXELS).save("a.png")


def network(shape, *layers, dtype=None, **steps):
    return L.PipelineNetwork(
        signature={"inputs": [{"name": "x", "dtype": dtype, "shape": ["N", *shape]}]},
        preprocessing=steps or None,
        layers=[L.ActivationLayer(name="given", mode="Identity"), *layers, L.FlattenLayer()],
        scores="Values",
    )


@pytest.mark.parametrize(
    ("model", "expected"),
    [
        (network((3, "H", "W")), FIRST / 255),
        (network(("H", "W", 3)), PIXELS / 255),
        (network(("H", "W", 1)), GREY[..., None] / 255),
        (network(("H", "W")), GREY / 255),
        (network((1, "H", "W"), mean=[0.5]), GREY[None] / 255 - 0.5),
        (network((3, "H", 3), layout="NHWC"), PIXELS / 255),
        (network((3, "H", 3), layout="NCHW"), FIRST / 255),
        (network((3, 3, 3), TO_FIRST, POOL), PIXELS / 255),
        (network((3, 3, 3), POOL), FIRST / 255),
        (network(("A", "B", "C"), TO_FIRST, POOL), PIXELS / 255),
        (network("CHW", L.ConvolutionLayer(bands=1, window=1, weight=[[[[1.0]]]])), [GREY / 255]),
        (network(("H", "W", 3), dtype="uint8"), PIXELS),
        (network((3, "H", "W"), dtype="int32", bands="BGR", divisor=255), FIRST[::-1]),
        (network((3, "H", "W"), dtype="int8", mean=[128]), FIRST - 128.0),
    ],
)
def test_layouts_and_types(model, expected):
    report = lb.run(model=model, inputs="a.png", features="given")
    np.testing.assert_allclose(report.rows[0].values, expected, atol=1e-7)
    assert not any("layout" in note for note in report.notes)
    best = model.predict("a.png")[0]
    assert best.score == pytest.approx(np.max(expected))
    assert best.index == np.argmax(model(np.float32([expected])))


def test_images_are_resized_to_a_channels_last_input():
    assert lb.run(model=network((5, 7, 3)), inputs="a.png", features="given").rows[
        0
    ].values.shape == (5, 7, 3)


def test_an_unclear_layout_is_reported(caplog):
    model = network((3, "H", 3))
    report = lb.run(model=model, inputs="a.png", features="given")
    np.testing.assert_allclose(report.rows[0].values, FIRST / 255, atol=1e-7)
    assert 'state "layout"' in report.notes[0]
    model.predict("a.png")
    assert 'state "layout"' in caplog.text
    assert not lb.run(model=model, inputs="a.png", preprocessing={"layout": "NHWC"}).notes


@pytest.mark.parametrize(("dtype", "steps"), [("int8", {}), ("uint8", {"mean": [0.5]})])
def test_pixels_that_an_integer_type_cannot_hold_are_refused(dtype, steps):
    with pytest.raises(lb.FormatError, match=f"takes {dtype}, but its preprocessing gives"):
        lb.run(model=network((3, "H", "W"), dtype=dtype, **steps), inputs="a.png")


@pytest.mark.parametrize("shape", [None, (3, 3, 3)])
@pytest.mark.parametrize("kind", [L.PipelineNetwork, L.DAGNetwork])
def test_a_network_takes_the_layout_and_type_of_the_model_inside(kind, shape):
    inner = network((3, 3, 3), TO_FIRST, POOL, dtype="uint8")
    model = kind(input_shape=shape, layers=[inner, L.FlattenLayer()])
    assert lb.run(model=model, inputs="a.png", raw=True).rows[0].values.tolist() == [*FIRST.flat]
