"""The optimiser: its settings, its schedule, and its update of the weights, written as ops."""

from collections.abc import Callable, Mapping
from functools import reduce
from math import cos, isfinite, pi
from numbers import Real
from operator import add
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import Field

from layerbook import ops
from layerbook.errors import LayerbookError
from layerbook.layers.fields import Count, Record
from layerbook.ops.graph import DOUBLE, Value, made_by, placeholder

Schedule = Callable[[int], float]
Positive = Annotated[float, Field(gt=0)]

# Adam's second decay and epsilon are the usual ones (Kingma and Ba, 2015).
_SECOND_DECAY, _EPSILON = 0.999, 1e-8


class Optimizer(Record):
    optimizer: Literal["Adam", "SGD"]
    learning_rate: Positive | None
    momentum: Annotated[float, Field(ge=0, lt=1)]
    weight_decay: Annotated[float, Field(ge=0)]
    schedule: Literal["Constant", "Cosine", "Linear"] | None
    """None where the user gives a function."""
    warmup: Annotated[int, Field(ge=0)]
    steps: Count | None
    clip_norm: Positive | None
    seed: Annotated[int, Field(ge=0)]

    @property
    def full_rate(self) -> float:
        return self.learning_rate or {"Adam": 0.001, "SGD": 0.01}[self.optimizer]

    @property
    def decays(self) -> bool:
        return self.schedule in ("Cosine", "Linear")

    @property
    def moments(self) -> tuple[str, ...]:
        """The running sums that are kept for each weight: of its gradient, and of that squared."""
        return ("mean", "square") if self.optimizer == "Adam" else ("mean",) * bool(self.momentum)

    def share(self, done: int, function: Schedule | None) -> float:
        """The factor on the learning rate, after so many steps."""
        share: Any = 1.0
        if function:
            share = function(done)
            if getattr(share, "shape", None) == ():  # as np.where gives
                share = share.item()
            if not (isinstance(share, Real) and isfinite(share) and float(share) >= 0):
                raise LayerbookError(
                    f"schedule must give a number from 0 up, and gave {share!r:.40} for step {done}"
                )
        elif self.decays and self.steps and done >= self.warmup:
            if done >= self.steps:
                raise LayerbookError(
                    f"the {self.schedule} schedule has ended, after steps={self.steps}"
                )
            part = (done - self.warmup) / (self.steps - self.warmup)
            share = (1 + cos(pi * part)) / 2 if self.schedule == "Cosine" else 1 - part
        return float(share) * min((done + 1) / max(self.warmup, 1), 1)

    def factors(self, rate: float, number: int) -> "Factors":
        """For the step of this number, from 1."""
        kept = 1 - rate * self.weight_decay
        if self.optimizer == "SGD":
            return Factors(rate, kept, 0.0)
        # Both of Adam's corrections are moved into two numbers, which saves work on every weight.
        first = (1 - self.momentum) / (1 - self.momentum**number)
        second = (1 - _SECOND_DECAY**number) ** 0.5
        return Factors(rate * first * second, kept, _EPSILON * second)


class Factors(NamedTuple):
    """The numbers that change from step to step. They are inputs of the update's graph."""

    rate: Any
    kept: Any
    """What weight decay leaves of a weight."""
    epsilon: Any


def weight_key(key: str) -> str:
    """The weight that a key in the state is for. A moment's key is like "/mean/fc.weight"."""
    return key.split("/", 2)[2] if key.startswith("/") else key


class Update(NamedTuple):
    """One step of the optimiser, as values. Both dicts are by key in the trainer's state."""

    factors: Factors
    moments: dict[str, Value]
    """Placeholders for the old ones."""
    after: dict[str, Value]
    """The new weights and moments."""


def update(
    settings: Optimizer, weights: Mapping[str, Value], gradients: Mapping[str, Value]
) -> Update:
    """`weights` are the placeholders that hold them. The new ones come in the gradients' order."""
    found = Update(Factors(*(placeholder((), DOUBLE) for _ in Factors._fields)), {}, {})
    with made_by("optimizer"):
        if settings.clip_norm:
            gradients = _clipped(gradients, settings.clip_norm)
        for key, gradient in gradients.items():
            weight = weights[key]
            rate, kept, epsilon = (ops.cast(x, weight.dtype) for x in found.factors)
            direction = gradient
            for moment in settings.moments:
                name = f"/{moment}/{key}"
                old = found.moments[name] = placeholder(weight.shape, weight.dtype)
                if moment == "mean":
                    direction = found.after[name] = settings.momentum * old + gradient
                else:
                    found.after[name] = old + (1 - _SECOND_DECAY) * (gradient * gradient - old)
                    direction = direction / (ops.sqrt(found.after[name]) + epsilon)
            found.after[key] = weight * kept - rate * direction
    return found


def _clipped(gradients: Mapping[str, Value], most: float) -> dict[str, Value]:
    """Scaled down together, if their joint 2-norm is above `most`, as PyTorch does it."""
    # In float64, since the very gradients that need clipping may overflow when they are squared.
    wide = (ops.cast(x, DOUBLE) for x in gradients.values())
    squares = (ops.reshape(ops.reduce("Sum", x * x, range(x.ndim)), ()) for x in wide)
    scale = ops.minimum(most / (ops.sqrt(reduce(add, squares)) + 1e-6), 1)
    return {key: x * ops.cast(scale, x.dtype) for key, x in gradients.items()}
