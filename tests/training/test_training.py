import importlib.util
from pathlib import Path

import numpy as np
import pytest

import layerbook as lb
from layerbook import layers as L

RNG = np.random.default_rng(0)
X = RNG.normal(2, 3, (24, 5))
CLASSES = (X[:, 0] > 2).astype(int) + (X[:, 1] > 2)


def small(**fields):
    layers = [
        L.FullyConnectedLayer(name="first", outputs=4, bias=False, **fields),
        L.BatchNormalizationLayer(name="norm", **fields),
        L.FullyConnectedLayer(name="last", outputs=3),
    ]
    return L.PipelineNetwork(layers=layers, precision="Double").initialized(0, (5,))


@pytest.mark.parametrize("optimizer", ["SGD", "Adam"])
@pytest.mark.parametrize("device", ["reference", "cpu"])
def test_steps_match_pytorch(optimizer, device):
    torch = pytest.importorskip("torch", reason="needs PyTorch")
    model, nn = small(), torch.nn
    twin = nn.ModuleDict(
        {"first": nn.Linear(5, 4, bias=False), "norm": nn.BatchNorm1d(4), "last": nn.Linear(4, 3)}
    ).double()
    twin.load_state_dict({k: torch.tensor(v.array) for k, v in model.parameters().items()}, False)
    settings = {"momentum": 0.9} if optimizer == "SGD" else {}
    steps, expected = getattr(torch.optim, optimizer)(twin.parameters(), 0.05, **settings), []
    for _ in range(6):
        y = nn.Sequential(*twin.values())(torch.tensor(X))
        loss = nn.functional.cross_entropy(y, torch.tensor(CLASSES))
        steps.zero_grad(), loss.backward(), steps.step(), expected.append(loss.item())

    losses = {}
    options = {"optimizer": optimizer, "learning_rate": 0.05, "on_epoch": losses.__setitem__}
    trained = lb.fit(model, X, CLASSES, epochs=6, device=device, **options)
    assert list(losses.values()) == pytest.approx(expected, rel=1e-9)
    for key, tensor in trained.parameters().items():
        np.testing.assert_allclose(tensor.array, twin.state_dict()[key], rtol=1e-7, atol=1e-9)


def test_frozen_layers_stay_put_and_the_original_is_untouched():
    model = small(frozen=True)
    trained = lb.fit(model, X, CLASSES, epochs=2, weight_decay=0.1, device="reference")
    changed = {k for k, v in trained.parameters().items() if v != model.parameters()[k]}
    assert changed == {"last.weight", "last.bias"}
    assert model == small(frozen=True)


def test_sharing_survives_training_and_saving(tmp_path):
    layers = [L.FullyConnectedLayer(name="step", outputs=5), L.SharedLayer(layer="step")]
    trained = lb.fit(L.PipelineNetwork(layers=layers), X, -X, epochs=2, device="reference")
    lb.save(trained, tmp_path / "model.json")
    assert lb.load(tmp_path / "model.json") == trained
    assert set(trained.parameters()) == {"step.weight", "step.bias"}


def test_a_lone_layer_learns_a_linear_map():
    layer, weight = L.FullyConnectedLayer(name="only", outputs=2), RNG.normal(size=(2, 5))
    options = {"epochs": 300, "optimizer": "sgd", "device": "reference"}
    trained = lb.fit(layer, X - 2, (X - 2) @ weight.T, **options)
    np.testing.assert_allclose(trained.weight.array, weight, atol=1e-4)


def test_a_final_softmax_is_not_applied_twice():
    with_softmax = small().replace(layers=[*small().layers, L.SoftmaxLayer()])
    a, b = (lb.fit(m, X, CLASSES, epochs=2, device="reference") for m in (small(), with_softmax))
    np.testing.assert_allclose(a.layers[2].weight.array, b.layers[2].weight.array, rtol=1e-9)


def test_class_indices_may_be_a_column():
    a, b = (
        lb.fit(small(), X, y, epochs=1, device="reference") for y in (CLASSES, CLASSES[:, None])
    )
    assert a == b


def test_the_seed_decides_the_result():
    model = small().replace(layers=[L.DropoutLayer(), *small().layers])
    a, b, c = (lb.fit(model, X, CLASSES, epochs=1, seed=s, device="reference") for s in (1, 1, 2))
    assert a == b != c


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"targets": CLASSES[1:]}, "got 24 samples and 23 targets"),
        ({"targets": CLASSES + 1}, "class indices must be whole numbers from 0 to 2"),
        ({"targets": np.where(np.arange(24) == 7, -1, CLASSES)}, "sample 7 has -1"),
        ({"targets": CLASSES + 0.5}, r"sample 0 has \d.5"),
        ({"targets": ["cat", "dog"] * 12}, "np.unique"),
        ({"loss": "sparse_categorical_crossentropy"}, "^loss: .*did you mean CrossEntropy"),
        ({"inputs": X * np.nan}, "the loss became nan at step 1"),
        ({"optimizer": "adamm"}, "did you mean Adam"),
        ({"loss": "CrossEntropi"}, "did you mean CrossEntropy"),
        ({"batch_size": 0}, "batch_size"),
        ({"model": small().replace(frozen=True)}, "nothing to train"),
    ],
)
def test_mistakes_are_named(changes, message):
    arguments = {"model": small(), "inputs": X, "targets": CLASSES, "device": "reference"}
    with pytest.raises(lb.LayerbookError, match=message):
        lb.fit(**arguments | changes)


@pytest.fixture(scope="module")
def digits():
    pytest.importorskip("sklearn", reason="needs scikit-learn")
    path = Path(__file__).parents[2] / "examples" / "train_digits.py"
    module = importlib.util.module_from_spec(
        spec := importlib.util.spec_from_file_location("_", path)
    )
    spec.loader.exec_module(module)
    return module


def test_the_shipped_digits_model_reaches_98_percent(digits):
    assert digits.accuracy(lb.load("digits"), *digits.splits()[1]) >= 0.98


def test_the_example_trains_digits_to_98_percent(digits, tmp_path):
    digits.main(tmp_path)
    model = lb.load(tmp_path / "digits.json")
    assert digits.accuracy(model, *digits.splits()[1]) >= 0.98
    assert model.predict(tmp_path / "samples" / "seven.png")[0].label == "7"


def test_one_output_takes_a_flat_array_of_targets():
    options = {"epochs": 300, "optimizer": "SGD", "device": "reference"}
    trained = lb.fit(L.FullyConnectedLayer(outputs=1), X - 2, X[:, 0], **options)
    np.testing.assert_allclose(trained(X - 2)[:, 0], X[:, 0], atol=1e-3)
