"""What `quantize` promises of each output, and how a few samples can show that it holds.

Counting the samples whose best class changes would need thousands of them. But a class changes
when an error exceeds the margin to a rival, so for small errors the rate is the density of margins
near 0, times half the mean error. Both of those can be told from a few samples.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from math import ceil, inf, pi, sqrt
from typing import ClassVar

import numpy as np

from layerbook.errors import LayerbookError
from layerbook.inference.tasks.classes import Classes
from layerbook.layers.ending import class_count, labels_of, task_of
from layerbook.layers.tasks import Classify, MultiLabel
from layerbook.ops.graph import Array, Value, ordered
from layerbook.ops.types import is_float
from layerbook.program import Program
from layerbook.quantizing.graphs import results_of

AGREEMENT, ERROR = 0.97, 0.03  # the defaults
_RIVALS = 3  # the classes after the best whose errors are taken as typical


def judged_values(program: Program) -> list[Value]:
    """The float outputs, and then the floats that the other outputs are decided by."""
    results = results_of(program)
    floats = {y for y in ordered(results) if is_float(y.dtype)}
    sources = [y for y in ordered(results, leaves=floats) if y in floats and not y.constant]
    return [*(y for y in results if y in floats), *(y for y in sources if y not in results)]


@dataclass
class Promise(ABC):
    """A bound on how far one of the `judged_values` may be from Float's."""

    position: int
    allowed: float
    caution: ClassVar[float]  # the share of what is allowed that Int8 may be expected to take

    @abstractmethod
    def learn(self, y: Array) -> None:
        """Take note of Float's answer in one call."""

    @abstractmethod
    def direction(self, y: Array, probe: int, generator: np.random.Generator) -> Array:
        """Weights for the errors in y, whose sum has a mean square of 1 at the limit."""

    @abstractmethod
    def compared(self, y: Array, other: Array) -> Array:
        """A few numbers for each sample, which `judged` needs."""

    @abstractmethod
    def judged(self, comparisons: Array) -> tuple[float, float]:
        """The error or the rate of disagreement: as measured, and as expected of other samples."""


@dataclass
class Nearness(Promise):
    """The length of the error, as a share of the output's length, over all samples."""

    caution: ClassVar[float] = 0.8
    _squares: list[float] = field(default_factory=list)

    def learn(self, y: Array) -> None:
        self._squares.append(np.square(y[np.isfinite(y)], dtype=float).sum())

    def direction(self, y: Array, probe: int, generator: np.random.Generator) -> Array:
        limit = self.allowed * self.caution * sqrt(np.mean(self._squares)) or 1
        return np.where(np.isfinite(y), generator.choice([-1.0, 1.0], y.shape) / limit, 0)

    def compared(self, y: Array, other: Array) -> Array:
        differs = (y != other) & ~(np.isnan(y) & np.isnan(other))
        errors = other[differs].astype(float) - y[differs]
        return np.array([[errors @ errors, np.square(y[np.isfinite(y)], dtype=float).sum()]])

    def judged(self, comparisons: Array) -> tuple[float, float]:
        errors, squares = comparisons.sum(0)
        measured = sqrt(errors / squares) if errors else 0.0
        return measured, measured * (1 + 0.5 / sqrt(len(comparisons)))


@dataclass
class Agreement(Promise):
    """The share of samples whose best class changes."""

    caution: ClassVar[float] = 0.4
    are_probabilities: bool = False
    _margins: list[float] = field(default_factory=list)

    def _logits(self, y: Array) -> Array:
        """Probabilities crowd at 0 and 1, so their margins say little until the log is taken."""
        scores = y.reshape(len(y), -1).astype(float)
        if scores.shape[1] == 1:  # a lone score decides between yes and no
            scores = np.hstack([scores, 1 - scores if self.are_probabilities else 0 * scores])
        return np.log(scores.clip(1e-37)) if self.are_probabilities else scores.clip(-1e37)

    def learn(self, y: Array) -> None:
        best = np.sort(self._logits(y))
        self._margins += (best[:, -1] - best[:, -2]).tolist()

    def _density(self) -> float:
        """Of margins near 0, on the high side.

        Even if every sample is easy, margins are taken to reach down to 0 as an exponential
        distribution's do, for which the density there is log(2) / median.
        """
        margins = np.array(self._margins)
        floor = np.log(2) * (1 + 2 / sqrt(len(margins))) / np.median(margins)
        return float(min(np.fmax(floor, _density_at_0(margins)), 1e30))

    def direction(self, y: Array, probe: int, generator: np.random.Generator) -> Array:
        logits, rows = self._logits(y), np.arange(len(y))
        order, signs = np.argsort(-logits), generator.choice([-1.0, 1.0], len(y))
        rival = 1 + probe % min(_RIVALS, logits.shape[1] - 1)
        weights = np.zeros_like(logits)
        weights[rows, order[:, 0]], weights[rows, order[:, rival]] = signs, -signs
        if self.are_probabilities:
            weights /= np.exp(logits).clip(1e-30)
        if y.size == len(y):
            weights = weights[:, :1] - weights[:, 1:] * self.are_probabilities
        # Half the mean size of a normal error is its deviation over sqrt(2 pi).
        scale = self._density() / sqrt(2 * pi * len(y)) / max(self.allowed * self.caution, 1e-9)
        return weights.reshape(y.shape) * scale

    def compared(self, y: Array, other: Array) -> Array:
        """Whether the class changed, the error against near rivals, and the room left for more."""
        logits, others, rows = self._logits(y), self._logits(other), np.arange(len(y))[:, None]
        order = np.argsort(-logits, kind="stable")
        margins, changed = (x[rows, order[:, :1]] - x[rows, order[:, 1:]] for x in (logits, others))
        errors = np.abs(changed - margins)
        room = np.where(errors > 0, margins / errors, inf).min(1)
        flips = others.argmax(1) != order[:, 0]
        return np.column_stack([flips, errors[:, :_RIVALS].mean(1), room])

    def judged(self, comparisons: Array) -> tuple[float, float]:
        flips, errors, room = comparisons.T
        # The second estimate sees it if the samples with small margins have the large errors.
        rates = self._density() * errors.mean() / 2, _density_at_0(room) / 2
        return float(flips.mean()), float(np.max(rates))


def _density_at_0(values: Array) -> float:
    """That of an exponential distribution fitted to the least values, plus one standard error."""
    k = ceil(len(values) ** (2 / 3))
    return float((k + sqrt(k)) / np.minimum(values, np.sort(values)[k - 1]).sum())


def promises_for(program: Program, agreement: float | None, error: float | None) -> list[Promise]:
    """Agreement for a classifier's first output and for decisions, and nearness for the rest.

    An output that only looks like the scores of classes gets both.
    """
    results, values, classes = results_of(program), judged_values(program), None
    flips = 1 - (AGREEMENT if agreement is None else agreement)
    promises: list[Promise] = []
    for position, y in enumerate(values):
        is_classifier = False
        if y is results[0] and y.ndim:
            classes = Classes.of(program.trace, labels_of(program.trace.tree.root))
            ranks = isinstance(task_of(program.trace.tree.root), Classify | MultiLabel | None)
            if ranks and classes.suit(y.shape[1:], y.dtype):
                promises.append(Agreement(position, flips, classes.scores == "Probabilities"))
                is_classifier = classes.is_classifier and classes.scores != "MultiLabelLogits"
        elif y not in results and y.ndim and class_count(y.shape[1:]) > 1:
            promises.append(Agreement(position, flips))
        if error is not None or not is_classifier:
            promises.append(Nearness(position, ERROR if error is None else error))
    decides = any(isinstance(p, Agreement) for p in promises) or not _all_floats(results)
    if agreement is not None and not decides:
        raise LayerbookError(
            "agreement is for a model that gives classes, and this one gives values of shape "
            f"{results[0].shape[1:]}; bound their relative error with `error`"
        )
    return promises


def _all_floats(values: Iterable[Value]) -> bool:
    return all(is_float(y.dtype) for y in values)


@dataclass(frozen=True)
class Verdict:
    load: float
    """The most that any promise is expected to use of what it allows."""
    cautious_load: float
    """The same, of the part that Int8 may use."""
    agreement: float | None
    expected_agreement: float | None
    error: float | None


def verdict(
    promises: Sequence[Promise], answers: Iterable[tuple[list[Array], list[Array]]], least: float
) -> Verdict:
    """On Float's outputs and another model's, of which `least` of any integers must be equal."""
    comparisons: list[list[Array]] = [[] for _ in promises]
    mismatches = []
    for expected, got in answers:
        floats = [pair for pair in zip(expected, got) if is_float(pair[0].dtype)]
        exact = [a != b for a, b in zip(expected, got) if not is_float(a.dtype) and a.size]
        mismatches += [max(each.mean() for each in exact)] if exact else []
        for promise, found in zip(promises, comparisons):
            if promise.position < len(floats):  # the others lie inside the model
                found.append(promise.compared(*floats[promise.position]))
    judged = [(p, *p.judged(np.vstack(found))) for p, found in zip(promises, comparisons) if found]
    if mismatches:
        rate = float(np.mean(mismatches))
        judged.append((Agreement(-1, 1 - least), rate, rate))
    loads = [
        (_share(seen, p.allowed), _share(expected, p.allowed), p.caution)
        for p, seen, expected in judged
    ]
    flips = [rates for p, *rates in judged if isinstance(p, Agreement)]
    return Verdict(
        max((max(seen, expected) for seen, expected, _ in loads), default=0),
        max((max(seen, expected / caution) for seen, expected, caution in loads), default=0),
        1 - max(seen for seen, _ in flips) if flips else None,
        max(1 - max(map(max, flips)), 0) if flips else None,
        max((seen for p, seen, _ in judged if isinstance(p, Nearness)), default=None),
    )


def _share(used: float, allowed: float) -> float:
    """Infinite for NaN, which breaks any promise."""
    return 0 if used == 0 else used / allowed if used > 0 and allowed else inf
