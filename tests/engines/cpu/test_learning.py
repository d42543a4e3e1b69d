"""What the CPU engine does for gradients: tiles for weights that change, and argmax pooling."""

import numpy as np

import layerbook as lb
from layerbook import layers as L
from layerbook.engines.cpu import algorithms
from layerbook.engines.cpu.plan import CpuPlan
from tests.cases.general import conv
from tests.helpers.cpu import images


def test_a_step_by_winograds_tiles_is_that_of_the_reference(monkeypatch, tmp_path):
    (
        monkeypatch.setattr(algorithms, "_TILES_BYTES", 1),
        monkeypatch.setattr(algorithms, "_LEAST_TILES", 40),
    )
    steps, call = set(), CpuPlan.__call__

    def noted(plan, inputs):
        steps.update(step.description for step in plan.steps)
        return call(plan, inputs)

    monkeypatch.setattr(CpuPlan, "__call__", noted)
    layers = [conv(128, 3, padding=[[2, 0], [1, 1]], bias=False), conv(32, 3, bias=False)]
    model = L.PipelineNetwork(layers=layers).initialized(0, (20, 19, 17))
    x, y = images(5, 20, 19, 17), images(5, 32, 17, 15)
    options = {"optimizer": "SGD", "learning_rate": 1.0}
    ours, exact = (lb.Trainer(model, device=device, **options) for device in ("cpu", "reference"))
    np.testing.assert_allclose(ours.step(x, y), exact.step(x, y), rtol=1e-6)
    assert {"winograd F(4x4)", "winograd F(4x4) gradient"} <= steps
    for key, old in model.parameters().items():
        change, expected = (old - trainer.model[key] for trainer in (ours, exact))
        np.testing.assert_allclose(change, expected, atol=2e-5 * abs(expected).max())

    # The CPU holds filters in an order of its own, which a checkpoint does not show.
    ours.save(tmp_path)
    assert exact.restore(tmp_path) and exact.model == ours.model
    exact.save(tmp_path)
    assert ours.restore(tmp_path) and exact.model == ours.model


def test_max_pooling_after_a_convolution_picks_as_the_reference_does():
    same = conv(20, 1, weight=np.eye(20, 4, dtype=np.float32)[..., None, None] * 2)
    model = L.PipelineNetwork(layers=[same, L.PoolingLayer(window=3, stride=2, padding=1)]).freeze()
    x, dy = images(64, 4, 5, 6).round(), images(64, 20, 3, 3).round()  # with many ties
    x[0, 0, 1, 1], x[1, 0, :3], x[2, 0, 2:4, 2] = np.inf, -np.inf, np.nan
    (y, backward), (exact, reference) = (
        model.compile(device, threads=2).vjp(x, inner="0") for device in ("cpu", "reference")
    )
    assert "max argpool, channels last" in str(backward.prepared.forward)
    np.testing.assert_array_equal(y, exact)
    np.testing.assert_array_equal(backward(dy).inner["0"], reference(dy).inner["0"])
