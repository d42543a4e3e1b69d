"""Trainer, and all that steers `fit`: validation, schedules, batches, targets and checkpoints."""

import itertools
from xml.etree import ElementTree

import numpy as np
import pytest
from PIL import Image

import layerbook as lb
from layerbook import layers as L
from layerbook.training import loop
from tests.training.test_training import CLASSES, X, small

ON = {"device": "reference"}
BATCHES = [(X[i : i + 8], CLASSES[i : i + 8]) for i in range(0, 24, 8)]
HELD_OUT = X[:10] + 1, CLASSES[:10]


def noisy():
    return small().replace(layers=[L.DropoutLayer(ratio=0.2), *small().layers])


@pytest.mark.parametrize("optimizer", ["SGD", "Adam"])
def test_minibatches_with_warmup_decay_and_clipping_follow_pytorch(optimizer):
    torch = pytest.importorskip("torch", reason="needs PyTorch")
    model, nn = small(), torch.nn
    parts = {"first": nn.Linear(5, 4, False), "norm": nn.BatchNorm1d(4), "last": nn.Linear(4, 3)}
    twin = nn.ModuleDict(parts).double()
    twin.load_state_dict({k: torch.tensor(v.array) for k, v in model.parameters().items()}, False)
    decay = 0.1 if optimizer == "Adam" else 0  # PyTorch's SGD does not decouple it
    theirs = torch.optim.SGD(twin.parameters(), 0.05, 0.9)
    if optimizer == "Adam":
        theirs = torch.optim.AdamW(twin.parameters(), 0.05, weight_decay=decay)
    shares = [1 / 3, 2 / 3, 1, *(1 + np.cos(np.pi * np.arange(7) / 6)) / 2]
    schedule = torch.optim.lr_scheduler.LambdaLR(theirs, shares.__getitem__)
    options = {"optimizer": optimizer, "learning_rate": 0.05, "weight_decay": decay, **ON}
    options |= {"schedule": "Cosine", "warmup": 3, "clip_norm": 0.5}
    trainer = lb.Trainer(model, steps=9, **options)
    for x, y in BATCHES * 3:
        loss = nn.CrossEntropyLoss()(
            nn.Sequential(*twin.values())(torch.tensor(x)), torch.tensor(y)
        )
        theirs.zero_grad(), loss.backward(), nn.utils.clip_grad_norm_(twin.parameters(), 0.5)
        theirs.step(), schedule.step()
        assert trainer.step(x, y) == pytest.approx(loss.item(), rel=1e-9)
    for key, tensor in trainer.model.parameters().items():
        np.testing.assert_allclose(tensor.array, twin.state_dict()[key], rtol=1e-7, atol=1e-9)
    assert lb.fit(model, BATCHES, epochs=3, **options) == trainer.model
    in_order = {"epochs": 3, "batch_size": 8, "shuffle": False}
    assert lb.fit(model, X, CLASSES, **in_order, **options) == trainer.model
    with pytest.raises(lb.LayerbookError, match="schedule has ended"):
        trainer.step(*BATCHES[0])


def test_a_model_that_was_taken_stays_as_it_was_and_a_failed_step_changes_nothing():
    trainer, twin = (lb.Trainer(noisy(), **ON) for _ in range(2))
    assert trainer.model == noisy()
    trainer.step(*BATCHES[0]), twin.step(*BATCHES[0])
    taken = trainer.model
    with pytest.raises(lb.LayerbookError, match="loss became nan at step 2"):
        trainer.step(X * np.nan, CLASSES)
    loss, accuracy = trainer.evaluate(X, CLASSES)
    assert accuracy == (taken(X).argmax(1) == CLASSES).mean()
    assert loss == pytest.approx(L.LossLayer(mode="CrossEntropy")(taken(X), CLASSES).mean())
    assert taken == twin.model
    assert trainer.step(*BATCHES[1]) == twin.step(*BATCHES[1])
    assert trainer.model == twin.model != taken


def test_a_schedule_is_any_function_and_the_rate_can_be_set():
    options = {"optimizer": "SGD", "learning_rate": 0.1, **ON}
    trainer = lb.Trainer(small(), **options)
    for step, batch in enumerate(BATCHES):
        trainer.learning_rate = 0.1 * 0.5**step
        trainer.step(*batch)
    assert lb.fit(small(), iter(BATCHES), schedule=lambda n: 0.5**n, **options) == trainer.model


def test_every_form_of_batches_gives_the_same_model():
    expected = lb.fit(noisy(), BATCHES, epochs=2, **ON)
    assert lb.fit(noisy(), lambda epoch: iter(BATCHES), epochs=2, **ON) == expected
    endless = itertools.cycle(BATCHES)
    assert lb.fit(noisy(), endless, epochs=2, steps_per_epoch=3, **ON) == expected
    torch = pytest.importorskip("torch", reason="needs PyTorch")
    data = torch.utils.data.TensorDataset(torch.tensor(X), torch.tensor(CLASSES))
    assert lb.fit(noisy(), torch.utils.data.DataLoader(data, 8), epochs=2, **ON) == expected


def test_patience_stops_early_and_gives_the_best_epoch():
    history, wrong = lb.History(), (X, (CLASSES + 1) % 3)
    options = {"learning_rate": 0.05, "batch_size": 8, **ON}
    best = lb.fit(
        noisy(), X, CLASSES, epochs=99, validation=wrong, patience=2, history=history, **options
    )
    assert len(history) == history.best.number + 2 < 99
    assert best == lb.fit(noisy(), X, CLASSES, epochs=history.best.number, **options)
    loss = L.LossLayer(mode="CrossEntropy")(best(X), wrong[1]).mean()
    assert history.best.validation_loss == pytest.approx(loss)
    assert history.best.validation_accuracy == pytest.approx((best(X).argmax(1) == wrong[1]).mean())


def test_curves_are_drawn(tmp_path):
    history = lb.History()
    lb.fit(small(), X, CLASSES, epochs=4, validation=BATCHES, history=history, **ON)
    history.draw(tmp_path / "curves.svg"), history.draw(tmp_path / "curves.png")
    lines = ElementTree.parse(tmp_path / "curves.svg").findall("{*}polyline")
    assert sum(len(line.get("points").split()) == 4 for line in lines) == 3
    colours = {colour for _, colour in Image.open(tmp_path / "curves.png").getcolors(1 << 16)}
    assert {(0x00, 0x72, 0xB2), (0xD5, 0x5E, 0x00)} < colours


def two_heads():
    layers = [L.FullyConnectedLayer(name=n, outputs=k) for n, k in {"kind": 3, "size": 1}.items()]
    heads = L.DAGNetwork(layers=layers, links={"size": "input"}, outputs=("kind", "size"))
    return heads.initialized(0, (5,))


def test_each_target_has_its_own_loss_and_weight():
    model, sizes = two_heads(), X[:, 0]
    kind, size = model(X)
    expected = L.LossLayer(mode="CrossEntropy")(kind, CLASSES) + 0.5 * (size[:, 0] - sizes) ** 2
    for targets, weights in (
        ((CLASSES, sizes), (1, 0.5)),
        ({"size": sizes, "kind": CLASSES}, {"size": 0.5}),
    ):
        loss = lb.Trainer(model, loss_weights=weights, **ON).step(X, targets)
        assert loss == pytest.approx(expected.mean())
    trained = lb.fit(model, X, {"size": sizes}, epochs=1, weight_decay=0.1, **ON)
    assert trained.layers[0] == model.layers[0] and trained.layers[1] != model.layers[1]


def test_float64_targets_leave_a_float32_model_in_float32():
    x, model = X.astype(np.float32), L.FullyConnectedLayer(outputs=5)
    assert lb.fit(model, x, X, epochs=2, **ON) == lb.fit(model, x, x, epochs=2, **ON)


def test_a_default_loss_that_later_targets_do_not_suit_is_refused():
    trainer = lb.Trainer(L.FullyConnectedLayer(outputs=3), **ON)
    trainer.step(X[:3], np.eye(3))
    with pytest.raises(lb.LayerbookError, match="these suit BinaryCrossEntropy; name the loss"):
        trainer.step(X[:3], np.ones((3, 3)))


@pytest.mark.parametrize("data", ["arrays", "list", "iterator"])
def test_a_run_that_is_stopped_at_any_step_resumes_to_the_same_bits(data, tmp_path, monkeypatch):
    monkeypatch.setattr(loop, "SAVE_EVERY", 0)

    def run(stop=None, **options):
        def schedule(step):
            if step == stop:
                raise KeyboardInterrupt
            return 0.9**step

        given = {
            "arrays": (X, CLASSES),
            "list": (BATCHES,),
            "iterator": (itertools.cycle(BATCHES[:2]),),
        }
        options |= {"steps_per_epoch": 3} if data == "iterator" else {"batch_size": 8}
        options |= {"epochs": 3, "validation": HELD_OUT, "keep_best": True, "schedule": schedule}
        return lb.fit(noisy(), *given[data], history=(history := []), **options, **ON), history

    for stop in 1, 3, 5, 7:
        with pytest.raises(KeyboardInterrupt):
            run(stop, checkpoint=tmp_path)
    assert run(checkpoint=tmp_path) == run() == run(0, checkpoint=tmp_path)


def test_a_checkpoint_goes_on_for_more_epochs_but_is_never_another_runs(tmp_path):
    def run(model=None, x=X, **options):
        return lb.fit(model or noisy(), x, CLASSES, **{"epochs": 2} | options, **ON)

    run(checkpoint=tmp_path, epochs=1)
    assert run(checkpoint=tmp_path) == run()
    for changes, message in [
        ({"x": X + 1}, "differs in its data"),
        ({"model": small()}, "differs in its model"),
        ({"learning_rate": 0.5, "seed": 1}, "learning_rate, seed"),
        ({"epochs": 1}, "has reached epoch 2"),
    ]:
        with pytest.raises(lb.LayerbookError, match=message):
            run(checkpoint=tmp_path, **changes)
    (file,) = tmp_path.iterdir()
    whole = file.read_bytes()
    for damaged in whole[:100], whole[:-1] + bytes([whole[-1] ^ 1]):
        file.write_bytes(damaged)
        with pytest.raises(lb.LayerbookError, match="damaged"):
            run(checkpoint=tmp_path)


def test_a_trainer_is_saved_and_restored(tmp_path):
    first, second = (lb.Trainer(noisy(), **ON) for _ in range(2))
    assert not second.restore(tmp_path)
    first.step(*BATCHES[0]), first.save(tmp_path)
    assert second.restore(tmp_path) and second.model == first.model
    assert first.step(*BATCHES[1]) == second.step(*BATCHES[1])
    assert first.model == second.model and second.steps_done == 2


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"targets": None}, "needs inputs and targets, or an iterable"),
        ({"inputs": iter(BATCHES), "targets": None, "epochs": 2}, "only once"),
        ({"inputs": [X], "targets": None}, "each batch as a pair"),
        ({"inputs": [], "targets": None}, "got 0 batches"),
        ({"inputs": lambda n: BATCHES, "targets": None, "schedule": "cosine"}, "steps_per_epoch"),
        ({"patience": 2}, "patience needs validation"),
        ({"validation": (X, CLASSES + 1)}, "validation: .* from 0 to 2"),
        ({"validation": (X, CLASSES[1:])}, "validation: .* 24 samples and 23 targets"),
        ({"schedule": lambda step: -1}, "gave -1 for step 0"),
        ({"schedule": "cosin"}, "did you mean Cosine"),
        ({"model": two_heads()}, "1 arrays of targets for the outputs kind, size"),
        ({"model": two_heads(), "targets": {"kinds": CLASSES}}, "did you mean kind"),
        ({"checkpoint": __file__}, "needs a folder"),
    ],
)
def test_mistakes_are_named(changes, message):
    with pytest.raises(lb.LayerbookError, match=message):
        lb.fit(**{"model": small(), "inputs": X, "targets": CLASSES} | ON | changes)


def test_a_task_that_training_contradicts_is_restated():
    model = small().replace(task="Classify")
    assert lb.fit(model, X, X[:, :3], epochs=1, **ON).task == lb.tasks.Values()
    assert lb.fit(model, X, X[:, :3] > 2, epochs=1, **ON).task == lb.tasks.MultiLabel()


def test_a_generator_of_validation_batches_may_reuse_its_arrays():
    def refilled():
        x, y = np.empty_like(X[:8]), np.empty_like(CLASSES[:8])
        for x[:], y[:] in BATCHES:
            yield x, y

    found, expected = lb.History(), lb.History()
    lb.fit(small(), BATCHES, epochs=2, validation=refilled(), history=found, **ON)
    lb.fit(small(), BATCHES, epochs=2, validation=BATCHES, history=expected, **ON)
    assert found == expected


def test_validation_samples_of_the_wrong_shape_are_refused_before_any_step(monkeypatch):
    monkeypatch.delattr(lb.Trainer, "learn")
    with pytest.raises(lb.ShapeError, match=r"^validation: "):
        lb.fit(small(), X, CLASSES, validation=(X[:, :3], CLASSES), **ON)


def test_a_schedule_may_give_an_array_of_one_number():
    trainer = lb.Trainer(small(), learning_rate=1, schedule=lambda n: np.where(n < 2, 1, 0.5))
    assert [trainer.rate_at(n) for n in (1, 2)] == [1, 0.5]
