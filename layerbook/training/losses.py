"""A model and its losses as one network, which takes inputs and targets and gives the loss."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from layerbook.errors import LayerbookError, listing, suggestion
from layerbook.layers import DAGNetwork, Layer, LossLayer, SumLayer
from layerbook.layers.ending import task_of, with_scores
from layerbook.layers.loss import BINARY, CATEGORICAL
from layerbook.layers.lowering import Trace
from layerbook.layers.networks import Network
from layerbook.layers.tasks import Classify, MultiLabel, Values
from layerbook.layers.tree import AnyLayer, Tree, join
from layerbook.ops.graph import DOUBLE, FLOAT, Array, placeholder
from layerbook.program import auto_precision
from layerbook.training.batches import Batch
from layerbook.training.objective import Objective, objective_for, own_objective

MODEL = "model"  # the model's name in the network
_TASKS = {"Logits": Classify, "MultiLabelLogits": MultiLabel, "Values": Values}


class Losses:
    """They are chosen once, from the first targets that are seen."""

    def __init__(self, model: Layer, batch: Batch, size: int, loss: Any, weights: Any) -> None:
        """`size` is a number of samples that the model can take at once."""
        trace = Trace(tree := Tree(model))
        outputs = trace.lower(
            [placeholder((size, *x.shape[1:]), FLOAT) for x in batch.inputs], FLOAT
        )
        self.names = model.output_names(len(outputs))
        self.is_own = isinstance(loss, Layer) and type(loss) is not LossLayer
        self.given = list(batch.targets) if isinstance(batch.targets, dict) else None
        self.objectives: list[Objective]
        targets = batch.target_arrays
        if self.is_own:
            self.objectives = [own_objective(trace, targets, loss)]
            self.positions = []
        else:
            self.positions = self._positions(len(targets))
            modes = self._for_each(loss, "loss", None)
            self.objectives = [
                objective_for(trace, i, y, mode)
                for i, y, mode in zip(self.positions, targets, modes)
            ]
        self.count = len(targets)
        # Targets in float64, which is NumPy's usual type, must not make a float32 model Double.
        widest = auto_precision(tree, [x.dtype for x in batch.inputs])
        self._narrows = widest != DOUBLE and all(
            layer.precision != "Double" for layer in tree.layers.values()
        )
        self.network = self._network(model, len(batch.inputs), weights)

    def _positions(self, count: int) -> list[int]:
        """Which output each target is for."""
        if self.given:
            self._check_names(self.given, "targets")
            return [*map(self.names.index, self.given)]
        if count != len(self.names):
            raise LayerbookError(
                f"got {count} arrays of targets for the outputs {listing(self.names)}. Give one "
                "for each, in a tuple; or some of them, in a dict by name; or a loss that is a "
                "layer, which takes all the outputs and then the targets"
            )
        return list(range(count))

    def _check_names(self, names: Sequence[str], what: str) -> None:
        for name in names:
            if name not in self.names:
                hint = suggestion(name, self.names) or f", only {listing(self.names)}"
                raise LayerbookError(f"{what}: the model has no output {name!s:.80}{hint}")

    def _for_each(self, setting: Any, what: str, default: Any) -> list[Any]:
        """A setting for each target, from one for all, or from one for each in order or by name."""
        if isinstance(setting, Mapping):
            self._check_names(list(setting), what)
            return [setting.get(self.names[i], default) for i in self.positions]
        if not isinstance(setting, list | tuple):
            return [default if setting is None else setting] * len(self.positions)
        if len(setting) != len(self.positions):
            raise LayerbookError(
                f"{what} has {len(setting)} items for {len(self.positions)} targets"
            )
        return list(setting)

    def _network(self, model: Layer, inputs: int, weights: Any) -> DAGNetwork:
        names = tuple(f"input{i}" for i in range(inputs))
        targets = tuple(f"target{i}" for i in range(self.count))
        links = {MODEL: names, "loss": (MODEL, *targets)}
        losses = [each.loss.replace(name="loss", frozen=True) for each in self.objectives]
        if weights is not None and self.is_own:
            raise LayerbookError("loss_weights is not for a loss that is a layer of your own")
        if not self.is_own and (len(self.names) > 1 or weights is not None):
            factors = self._for_each(weights, "loss_weights", 1.0)
            if not all(isinstance(f, int | float | np.number) and 0 <= f < np.inf for f in factors):
                raise LayerbookError(f"loss_weights needs numbers from 0 up, got {weights!r:.60}")
            parts = {f"loss of {self.names[i]}": i for i in self.positions}
            links |= {name: (f"{MODEL}:{parts[name]}", y) for name, y in zip(parts, targets)}
            links["loss"] = tuple(parts)
            losses = [each.replace(name=name) for each, name in zip(losses, parts)]
            losses.append(SumLayer(name="loss", factors=tuple(map(float, factors))))
        return DAGNetwork(
            inputs=(*names, *targets), layers=(model.replace(name=MODEL), *losses), links=links
        )

    def targets(self, batch: Batch) -> list[Array]:
        """A batch's targets as the network takes them. Raises if they do not suit the losses."""
        arrays = batch.target_arrays
        if isinstance(batch.targets, dict) and self.given and set(batch.targets) == set(self.given):
            arrays = tuple(batch.targets[name] for name in self.given)
        elif len(arrays) != self.count or self.given or isinstance(batch.targets, dict):
            needed = listing(self.given) if self.given else f"{self.count} in order"
            raise LayerbookError(f"needs the same targets as the first batch had: {needed}")
        objectives = self.objectives * self.count if self.is_own else self.objectives
        shaped = (objective.prepare(y) for objective, y in zip(objectives, arrays))
        narrows = self._narrows and not self.is_own
        return [y.astype(FLOAT) if narrows and y.dtype == DOUBLE else y for y in shaped]

    def accuracy(self, outputs: Sequence[Array], targets: Sequence[Array]) -> float | None:
        """The share of right answers for the first target, if it is classes or yes/no answers."""
        mode = None if self.is_own else self.objectives[0].loss.mode
        if mode not in (*CATEGORICAL, *BINARY):
            return None
        y, target = outputs[self.positions[0]], targets[0]
        if target.ndim < y.ndim:
            return float((y.argmax(axis=1) == target).mean())
        if mode in CATEGORICAL:
            return float((y.argmax(axis=1) == target.argmax(axis=1)).mean())
        return float(((y > 0.5 * mode.startswith("Probability")) == (target > 0.5)).mean())

    def stated(self, model: AnyLayer) -> AnyLayer:
        """The trained model, saying what its first output has come to mean."""
        if not self.is_own and 0 not in self.positions:
            return model
        objective = self.objectives[self.positions.index(0) if self.positions else 0]
        model = with_scores(model, objective.scores, objective.outdated)
        stated, trained = task_of(model), _TASKS.get(objective.scores or "")
        is_outdated = isinstance(stated, Classify | MultiLabel) and type(stated) is not trained
        if isinstance(model, Network) and trained and is_outdated:
            return model.replace(task=trained())
        return model


def inner_key(model: Layer, key: str) -> str:
    """The key in the network of one of the model's weights."""
    start = len(model.root_path)
    return join(MODEL, key[start + 1 :] if start else key)
