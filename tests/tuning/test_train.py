"""`layerbook train`: from a folder of class folders to a model that `run` and `eval` take."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import layerbook as lb
from layerbook import layers as L
from layerbook.inference import images, preprocess
from layerbook.training import loop
from layerbook.tuning import Tuning, heads, photos
from tests.cases.general import conv
from tests.helpers.jobs import LABELS, paint

BODY = [conv(6, 3, name="conv", activation="ReLU"), L.BatchNormalizationLayer(name="norm")]
POOL, FC = L.BandReducerLayer(name="pool", mode="Avg"), L.FullyConnectedLayer(name="fc", outputs=5)
STEPS = L.Preprocessing(resize=8, crop=6)


def network(*layers, kind=L.PipelineNetwork, **fields):
    fields = {"input_shape": (3, 6, 6), "preprocessing": STEPS} | fields
    return kind(layers=layers, **fields).initialized()


BASE = network(
    *BODY, POOL, FC, L.SoftmaxLayer(),
    name="base", labels=tuple("abcde"), description="Five letters", source="there", licence="MIT",
)  # fmt: skip


@pytest.fixture(autouse=True)
def colours(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("LAYERBOOK_DEVICE", "reference")
    lb.save(BASE, "base.json")
    for band, name in enumerate(LABELS):
        paint(f"unseen/{name}/0.png", band, level=222)
        for i in range(5):
            paint(f"colours/{name}/{i}.png", band, (12 + i, 10), 255 - 20 * i)


def train(model=BASE, **settings):
    return lb.train(model, "colours", progress=False, **{"epochs": 4, "batch_size": 4} | settings)


def test_the_command_makes_a_model_that_run_and_eval_take(command):
    Path("colours/red/bad\x1b.png").write_text("not an image")
    words = ["base.json", "colours", "-o", "mine.json", "--curves", "curves.svg", "--no-flip"]
    status, _, errors = command("train", *words)
    assert status == 0 and "12 photos to learn from and 3 held out" in errors
    assert "kept epoch 10" in errors and Path("curves.svg").exists()
    model = lb.load("mine.json")
    assert (model.labels, model.task) == (("blue", "green", "red"), lb.tasks.Classify())
    assert (model.preprocessing, model.licence, model.name) == (STEPS, "MIT", "mine")
    assert model.source == "Fine-tuned from there"
    assert model.description.startswith("base with a new last layer, which alone was trained on 12")
    assert model.layers[:-1] == BASE.layers[:3] and model["fc"].outputs == 3
    assert command("run", "mine.json", "unseen/red", "--top-k", 1)[1].split()[-2] == "red"
    assert "accuracy  100.0%" in command("eval", "mine.json", "unseen")[1]
    assert "mine.json exists" in command("train", *words)[2]


def test_bad_photos_are_named_and_change_nothing(caplog):
    expected = train()
    Path("colours/red/bad\x1b.png").write_text("not an image")
    assert train() == expected
    assert "skipped colours/red/bad\\x1b.png: not an image" in caplog.text


def test_what_is_left_out_or_contradicts_itself_is_named(caplog):
    Path("colours/pink").mkdir(), Path("colours/pink/raw.cr2").write_text("raw")
    shutil.copy("colours/red/0.png", "colours/blue/copy.png")
    assert train(epochs=1).labels == ("blue", "green", "red")
    assert "of another kind: colours/pink/raw.cr2" in caplog.text
    assert "colours has no photos in pink" in caplog.text
    assert "several classes: colours/blue/copy.png = colours/red/0.png" in caplog.text


def test_a_photo_that_is_held_out_is_not_learnt_from(caplog):
    shutil.copy("colours/red/0.png", "unseen/red/copy.png")
    model = train(validation="unseen")
    assert "since unseen has them too: colours/red/0.png" in caplog.text
    Path("colours/red/0.png").unlink()
    assert model == train(validation="unseen") and "on 14 photos" in model.description


def test_patience_is_idle_where_no_photo_can_be_held_out(caplog):
    lb.train(BASE, "unseen", epochs=4, patience=1, progress=False, history=(history := []))
    assert len(history) == 4 and "none is held out" in caplog.text


def test_layers_that_lack_weights_are_trained_with_the_head_and_the_rest_are_kept():
    source = BASE.with_layers({"norm": conv(6, 1)})
    model = train(source)
    assert model["conv"] == BASE["conv"] and model["norm"] != source.initialized()["norm"]
    assert model.description.startswith("base with a new last layer and norm, which alone were")


def test_random_features_do_not_set_the_scale_of_those_that_are_trained():
    # Until it has seen a batch, this normalisation passes on features that barely vary.
    source = L.PipelineNetwork(
        layers=[conv(6, 3, alpha=1e-4), BODY[1], POOL, FC], preprocessing=STEPS
    )
    train(source, history=(history := []))
    assert max(epoch.loss for epoch in history) < np.log(3) * 1.01


def test_a_model_that_is_tuned_again_names_its_source_once():
    assert train(train(epochs=1), epochs=1).source == "Fine-tuned from there"


def test_a_model_that_cannot_be_written_is_refused_before_it_is_trained():
    class Unregistered(lb.Layer):
        def lower(self, scope, x):
            return x

    with pytest.raises(lb.LayerbookError, match=r"^out\.json: Unregistered could not be loaded"):
        train(BASE.with_layers({"norm": Unregistered()}), output="out.json", history=(epochs := []))
    assert not epochs and not [*Path().glob(".*")]


def test_int8_weights_take_a_new_head_and_are_refused_whole_epochs_at_once():
    weight = np.int8(100 * BASE["conv.weight"])
    narrow = BASE["conv"].replace(weight=weight, weight_scale=np.full(6, 0.01, np.float32))
    source = BASE.with_layers({"conv": narrow})
    assert train(source, epochs=1)["conv"] == narrow
    with pytest.raises(lb.WeightsError, match="stored as int8"):
        train(source, whole_epochs=1, history=(epochs := []))
    assert not epochs


def test_a_checkpoint_goes_on_where_the_features_differ_in_their_last_bits(monkeypatch):
    expected, of = train(checkpoint="state"), heads.Scaling.of
    monkeypatch.setattr(heads.Scaling, "of", lambda rows: of(x * (1 + 1e-6) for x in rows))
    assert train(checkpoint="state") == expected
    assert train(checkpoint="state", whole_epochs=1)["conv"] != BASE["conv"]


def test_a_config_has_paths_of_its_own_and_flags_take_its_place(command):
    Path("jobs").mkdir()
    fields = {"model": "../base.json", "folder": "../colours", "output": "out.json", "epochs": 9}
    Path("jobs/job.json").write_text(json.dumps(fields | {"validation": "../unseen"}))
    assert "15 photos in 3 classes" in command("check", "jobs/job.json")[1]
    assert command("train", "jobs/job.json", "--epochs", 2, "--batch-size", 4)[0] == 0
    expected = train(epochs=2, validation="unseen")
    assert lb.load("jobs/out.json").parameters() == expected.parameters()
    assert "whole_epochs" in command("schema", "train")[1]


def test_the_best_epoch_of_either_stage_is_kept_and_scores_as_was_said():
    paint("unseen/blue/1.png", LABELS.index("red"), level=250)  # so that growing sure costs
    history = lb.History()
    model = train(
        validation="unseen", epochs=8, whole_epochs=2, learning_rate=0.01, history=history
    )
    assert len(history) == 10 and history.best.number < 8 and "alone" in model.description
    files = sorted(Path("unseen").glob("*/*.png"))
    classes = np.array([model.labels.index(file.parent.name) for file in files])
    losses = L.LossLayer(mode="CrossEntropy")(model(preprocess(model, files)), classes)
    assert losses.mean() == pytest.approx(history.best.validation_loss, rel=1e-4)


def test_the_whole_model_is_trained_on_request_but_for_its_normalisation():
    model = train(epochs=1, whole_epochs=2)
    assert model["conv"] != BASE["conv"] and model["norm"] == BASE["norm"]
    assert "fine-tuned throughout" in model.description


def test_a_stopped_job_goes_on_to_the_same_bits(monkeypatch):
    options = {"epochs": 2, "whole_epochs": 2, "history": (history := [])}
    expected, epochs, learn = train(**options), history.copy(), lb.Trainer.learn
    monkeypatch.setattr(loop, "SAVE_EVERY", 0)
    for _ in range(2):
        left = iter(range(4))

        def stopping(trainer, batch, left=left):
            if next(left, None) is None:
                raise KeyboardInterrupt
            return learn(trainer, batch)

        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(lb.Trainer, "learn", stopping)
            train(checkpoint="state", **options)
    assert train(checkpoint="state", **options) == expected and history == epochs
    with pytest.raises(lb.LayerbookError, match="differs in its data"):
        train(checkpoint="state", flip=False, **options)


TOKENS = [L.ReshapeLayer(shape=(0, 6, 16)), L.TransposeLayer(axes=(0, 2, 1))]
NHWC = {"input_shape": (6, 6, 3), "preprocessing": None}
SOURCES = {
    "flattening head": (network(*BODY, FC), {}, "conv norm fc"),
    "convolutional head": (network(*BODY, conv(5, 1, name="out"), POOL), {}, "conv norm pool out"),
    "embedding": (network(*BODY, POOL, FC, task="Embed"), {}, "conv norm pool fc classifier"),
    "map": (network(*BODY), {}, "conv norm pool classifier"),
    "tokens": (network(*BODY, *TOKENS), {}, "conv norm 2 3 pool classifier"),
    "inner features": (BASE, {"features": "conv"}, "conv pool classifier"),
    "graph": (
        network(*BODY, POOL, FC, kind=L.DAGNetwork, outputs=["fc", "pool"]),
        {},
        "conv norm pool fc",
    ),
    "channels last": (
        network(L.TransposeLayer(axes=(0, 3, 1, 2)), *BODY, FC, **NHWC),
        {},
        "0 conv norm fc",
    ),
    "no weights": (
        L.PipelineNetwork(layers=[*BODY, POOL, FC], preprocessing=STEPS),
        {},
        "conv norm pool fc",
    ),
    "half": (BASE.replace(precision="Half"), {}, "conv norm pool fc"),
}


@pytest.mark.parametrize(("source", "settings", "names"), SOURCES.values(), ids=SOURCES)
def test_the_head_goes_where_the_model_calls_for(source, settings, names):
    model = train(source, output="out.json", **settings)
    assert [name for name, _ in model.children()] == names.split()
    assert lb.evaluate("out.json", "unseen").accuracy == 1


def test_an_onnx_file_with_a_batch_of_one_is_trained_and_written():
    signature = L.Signature(inputs=[L.Port(name="pixels", shape=(1, 3, 6, 6))])
    lb.save(BASE.replace(signature=signature), "base.onnx")
    train("base.onnx", output="out.onnx")
    assert lb.evaluate("out.onnx", "unseen").accuracy == 1


def test_copies_stay_on_one_side_of_the_split():
    made = [photos.Photo(None, label, digest // 2) for label in (0, 1) for digest in range(20)]
    for seed in range(5):
        learnt, held = photos.split([*made, photos.Photo(None, 2, 99)], 0.2, seed)
        assert [photo.label for photo in held] == [0] * 4 + [1] * 4 and len(learnt) == 33
        assert not {(p.label, p.digest) for p in held} & {(p.label, p.digest) for p in learnt}


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
def test_flips_and_crops_are_of_the_upright_photo(dtype, monkeypatch):
    ramp = np.linspace(0, np.iinfo(dtype).max, 60).astype(dtype)[:, None].repeat(60, 1)
    exif = Image.Exif()
    exif[274] = 8  # upright, it is dark on the left
    Image.fromarray(ramp).save("colours/red/0.png", exif=exif)
    job = Tuning(None, model=BASE, folder="colours")
    reader, file = photos.Reader(job.form, 10**6, 1), job.classes["red"][0]
    plain, draws = reader.plain(file), np.array([0, 0, 0, 0, 0.1, 0.1])
    assert (np.diff(plain, axis=2) > 0).all()
    np.testing.assert_allclose(reader.varied(file, draws, True, False), plain[..., ::-1], atol=0.01)
    part = reader.varied(file, draws, False, True)
    np.testing.assert_allclose(part, 0.71 * plain, atol=0.04)
    if dtype == np.uint8:  # so large a photo is kept small, and is not decoded again
        monkeypatch.delattr(images, "decode")
        np.testing.assert_array_equal(reader.varied(file, draws, False, True), part)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("base.json colours", "name the file to write"),
        ("base.json -o out.json", "this is a model, not a train config; name the folder"),
        ("resnet18 -o out.json", "name the folder after resnet18"),
        ("base.json colours/red -o out.json", "needs a subfolder for each class"),
        ("base.json splits -o out.json", "has the splits train, val, not classes"),
        ("base.json splits/val -o out.json", "needs two classes or more"),
        ("base.json splits/train -o out.json", "no photo could be read in b"),
        ("base.json colours -o out.pt", ".json or .onnx"),
        ("base.json colours -o no/out.json", "a folder that can be written to"),
        ("base.json colours -o out.json --curves c.pdf", ".png or .svg"),
        ("base.json colours -o out.json --validation 20", "a share from 0 and below 1"),
        ("base.json colours -o out.json --validation splits/val", "colours has no class a"),
        ("base.json colours -o out.json --validation colours", "has every photo of blue, green"),
        ("base.json colours -o out.json --whole-learning-rate 1", "there are none"),
        ("base.json colours -o out.json --epochs 0", "nothing would be trained"),
        ("base.json colours -o out.json --features nrom", "did you mean norm"),
        ("table.json colours -o out.json", "takes one image"),
    ],
)
def test_mistakes_are_named_before_anything_is_trained(command, words, message):
    paint("splits/train/a/0.png"), paint("splits/val/a/0.png"), paint("splits/train/b/0.png")
    Path("splits/train/b/0.png").write_text("")
    lb.save(FC.replace(input_shape=(4,)), "table.json")
    status, _, errors = command("train", *words.split())
    assert status == 2 and message in errors and "epoch 1" not in errors
