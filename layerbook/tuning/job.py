"""`train`: a job that gives a model a new head, and trains it on a folder of photos."""

import logging
import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from layerbook import devices
from layerbook import layers as L
from layerbook.engines.cores import cores, within_quota
from layerbook.errors import LayerbookError, listing, suggestion
from layerbook.inference.files import Input, shown
from layerbook.inference.labelled import class_folders
from layerbook.layers import tasks
from layerbook.layers.image_input import ImageInput
from layerbook.layers.networks import Network, stated_for_input
from layerbook.layers.tree import Tree
from layerbook.serialization import files, load, save
from layerbook.text import counted, printable
from layerbook.training import Epoch, History, Trainer, checkpoints, curves
from layerbook.training.loop import Run, progress_bar
from layerbook.tuning import heads, photos
from layerbook.tuning.config import TrainConfig, resolved
from layerbook.tuning.photos import Batches, Photo

_MOST_DECODERS = 8  # each may hold a whole photo
_SCALING_PHOTOS = 64  # are enough to find the features' mean and spread
_USUAL_SIZE = {"resize": 256, "crop": 224}
_SPLITS = {"train", "training", "val", "valid", "validation", "test", "testing"}


def train(
    model: L.Layer | str | os.PathLike[str] | None = None,
    folder: str | os.PathLike[str] | None = None,
    output: str | os.PathLike[str] | None = None,
    *,
    config: str | os.PathLike[str] | None = None,
    history: list[Epoch] | None = None,
    progress: bool = True,
    **settings: Any,
) -> L.Layer:
    """A classifier for a folder that has a subfolder of photos for each class.

    `settings` are the fields of a TrainConfig, and take the place of those in the file `config`.
    Photos that cannot be read are logged and skipped. `history` is as for `fit`.
    """
    given = {"model": model, "folder": folder, "output": output}
    job = Tuning(config, **{name: x for name, x in given.items() if x is not None}, **settings)
    try:
        return job.run(lambda line: print(line, file=sys.stderr) if progress else None, progress)
    finally:
        if history is not None:
            history[:] = job.history


class Tuning:
    """Making one finds every mistake that shows without reading a photo, and writes nothing."""

    def __init__(self, file: str | os.PathLike[str] | None, /, **settings: Any) -> None:
        model = settings.get("model")
        if isinstance(model, L.Layer):
            settings["model"] = model.name or "a model"
        self.config = config = resolved(file, settings)
        self.history, self._stage = History(), ""
        self.best: Epoch | None = None
        if not (config.epochs or config.whole_epochs):
            raise LayerbookError("epochs and whole_epochs are both 0, so nothing would be trained")
        if config.patience and not config.validation:
            raise LayerbookError("patience needs photos that are held out, and validation is 0")
        if config.whole_learning_rate and not config.whole_epochs:
            raise LayerbookError("whole_learning_rate is for whole_epochs, and there are none")
        _check_outputs(config)
        self.classes = _classes(config.folder)
        self.labels = tuple(self.classes)
        self.others = self._validation_classes()
        self.source = model if isinstance(model, L.Layer) else load(config.model)
        self.form, self.notes = _image_input(self.source, config)
        steps = self.form.steps
        sample = steps.sample_shape(*steps.size or ())
        backbone = heads.backbone_of(self.source, sample, config.features, steps.layout == "NHWC")
        tree = Tree(backbone.model)
        missing = tree.missing()
        self.is_untrained = bool(missing) and not tree.tensors()
        # Layers that lack weights among others that have them are as new as the head.
        holders = dict.fromkeys(tree.holders[key] for key in missing)
        self.blank = [path for path in holders if path not in tree.frozen]
        self.has_frozen = not tree.frozen.isdisjoint(tree.holders.values())
        self.backbone = backbone._replace(model=backbone.model.initialized(config.seed, sample))

    def _validation_classes(self) -> dict[str, list[Input]]:
        if not isinstance(folder := self.config.validation, str):
            return {}
        for name in (found := class_folders(folder)):
            if name not in self.classes:
                hint = suggestion(name, self.classes)
                raise LayerbookError(f"{folder}: {self.config.folder} has no class {name}{hint}")
        return found

    def run(self, say: Callable[[str], object], shows_bar: bool) -> L.Layer:
        """Train, and write what was asked for. `say` is given each line of the job's report."""
        config, backbone = self.config, self.backbone
        devices.engines(config.device, config.threads)  # a wrong one shows before photos are read
        if config.checkpoint:
            checkpoints.file_in(config.checkpoint)
        notes = [*photos.passed_over(config.folder, self.classes)]
        if isinstance(config.validation, str):
            notes += photos.passed_over(config.validation, self.others)
        for note in *notes, *self.notes:
            _warn(note)
        threads = min(config.threads or within_quota(cores()), _MOST_DECODERS)
        reader = photos.Reader(self.form, config.max_pixels, threads)
        learnt, held = self._split(reader, shows_bar)
        say(
            f"{counted(len(learnt), 'photo')} to learn from and {len(held):,} held out, in "
            f"{len(self.labels):,} classes: {printable(listing(self.labels, 8))}"
        )
        data = Batches(reader, learnt, config.batch_size, config.seed, config.flip, config.crop)
        validation = Batches(reader, held, config.batch_size) if held else None
        scaling = self._scaling(Batches(reader, learnt, 1, config.seed))
        model: L.Layer = scaling.with_head(backbone, len(self.labels))
        for stage, _, rate in self._stages():  # a later stage's refusal would cost the first
            self._trainer(self._prepared(model, stage), 1, rate)
        if config.output:
            _check_saving(scaling.folded(backbone, model), config.output)
        patience = config.patience if held else None
        for stage, epochs, rate in self._stages():
            what = _STAGES[stage].format(head=printable(listing([*self.blank, backbone.head])))
            say(f"training {what}, at a learning rate of {rate:g}")
            trainer = self._trainer(self._prepared(model, stage), epochs * (data.steps or 1), rate)
            run = Run(trainer, data, validation, epochs, patience, keeps_best=bool(held))
            model = self._better(model, stage, run, say, shows_bar)
        trained = self._described(scaling.folded(backbone, model), len(learnt), len(held))
        say(f"kept {self.best}")
        if config.output:
            save(trained, config.output)
        if config.curves:
            self.history.draw(config.curves)
        return trained

    def _split(self, reader: photos.Reader, shows_bar: bool) -> tuple[list[Photo], list[Photo]]:
        def skip(file: Input, why: str) -> None:
            _warn(f"skipped {file.name}: {why}")

        def read(classes: Mapping[str, Sequence[Input]]) -> Iterator[Photo]:
            numbers = {name: i for i, name in enumerate(self.labels)}
            numbered = {numbers[name]: some for name, some in classes.items()}
            for photo in photos.readable(reader, numbered, skip):
                show(advance=1)
                yield from filter(None, [photo])

        total = sum(map(len, [*self.classes.values(), *self.others.values()]))
        with progress_bar(shows_bar, "reading photos", total) as show:
            found, others = list(read(self.classes)), list(read(self.others))
        self._require_each_class(found, "no photo could be read in")
        if self.others and not others:
            raise LayerbookError(f"no photo could be read in {self.config.validation}")
        if twice := photos.in_several_classes(found):
            names = [" = ".join(photo.file.name for photo in same) for same in twice]
            _warn(f"the same photo is in several classes: {listing(names, 3)}")
        if isinstance(share := self.config.validation, str):
            # It would flatter the accuracy, and favour the epoch that has learnt it by heart.
            digests = {photo.digest for photo in others}
            learnt = [photo for photo in found if photo.digest not in digests]
            self._require_each_class(learnt, f"{share} is held out, and has every photo of")
            if shared := [photo.file.name for photo in found if photo.digest in digests]:
                _warn(f"not learnt from, since {share} has them too: {listing(shared, 3)}")
            return learnt, others
        learnt, held = photos.split(found, share, self.config.seed)
        if share and not held:
            _warn("no class has a photo to spare, so none is held out and the last epoch is kept")
        return learnt, held

    def _require_each_class(self, some: Sequence[Photo], problem: str) -> None:
        present = {photo.label for photo in some}
        if empty := [name for i, name in enumerate(self.labels) if i not in present]:
            raise LayerbookError(f"{problem} {listing(empty)}")

    def _scaling(self, samples: Batches) -> heads.Scaling:
        """A checkpoint keeps it, since another device or processor would find other last bits."""
        config, model = self.config, self.backbone.model
        if self.blank:  # random features say nothing of what training will make of them
            return heads.Scaling.none(self.backbone.size)
        folder = config.checkpoint and Path(config.checkpoint, "scaling")
        identity = {}
        if folder:
            identity = {"model": checkpoints.digest_of_model(model), "photos": samples.digest()}
            identity["seed"] = str(config.seed)
            if saved := checkpoints.read(folder, identity):
                return heads.Scaling(saved.arrays["scaling"]["mean"], saved.progress["spread"])
        features = model.compile(config.device, config.threads)
        batches = islice(samples.epoch(0), _SCALING_PHOTOS)
        mean, spread = scaling = heads.Scaling.of(features(*batch.inputs) for batch in batches)
        if folder:
            arrays = {"scaling": {"mean": mean}}
            checkpoints.write(
                folder, checkpoints.Snapshot(identity, {"spread": spread}, arrays, None)
            )
        return scaling

    def _stages(self) -> list[tuple[str, int, float]]:
        """Each one's name, epochs and learning rate."""
        config = self.config
        if self.is_untrained:  # a head would learn little from random features
            return [("scratch", config.epochs + config.whole_epochs, config.learning_rate)]
        head = "head", config.epochs, config.learning_rate
        stages = [head] if config.epochs else []
        if config.whole_epochs:
            rate = config.whole_learning_rate or _gentle_rate(self.backbone.model)
            stages.append(("whole", config.whole_epochs, rate))
        return stages

    def _prepared(self, trained: L.Layer, stage: str) -> L.Layer:
        """The model with the layers frozen that a stage leaves as they are."""
        if stage == "head":
            return trained.freeze().unfreeze(*self.blank, self.backbone.head)
        # A few photos at a time give worse statistics than those which the model came with.
        layers = Tree(trained).layers.items()
        norms = [path for path, x in layers if isinstance(x, L.BatchNormalizationLayer)]
        model = trained.unfreeze(self.backbone.head)
        return model.freeze(*norms) if stage == "whole" else model

    def _trainer(self, model: L.Layer, steps: int, rate: float) -> Trainer[L.Layer]:
        config = self.config
        return Trainer(
            model,
            loss="CrossEntropy",
            learning_rate=rate,
            schedule="Cosine",
            steps=steps,
            warmup=steps // 10,
            seed=config.seed,
            device=config.device,
            threads=config.threads,
        )

    def _better(
        self, model: L.Layer, stage: str, run: Run[L.Layer], say: Callable[[str], object], bar: bool
    ) -> L.Layer:
        """Run a stage. Gives the model with its weights, unless an earlier epoch's were better."""
        before = len(self.history)

        def note(epoch: Epoch) -> None:
            self.history.append(epoch._replace(number=before + epoch.number))
            say(str(self.history[-1]))

        if self.config.checkpoint:
            run.keep_in(Path(self.config.checkpoint, stage), {})
        for epoch in run.history:
            note(epoch)
        trained = run.finished(None, bar, note)
        self.best = self.history.best or self.history[-1]
        if self.best.number <= before:
            return model
        self._stage = stage
        return model.with_parameters(trained.parameters())

    def _described(self, model: Network, learnt: int, held: int) -> Network:
        config, source, best = self.config, self.source, self.best
        assert best is not None
        origin = shown(source.name or Path(config.model).stem)
        folder = shown(Path(os.path.abspath(os.path.expanduser(config.folder))).name)
        how = _DONE[self._stage].format(origin=origin)
        if self._stage == "head" and self.blank:
            how = _DONE["blank"].format(origin=origin, layers=listing(self.blank))
        elif self._stage != "head" and self.has_frozen:
            how += " but for its frozen layers,"
        text = (
            f"{how} on {counted(learnt, 'photo')} in {len(self.labels):,} classes, from {folder}."
        )
        if best.validation_accuracy is not None:
            right = round(best.validation_accuracy * held)
            text += f" It got {right:,} of {held:,} held-out photos right, which chose its epoch."
        if getattr(source, "description", None) and not self.is_untrained:
            text += f" Of {origin}: {source.description}"  # type: ignore[attr-defined]
        verb = "Built" if self.is_untrained else "Fine-tuned"
        return model.replace(
            name=shown(Path(config.output).stem) if config.output else f"{origin}-{folder}",
            description=text,
            source=model.source and f"{verb} from {model.source.removeprefix(f'{verb} from ')}",
            task=tasks.Classify(),
            scores="Logits",
            labels=self.labels,
            preprocessing=L.Preprocessing(**self.form.steps.model_dump(exclude_defaults=True)),
        )


_STAGES = {
    "head": "the new head, {head}",
    "whole": "the whole model",
    "scratch": "the whole model from random weights, since it has none",
}
_DONE = {
    "head": "{origin} with a new last layer, which alone was trained",
    "blank": "{origin} with a new last layer and {layers}, which alone were trained",
    "whole": "{origin} with a new last layer, fine-tuned throughout",
    "scratch": "The layers of {origin}, trained from random weights",
}


def _gentle_rate(model: L.Layer) -> float:
    """Adam moves each weight by about its rate, and the zoo's weights differ 15-fold in size.

    A rate that barely changes resnet18 (0.245) undoes what mobilenetv3-small (0.034) has learnt.
    """
    matrices = [x.array for x in model.parameters().values() if x.ndim > 1 and x.size]
    sizes = [np.sqrt(np.square(x, dtype=np.float64).mean()) for x in matrices]
    return float(f"{np.median(sizes or [1]) / 1000:.1g}") or 0.001


def _check_outputs(config: TrainConfig) -> None:
    """Before training, so that no result is lost for want of a place."""
    if config.output:
        with files.naming(config.output):
            files.check_destination(config.output)
    if config.curves:
        curves.check_destination(config.curves)
    for name in filter(None, (config.output, config.curves)):
        path = Path(name).expanduser()
        if not path.parent.is_dir() or path.is_dir() or not os.access(path.parent, os.W_OK):
            raise LayerbookError(f"{name}: needs to be a file in a folder that can be written to")
        if path.exists() and path.stat().st_size and not config.overwrite:
            raise LayerbookError(f"{name} exists; use --overwrite to replace it")


def _check_saving(model: L.Layer, output: str) -> None:
    """A rehearsal, since a layer that cannot be written would otherwise cost the whole run."""
    path = Path(output).expanduser()
    with TemporaryDirectory(prefix=".layerbook-", dir=path.parent) as folder:
        try:
            save(model, trial := Path(folder, path.name))
        except LayerbookError as error:
            raise LayerbookError(str(error).replace(str(trial), output)) from None


def _warn(line: str) -> None:
    logging.getLogger("layerbook").warning(printable(line))


def _classes(folder: str) -> dict[str, list[Input]]:
    classes = class_folders(folder)
    names = {name.lower(): name for name in classes}
    if names.keys() <= _SPLITS and (own := names.get("train") or names.get("training")):
        raise LayerbookError(
            f"{folder} has the splits {listing([*classes])}, not classes; train on "
            f"{os.path.join(folder, own)}, and give another of them as validation"
        )
    if len(classes) < 2:
        raise LayerbookError(
            f"{folder} needs two classes or more, and has only {listing([*classes])}"
        )
    return classes


def _image_input(model: L.Layer, config: TrainConfig) -> tuple[ImageInput, list[str]]:
    """How photos become samples of one size, and notes on what the model left open."""
    ports = model.input_ports()
    is_other = any(stated_for_input(model, field) for field in ("tokenizer", "audio", "columns"))
    if is_other or ports[1:] or (ports and len(ports[0].shape or ()) not in (3, 4)):
        takes = listing([f"{port.name} {port.shape}" for port in ports]) or "something else"
        raise LayerbookError(
            f"train needs a model that takes one image, and this takes {takes}; lb.fit trains any"
        )
    form = ImageInput.of(model, config.preprocessing)
    notes = form.notes()
    if not (steps := form.steps).size:
        side = steps.resize or steps.longest
        size = {"resize": side, "longest": None, "crop": side} if side else _USUAL_SIZE
        form = form._replace(steps=steps.replace(**size))
        notes.append(
            f"a batch needs photos of one size, so their middle {size['crop']} pixels are used"
        )
    form.check()
    return form, notes
