"""The loop over epochs: validation, early stopping, checkpoints and the progress bar."""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Generic

from layerbook.errors import LayerbookError
from layerbook.ops.graph import Array
from layerbook.training import checkpoints
from layerbook.training.batches import Source
from layerbook.training.history import Epoch, History
from layerbook.training.trainer import Model, Score, Trainer

SAVE_EVERY = 60.0  # seconds within an epoch, at whose end there is always a checkpoint


@dataclass
class _Tally:
    """How far the present epoch has come."""

    batches: int = 0
    samples: int = 0
    loss: float = 0.0  # summed over the samples


@dataclass
class Run(Generic[Model]):
    trainer: Trainer[Model]
    data: Source
    validation: Source | None
    epochs: int
    patience: int | None
    keeps_best: bool
    history: History = field(default_factory=History)
    _tally: _Tally = field(default_factory=_Tally)
    _best: dict[str, Array] = field(default_factory=dict)  # the best epoch's weights
    _folder: str | os.PathLike[str] | None = None

    def keep_in(self, folder: str | os.PathLike[str], settings: dict[str, Any]) -> None:
        """Save checkpoints in a folder, and go on from the one that is there."""
        self._folder = folder
        self._identity = settings | self.trainer.identity() | {
            "kind": "fit",
            "keep_best": self.keeps_best,
            "data": (self.data.steps, self.data.digest()),
            "validation": self.validation and (self.validation.steps, self.validation.digest()),
        }  # fmt: skip
        if snapshot := checkpoints.read(folder, self._identity):
            self.history[:] = (Epoch(*epoch) for epoch in snapshot.progress["history"])
            self._tally, self._best = _Tally(**snapshot.progress["tally"]), snapshot.arrays["best"]
            if (begun := len(self.history) + bool(self._tally.batches)) > self.epochs:
                raise LayerbookError(
                    f"{os.fspath(folder)}: this checkpoint has reached epoch {begun}, and "
                    f"epochs is {self.epochs}; ask for more, or start afresh in another folder"
                )
            self.trainer.resume(snapshot)

    def _save(self) -> None:
        if self._folder is not None:
            _, progress, arrays, first = self.trainer.snapshot()
            progress |= {"history": self.history, "tally": vars(self._tally)}
            arrays["best"] = self._best
            snapshot = checkpoints.Snapshot(self._identity, progress, arrays, first)
            checkpoints.write(self._folder, snapshot)
        self._saved_at = time.monotonic()

    def finished(
        self,
        history: list[Epoch] | None,
        progress: bool,
        on_epoch: Callable[[Epoch], object] | None,
    ) -> Model:
        """Train, and give the model. `history` is kept up to date meanwhile."""
        history = [] if history is None else history
        history[:], self._saved_at = self.history, time.monotonic()
        total = self.data.steps and self.epochs * self.data.steps
        with progress_bar(progress, "training", total, self.trainer.steps_done) as show:
            while len(self.history) < self.epochs and not self._has_stalled():
                history.append(epoch := self._epoch(show))
                show(description=str(epoch))
                if on_epoch:
                    on_epoch(epoch)
        if self.keeps_best and self.history.best is None:
            raise LayerbookError("no validation loss was finite; look for NaN in those data")
        return self.trainer.model_with(self._best) if self.keeps_best else self.trainer.model

    def _has_stalled(self) -> bool:
        if not self.patience:
            return False
        best = self.history.best
        return len(self.history) - (best.number if best else 0) >= self.patience

    def _epoch(self, show: Callable[..., None]) -> Epoch:
        trainer, tally, number = self.trainer, self._tally, len(self.history) + 1
        for batch in self.data.epoch(number, tally.batches):
            tally.loss += trainer.learn(batch) * batch.size
            tally.batches, tally.samples = tally.batches + 1, tally.samples + batch.size
            show(advance=1)
            if time.monotonic() - self._saved_at >= SAVE_EVERY:
                self._save()
        loss, accuracy = (
            self._validated(self.validation, number) if self.validation else (None, None)
        )
        rate = trainer.rate_at(trainer.steps_done - 1)
        self.history.append(
            epoch := Epoch(number, tally.loss / tally.samples, loss, accuracy, rate)
        )
        if self.keeps_best and self.history.best is epoch:
            self._best = trainer.weights()
        self._tally = _Tally()
        self._save()
        return epoch

    def _validated(self, data: Source, number: int) -> Score:
        loss, right, samples, accuracy = 0.0, 0.0, 0, None
        for batch in data.epoch(number):
            with of_validation():
                mean, accuracy = self.trainer.score(batch)
            loss, right = loss + mean * batch.size, right + (accuracy or 0) * batch.size
            samples += batch.size
        return Score(loss / samples, None if accuracy is None else right / samples)


@contextmanager
def of_validation() -> Iterator[None]:
    """Says which data an error is about."""
    try:
        yield
    except LayerbookError as error:
        raise type(error)(f"validation: {error}") from None


@contextmanager
def progress_bar(
    wanted: bool, title: str, total: int | None, done: int = 0
) -> Iterator[Callable[..., None]]:
    """A function that updates a progress bar, which only a terminal gets."""
    from rich.console import Console
    from rich.progress import Progress

    if not (wanted and (console := Console(stderr=True)).is_terminal):
        yield lambda **_: None
        return
    with Progress(console=console) as bar:
        task = bar.add_task(title, total=total, completed=done)
        yield lambda **changes: bar.update(task, **changes)
