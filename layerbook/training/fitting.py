"""Training by minibatch gradient descent."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from math import cos, isfinite, pi
from typing import Annotated, Any, Literal, TypeVar

import numpy as np
from pydantic import Field, ValidationError

from layerbook.arrays import numeric, to_host
from layerbook.errors import LayerbookError, ShapeError, WeightsError, listing
from layerbook.layers import DAGNetwork, Layer
from layerbook.layers.batching import Batching, with_free_batch
from layerbook.layers.ending import with_scores
from layerbook.layers.fields import Count, Record
from layerbook.layers.problems import problems
from layerbook.layers.tree import Tree, join
from layerbook.naming import in_order
from layerbook.ops.graph import FLOAT, Array
from layerbook.ops.types import is_float
from layerbook.program import Call
from layerbook.training.objective import objective_for

Model = TypeVar("Model", bound=Layer)
Share = Annotated[float, Field(ge=0, lt=1)]


class _Settings(Record):
    epochs: Count
    batch_size: Count
    optimizer: Literal["Adam", "SGD"]
    learning_rate: Annotated[float, Field(gt=0)] | None
    momentum: Share
    weight_decay: Annotated[float, Field(ge=0)]
    schedule: Literal["Constant", "Cosine"]
    seed: Annotated[int, Field(ge=0)]


@dataclass
class _Parameter:
    """A weight in training, with the running averages of its gradient and of that squared."""

    values: Array
    mean: Array
    square: Array

    def step(self, gradient: Array, rate: float, number: int, settings: _Settings) -> None:
        momentum = settings.momentum
        if settings.weight_decay:
            self.values *= 1 - rate * settings.weight_decay
        self.mean *= momentum
        self.mean += gradient
        if settings.optimizer == "SGD":
            self.values -= rate * self.mean
            return
        # Adam (Kingma and Ba, 2015), with its usual second decay and epsilon.
        self.square += 0.001 * (gradient * gradient - self.square)
        spread = np.sqrt(self.square / (1 - 0.999**number)) + 1e-8
        self.values -= rate * (1 - momentum) / (1 - momentum**number) * self.mean / spread


def fit(
    model: Model,
    inputs: Any,
    targets: Any,
    *,
    loss: str | Layer | None = None,
    epochs: int = 10,
    batch_size: int = 32,
    optimizer: str = "Adam",
    learning_rate: float | None = None,
    momentum: float = 0.9,
    weight_decay: float = 0.0,
    schedule: str = "Constant",
    seed: int = 0,
    device: str | None = None,
    progress: bool = True,
    on_epoch: Callable[[int, float], object] | None = None,
) -> Model:
    """A trained copy of a model. Missing weights are initialized first.

    `inputs` is an array of samples, or several in a tuple or in a dict by name. `loss` is a mode of
    LossLayer, or a layer from the model's outputs and the target to a loss for each sample. By
    default it is cross-entropy for class indices and one-hot rows, binary cross-entropy for other
    yes/no targets, and mean square otherwise. The copy's `scores` says what its outputs have been
    trained to mean.

    `learning_rate` is 0.001 for Adam and 0.01 for SGD by default, and `weight_decay` is decoupled
    from the gradient. `on_epoch` is given each epoch's number and mean loss.
    """
    if not isinstance(model, Layer):
        raise LayerbookError(f"fit needs a layer, such as lb.load gives; got {model!r:.40}")
    given = {name: value for name, value in locals().items() if name in _Settings.model_fields}
    try:
        settings = _Settings(**given)
    except ValidationError as error:
        raise LayerbookError("\n".join(problems(error, given, _Settings, {}))) from None
    if isinstance(inputs, Mapping):
        inputs = in_order(inputs, model.input_names(len(inputs)), "input")
    *samples, targets = data = _data(inputs, targets)
    shapes = [x.shape[1:] for x in samples]
    model = model.initialized(seed, shapes)
    _check_not_quantized(Tree(model))
    is_safe, fixed = Batching.of(model, shapes)
    if fixed and (min(batch_size, len(targets)) != fixed or len(targets) % fixed):
        raise ShapeError(
            f"the model takes batches of exactly {fixed}, so it needs batch_size={fixed} and whole "
            f"batches of samples; got batch_size={batch_size} and {len(targets)} samples"
        )
    runnable = with_free_batch(model) if is_safe else model
    objective = objective_for(runnable, [(fixed or 1, *shape) for shape in shapes], targets, loss)
    data[-1] = objective.targets
    trainer = _Trainer(runnable, objective.loss, len(samples), settings, device)

    from rich.console import Console
    from rich.progress import Progress

    rng, console = np.random.default_rng(seed), Console(stderr=True)
    # Even batches, so that a last one of a sample or two does not upset batch normalisation.
    batches = -(-len(targets) // batch_size)
    with Progress(console=console, disable=not (progress and console.is_terminal)) as bar:
        task = bar.add_task("training", total=epochs * batches)
        for epoch in range(1, epochs + 1):
            total = 0.0
            for chosen in np.array_split(rng.permutation(len(targets)), batches):
                total += trainer.step([x[chosen] for x in data], epochs * batches) * len(chosen)
                bar.advance(task)
            bar.update(task, description=f"epoch {epoch}, loss {total / len(targets):.4g}")
            if on_epoch:
                on_epoch(epoch, total / len(targets))
    trained = model.with_parameters(trainer.trained())
    return with_scores(trained, objective.scores, objective.outdated)


def _check_not_quantized(tree: Tree) -> None:
    """Integer weights are never trained, which should not come as a surprise."""
    if stuck := [
        key for key, path in tree.holders.items() if tree.scale_of(key) and path not in tree.frozen
    ]:
        raise WeightsError(
            f"these weights are stored as int8, so cannot be trained: {listing(stuck)}. Train the "
            "original model and quantize it again, or make their layers frozen"
        )


def _data(inputs: Any, targets: Any) -> list[Array]:
    samples = inputs if isinstance(inputs, tuple) else (inputs,)
    listed = isinstance(targets, list | tuple | np.ndarray) and np.iterable(targets)
    if listed and any(isinstance(first, str) for first in targets[:1]):
        raise LayerbookError(
            "targets must be numbers, got names; "
            "labels, targets = np.unique(names, return_inverse=True) numbers them"
        )
    data = [*(to_host(numeric(x, "inputs")) for x in samples), to_host(numeric(targets, "targets"))]
    counts = [len(x) if x.ndim else 0 for x in data]
    if len(set(counts)) > 1 or not counts[0]:
        raise ShapeError(
            "needs as many targets as samples, and at least one; got "
            f"{' and '.join(map(str, counts[:-1]))} samples and {counts[-1]} targets"
        )
    return data


class _Trainer:
    """One graph holds the model, its loss and their gradients. Weights arrive with each step."""

    def __init__(
        self, model: Layer, loss: Layer, inputs: int, settings: _Settings, device: str | None
    ) -> None:
        names = [f"input{i}" for i in range(inputs)]
        objective = DAGNetwork(
            inputs=(*names, "target"),
            layers=(model.replace(name="model"), loss.replace(name="loss", frozen=True)),
            links={"model": tuple(names), "loss": ("model", "target")},
        )
        self.model, self.settings, self.steps = model, settings, 0
        self.run = objective.compile(device)
        self.parameters: dict[str, _Parameter] = {}
        for key, tensor in Tree(objective).tensors().items():
            values = tensor.array.astype(np.result_type(tensor.dtype, FLOAT))
            self.parameters[key] = _Parameter(values, np.zeros_like(values), np.zeros_like(values))

    def step(self, batch: list[Array], steps: int) -> float:
        """Learn from one batch, and give its mean loss."""
        settings, self.steps = self.settings, self.steps + 1
        kinds = tuple((x.shape, x.dtype) for x in batch)
        prepared = self.run.prepared(Call(kinds, training=True, gradients=True, variable=True))
        program = prepared.program
        if not program.trained:
            raise WeightsError(
                "there is nothing to train: the model has no weights that are not frozen"
            )
        arrays = [
            *batch,
            *program.random_inputs(settings.seed << 64 | self.steps, {}),
            *(self.parameters[key].values for key in program.variables),
        ]
        results = prepared.forward(prepared.adopted(arrays, program.graph.inputs))
        (losses,), updates, saved = program.split(results)
        loss = float(to_host(losses).mean(dtype=np.float64))
        if not isfinite(loss):
            raise LayerbookError(
                f"the loss became {loss} at step {self.steps}; look for NaN or infinity in the "
                "data, or lower learning_rate"
            )
        assert prepared.backward is not None
        seeds = prepared.adopted([np.full(losses.shape, 1 / losses.size)], program.outputs)
        rate = settings.learning_rate or {"Adam": 0.001, "SGD": 0.01}[settings.optimizer]
        if settings.schedule == "Cosine":
            rate *= (1 + cos(pi * (self.steps - 1) / steps)) / 2
        for key, gradient in zip(program.trained, prepared.backward([*saved, *seeds])):
            self.parameters[key].step(to_host(gradient), rate, self.steps, settings)
        for key, statistic in updates.items():
            self.parameters[key].values[...] = to_host(statistic)
        return loss

    def trained(self) -> dict[str, Array]:
        """By the model's own keys, in the types that it stores."""
        start, trained = len(self.model.root_path), {}
        for key, tensor in self.model.parameters().items():
            inner = join("model", key[start + 1 :] if start else key)
            if is_float(tensor.dtype):  # the others are never trained
                trained[key] = self.parameters[inner].values.astype(tensor.dtype)
        if bad := [key for key, values in trained.items() if not np.isfinite(values).all()]:
            raise LayerbookError(f"{listing(bad)} became NaN or infinite; lower learning_rate")
        return trained
