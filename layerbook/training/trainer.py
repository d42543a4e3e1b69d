"""Trainer: one step of training at a time, with all that must last from step to step."""

import os
from collections.abc import Mapping
from functools import partial
from math import isfinite
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from layerbook import devices
from layerbook.arrays import to_host
from layerbook.compiled import Prepared, prepare
from layerbook.errors import LayerbookError, ShapeError, WeightsError, listing
from layerbook.layers import Layer
from layerbook.layers.batching import Batching, with_free_batch
from layerbook.layers.problems import validated
from layerbook.layers.tree import Tree
from layerbook.ops.graph import Array
from layerbook.plans import PlanCache
from layerbook.program import Call
from layerbook.training import checkpoints
from layerbook.training.batches import Batch, as_batch
from layerbook.training.checkpoints import Snapshot
from layerbook.training.losses import MODEL, Losses, inner_key
from layerbook.training.optimizers import Optimizer, Schedule, weight_key
from layerbook.training.steps import Orders, StateProgram, StepProgram, filter_orders, restoring

Model = TypeVar("Model", bound=Layer)


class Score(NamedTuple):
    loss: float
    accuracy: float | None
    """For classes or yes/no answers: the share that are right."""


class _State(NamedTuple):
    """Replaced as a whole, so that Ctrl-C cannot leave half of a step."""

    steps: int
    arrays: dict[str, Any]
    """Weights, running statistics and the optimiser's moments, on the device."""


class Trainer(Generic[Model]):
    """Trains a copy of a model on the batches that `step` is given. The settings are `fit`'s.

    `steps` is the length of a Cosine or Linear schedule. Missing weights are initialized, and any
    default loss is chosen, at the first batch.
    """

    def __init__(
        self,
        model: Model,
        *,
        loss: Any = None,
        loss_weights: Any = None,
        optimizer: str = "Adam",
        learning_rate: float | None = None,
        momentum: float = 0.9,
        weight_decay: float = 0.0,
        schedule: str | Schedule = "Constant",
        warmup: int = 0,
        steps: int | None = None,
        clip_norm: float | None = None,
        seed: int = 0,
        device: str | None = None,
        threads: int | None = None,
    ) -> None:
        given = {name: value for name, value in locals().items() if name in Optimizer.model_fields}
        require_layer(model)
        self._function = schedule if callable(schedule) else None
        self.settings = validated(Optimizer, given | ({"schedule": None} if self._function else {}))
        if self.settings.decays and not steps:
            raise LayerbookError(
                f"the {self.settings.schedule} schedule needs its length: give Trainer steps, or "
                "give fit steps_per_epoch"
            )
        _check_not_quantized(Tree(model))
        self._given = self._model = model
        self._loss, self._loss_weights = loss, loss_weights
        self._engines = devices.engines(device, threads)
        self._state = _State(0, {})
        self._losses: Losses | None = None
        self._orders: Orders = {}
        self._first: Batch | None = None  # what the losses were chosen from, for a checkpoint
        self._digest, self._first_rate = "", self.learning_rate

    @property
    def steps_done(self) -> int:
        return self._state.steps

    @property
    def learning_rate(self) -> float:
        """The rate before the schedule and the warm-up scale it. It may be set between steps."""
        return self.settings.full_rate

    @learning_rate.setter
    def learning_rate(self, rate: float) -> None:
        self.settings = validated(Optimizer, dict(self.settings) | {"learning_rate": rate})

    def rate_at(self, step: int) -> float:
        """The learning rate of a step, counted from 0."""
        return self.learning_rate * self.settings.share(step, self._function)

    def step(self, inputs: Any, targets: Any) -> float:
        """Learn from one batch, and give its mean loss from before the update.

        A step that raises has changed nothing.
        """
        return self.learn(as_batch(self._model, inputs, targets))

    def evaluate(self, inputs: Any, targets: Any) -> Score:
        """The mean loss and the accuracy on one batch, in inference mode. Nothing is changed."""
        return self.score(as_batch(self._model, inputs, targets))

    @property
    def model(self) -> Model:
        """The model as it is now. Later steps do not change the one that is given."""
        return self.model_with(self.weights()) if self._losses else self._model

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write the weights and the optimiser's state. A crash leaves the old ones or the new."""
        checkpoints.write(folder, self.snapshot())

    def restore(self, folder: str | os.PathLike[str]) -> bool:
        """Go on from what a trainer of the same model and settings saved, if anything is there."""
        if snapshot := checkpoints.read(folder, self.identity()):
            self.resume(snapshot)
        return snapshot is not None

    # The rest is what `fit` uses.

    def begin(self, batch: Batch, size: int | None = None) -> None:
        """Get ready for data like these, `size` samples at a time."""
        shapes = [x.shape[1:] for x in batch.inputs]
        model = self._given.initialized(self.settings.seed, shapes)
        is_safe, fixed = Batching.of(model, shapes)
        size = min(size or batch.size, batch.size)
        if fixed and (size != fixed or batch.size % fixed):
            raise ShapeError(
                f"the model takes batches of exactly {fixed}, so it needs batch_size={fixed} and "
                f"whole batches of samples; got batch_size={size} and {batch.size} samples"
            )
        runnable = with_free_batch(model) if is_safe else model
        losses = Losses(runnable, batch, fixed or 1, self._loss, self._loss_weights)
        tree = Tree(losses.network)
        self._orders = orders = filter_orders(tree) if self._engines[0].transposes_filters else {}
        # Not methods, since a cycle would keep the device's memory until the next collection.
        lowerings = (
            partial(StepProgram, tree, orders, self.settings),
            partial(StateProgram, tree, orders, [tree.tap("loss"), tree.tap(MODEL)]),
        )
        self._learning, self._scoring = (
            PlanCache(partial(prepare, lower, self._engines), Prepared.memory)
            for lower in lowerings
        )
        self._model, self._losses = model, losses
        self._initial = {key: self._as_held(key, x.array) for key, x in tree.tensors().items()}

    def _as_held(self, key: str, array: Array) -> Array:
        order = self._orders.get(weight_key(key))
        return array.transpose(order) if order else array

    def _as_stored(self, key: str, array: Any) -> Array:
        """On the host, with its axes in the model's order."""
        order = self._orders.get(weight_key(key))
        return to_host(array).transpose(restoring(order)) if order else to_host(array)

    def check(self, batch: Batch) -> None:
        """Raise now if these targets would be refused later."""
        assert self._losses is not None
        self._losses.targets(batch)

    def _forward(self, batch: Batch, learns: bool) -> tuple[Prepared, list[Array], list[Any]]:
        if self._losses is None:
            self.begin(batch)
            self._first = checkpoints.without_samples(batch)
        assert self._losses is not None
        targets = self._losses.targets(batch)
        kinds = tuple((x.shape, x.dtype) for x in (*batch.inputs, *targets))
        call = Call(kinds, training=learns, gradients=learns, variable=True)
        prepared = (self._learning if learns else self._scoring)(call)
        program, (steps, held) = prepared.program, self._state
        arrays = [
            *batch.inputs,
            *targets,
            *program.random_inputs(self.settings.seed << 64 | steps + 1, {}),
            *(held[key] if key in held else self._initial[key] for key in program.variables),
        ]
        return prepared, targets, prepared.forward(prepared.adopted(arrays, program.graph.inputs))

    def learn(self, batch: Batch) -> float:
        done, held = self._state
        factors = self.settings.factors(self.rate_at(done), done + 1)
        prepared, _, results = self._forward(batch, True)
        program = prepared.program
        assert isinstance(program, StepProgram) and prepared.backward
        (losses,), statistics, saved = program.split(results)
        if not isfinite(loss := float(to_host(losses).mean(dtype=np.float64))):
            raise LayerbookError(
                f"the loss became {loss} at step {done + 1}; look for NaN or infinity in the "
                "data, or lower learning_rate"
            )
        values = program.backward.inputs[len(saved) :]
        state = [
            held[key] if key in held else self._initial.get(key, np.zeros(x.shape, x.dtype))
            for key, x in zip(program.reads, values[len(factors) :])
        ]
        given = prepared.adopted([*map(np.array, factors), *state], values)
        after = zip(program.writes, prepared.backward([*saved, *given]))
        self._state = _State(done + 1, held | statistics | dict(after))
        return loss

    def score(self, batch: Batch) -> Score:
        prepared, targets, results = self._forward(batch, False)
        losses, *outputs = map(to_host, prepared.program.split(results)[0])
        assert self._losses is not None
        return Score(float(losses.mean(dtype=np.float64)), self._losses.accuracy(outputs, targets))

    def weights(self) -> dict[str, Array]:
        """Those that have been trained, and the running statistics, by the model's own keys."""
        held = self._state.arrays
        keys = {key: inner_key(self._model, key) for key in self._model.parameters()}
        return {key: self._as_stored(k, held[k]) for key, k in keys.items() if k in held}

    def model_with(self, weights: Mapping[str, Array]) -> Model:
        assert self._losses is not None
        old = self._model.parameters()
        with np.errstate(over="ignore"):
            stored = {key: values.astype(old[key].dtype) for key, values in weights.items()}
        _require_finite(stored)
        return self._losses.stated(self._model.with_parameters(stored))

    def identity(self) -> dict[str, Any]:
        """All that must be the same for a run to go on from another's checkpoint."""
        self._digest = self._digest or checkpoints.digest_of_model(self._given)
        return self.settings.model_dump() | {
            "kind": "Trainer",
            "learning_rate": self._first_rate,
            "steps": self.settings.steps if self.settings.decays else None,
            "model": self._digest,
            "loss": checkpoints.described(self._loss),
            "loss_weights": checkpoints.described(self._loss_weights),
        }

    def snapshot(self) -> Snapshot:
        steps, held = self._state
        arrays = {key: self._as_stored(key, x) for key, x in held.items()}
        _require_finite(arrays)  # or the last good checkpoint would be lost
        rates = {"learning_rate": self.learning_rate, "last_share": self._last_share(steps)}
        return Snapshot(self.identity(), {"steps": steps} | rates, {"state": arrays}, self._first)

    def _last_share(self, steps: int) -> float | None:
        return self.settings.share(steps - 1, self._function) if steps else None

    def resume(self, snapshot: Snapshot) -> None:
        steps = snapshot.progress["steps"]
        if self._last_share(steps) != snapshot.progress["last_share"]:
            raise LayerbookError("the checkpoint was made with another schedule")
        if snapshot.first:
            self.begin(snapshot.first)
        self.learning_rate = snapshot.progress["learning_rate"]
        held = {key: self._as_held(key, x) for key, x in snapshot.arrays["state"].items()}
        self._state, self._first = _State(steps, held), snapshot.first


def require_layer(model: object) -> None:
    if not isinstance(model, Layer):
        raise LayerbookError(f"training needs a layer, such as lb.load gives; got {model!r:.40}")


def _require_finite(arrays: Mapping[str, Array]) -> None:
    if bad := [key for key, values in arrays.items() if not np.isfinite(values).all()]:
        raise LayerbookError(f"{listing(bad)} became NaN or infinite; lower learning_rate")


def _check_not_quantized(tree: Tree) -> None:
    """Integer weights are never trained, which should not come as a surprise."""
    if stuck := [
        key for key, path in tree.holders.items() if tree.scale_of(key) and path not in tree.frozen
    ]:
        raise WeightsError(
            f"these weights are stored as int8, so cannot be trained: {listing(stuck)}. Train the "
            "original model and quantize it again, or make their layers frozen"
        )
