"""`fit`: a user's data and settings, made into a run."""

import os
from collections.abc import Callable, Iterator
from copy import deepcopy
from typing import Annotated, Any

from pydantic import Field

from layerbook.errors import LayerbookError
from layerbook.layers.fields import Count, Record
from layerbook.layers.problems import validated
from layerbook.training.batches import Samples, Source, Stream, as_batch
from layerbook.training.history import Epoch
from layerbook.training.loop import Run, of_validation
from layerbook.training.optimizers import Optimizer, Schedule
from layerbook.training.trainer import Model, Trainer, require_layer


class _Settings(Record):
    epochs: Count | None
    batch_size: Count
    steps_per_epoch: Count | None
    shuffle: bool
    patience: Count | None
    keep_best: bool | None
    seed: Annotated[int, Field(ge=0)]


def fit(
    model: Model,
    inputs: Any,
    targets: Any = None,
    *,
    loss: Any = None,
    loss_weights: Any = None,
    epochs: int | None = None,
    batch_size: int = 32,
    steps_per_epoch: int | None = None,
    shuffle: bool = True,
    optimizer: str = "Adam",
    learning_rate: float | None = None,
    momentum: float = 0.9,
    weight_decay: float = 0.0,
    schedule: str | Schedule = "Constant",
    warmup: int = 0,
    clip_norm: float | None = None,
    validation: Any = None,
    patience: int | None = None,
    keep_best: bool | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    history: list[Epoch] | None = None,
    seed: int = 0,
    device: str | None = None,
    threads: int | None = None,
    progress: bool = True,
    on_epoch: Callable[[int, float], object] | None = None,
) -> Model:
    """A trained copy of a model. Missing weights are initialized first.

    `inputs` and `targets` are each an array of samples, or several in a tuple or in a dict by name.
    Without `targets`, `inputs` is an iterable of (inputs, targets) batches, or a function from an
    epoch's number to one. `validation` is a pair (inputs, targets), or batches in the same way.

    `loss` is a mode of LossLayer, or one for each target, or a layer from the model's outputs and
    the targets to a loss for each sample. By default it is cross-entropy for class indices and
    one-hot rows, binary cross-entropy for other yes/no targets, and mean square otherwise. The
    copy says what its outputs have been trained to mean.

    `learning_rate` is 0.001 for Adam and 0.01 for SGD by default, and `weight_decay` is decoupled
    from the gradient. `schedule` is Constant, Cosine, Linear, or a function from a step's number to
    a factor on the rate, which also rises evenly over the first `warmup` steps.

    With `patience`, training stops after so many epochs without a lower validation loss, and gives
    the best epoch's model. With a `checkpoint` folder, the same call goes on from where it was
    stopped. `history` is a list, such as a History, that gets each epoch's figures, and `on_epoch`
    is given each epoch's number and mean loss.
    """
    given = dict(locals())
    require_layer(model)
    settings = validated(_Settings, {name: given[name] for name in _Settings.model_fields})
    keeps_best = bool(patience) if keep_best is None else keep_best
    if validation is None and (patience or keeps_best):
        raise LayerbookError(f"{'patience' if patience else 'keep_best'} needs validation data")
    if history is not None and not isinstance(history, list):
        raise LayerbookError(
            f"history needs a list to fill, as lb.History() is; got {history!r:.40}"
        )
    if not (on_epoch is None or callable(on_epoch)):
        raise LayerbookError(f"on_epoch needs a function, got {on_epoch!r:.40}")
    data, epochs = _training_data(model, inputs, targets, settings)
    names = {*Optimizer.model_fields, "loss", "loss_weights", "device", "threads"} - {"steps"}
    steps = epochs * data.steps if data.steps else None
    trainer = Trainer(model, steps=steps, **{name: given[name] for name in names})
    held_out = _validation_data(model, validation, settings)
    if isinstance(data, Samples):  # all the targets have their say in the choice of the loss
        trainer.begin(data.data, settings.batch_size)
        if isinstance(held_out, Samples):
            with of_validation():  # now, or a mistake would cost the first epoch
                trainer.check(held_out.data)
                trainer.score(held_out.first())
    run = Run(trainer, data, held_out, epochs, settings.patience, keeps_best)
    if checkpoint is not None:
        order = settings.model_dump(include={"batch_size", "steps_per_epoch", "shuffle"})
        run.keep_in(checkpoint, order)
    return run.finished(history, progress, on_epoch and (lambda e: on_epoch(e.number, e.loss)))


def _training_data(
    model: Any, inputs: Any, targets: Any, settings: _Settings
) -> tuple[Source, int]:
    """The data, and the number of epochs."""
    if targets is not None:
        if settings.steps_per_epoch:
            raise LayerbookError("steps_per_epoch is for an iterable of batches, not for arrays")
        seed = settings.seed if settings.shuffle else None
        batch = as_batch(model, inputs, targets)
        return Samples(batch, settings.batch_size, seed), settings.epochs or 10
    stream = Stream(model, inputs, settings.steps_per_epoch, "fit")
    is_one_epoch = stream.runs_once and not settings.steps_per_epoch
    if is_one_epoch and (settings.epochs or 1) > 1:
        raise LayerbookError(
            f"an iterator can be read only once, which is not enough for {settings.epochs} epochs. "
            "Give a list, or a function from an epoch's number to its batches, or steps_per_epoch"
        )
    return stream, settings.epochs or (1 if is_one_epoch else 10)


def _validation_data(model: Any, given: Any, settings: _Settings) -> Source | None:
    if given is None:
        return None
    is_pair = isinstance(given, tuple | list) and len(given) == 2
    if is_pair and (isinstance(given, tuple) or hasattr(given[0], "shape")):
        with of_validation():
            return Samples(as_batch(model, *given), settings.batch_size, None)
    if isinstance(given, Iterator):
        # It could be read for only one epoch, so its batches are kept: as copies, since a
        # generator may fill the same arrays each time.
        given = [*map(deepcopy, given)]
    return Stream(model, given, None, "validation")
