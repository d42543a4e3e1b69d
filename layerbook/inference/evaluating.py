"""`evaluate`: how often a classifier is right on inputs whose classes are known."""

import heapq
import os
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain, repeat
from math import prod
from typing import Any, NamedTuple

from layerbook.errors import LayerbookError, listing, suggestion
from layerbook.inference import confusion, labelled
from layerbook.inference.config import Settings, validated
from layerbook.inference.inputs import numbers, tables
from layerbook.inference.job import Job
from layerbook.inference.rows import Row
from layerbook.inference.tasks import chosen_task
from layerbook.layers import Layer, tasks
from layerbook.serialization import load

_TOP = 5
_MOST_MISTAKES = 100


class Mistake(NamedTuple):
    input: str
    expected: str
    predicted: str
    score: float
    """Of the class that was predicted."""
    text: str | None = None
    """How the input begins, if it is a text."""


@dataclass
class Evaluation:
    """Inputs that could not be run are in `errors`, and count towards nothing else."""

    confusion: Counter[tuple[str, str]] = field(default_factory=Counter, repr=False)
    """How many inputs have each pair of an expected class and a predicted one."""
    among_top: int = field(default=0, repr=False)
    mistakes: list[Mistake] = field(default_factory=list, repr=False)
    """The hundred that the model was surest of, the worst first."""
    errors: dict[str, str] = field(default_factory=dict, repr=False)
    classes: list[str] = field(default_factory=list, repr=False)
    """The model's, in order."""

    @property
    def count(self) -> int:
        return self.confusion.total()

    @property
    def accuracy(self) -> float:
        return sum(n for (a, b), n in self.confusion.items() if a == b) / self.count

    @property
    def top5(self) -> float:
        """The share of inputs whose class is among the five likeliest."""
        return self.among_top / self.count

    @property
    def support(self) -> dict[str, int]:
        """The number of inputs in each class that has any."""
        counts: Counter[str] = Counter()
        for (expected, _), count in self.confusion.items():
            counts[expected] += count
        return {name: counts[name] for name in self.classes if name in counts}

    @property
    def recall(self) -> dict[str, float]:
        """For each class that has inputs, the share of them that got it."""
        return {name: self.confusion[name, name] / n for name, n in self.support.items()}

    def draw(self, path: str | os.PathLike[str]) -> None:
        """Write the confusion matrix as a PNG."""
        confusion.write(self.confusion, self.classes, path)

    def __repr__(self) -> str:
        return f"<Evaluation of {self.count}: accuracy {self.accuracy:.4f}, top5 {self.top5:.4f}>"


class Scorer:
    """A job on labelled inputs. Making one checks every label. Give its batches to `add`."""

    def __init__(
        self,
        model: Layer | str | os.PathLike[str],
        source: str | os.PathLike[str],
        label_column: str | None = None,
        **settings: Any,
    ) -> None:
        path = os.path.expanduser(source)
        self._is_folder = os.path.isdir(path)
        if not (self._is_folder or path.lower().endswith(tables.SUFFIXES)):
            what = "needs a folder of class folders, or a CSV file with a column of labels"
            raise LayerbookError(
                f"{source}: {what if os.path.exists(path) else 'there is no such folder'}"
            )
        if fixed := settings.keys() & {
            "inputs",
            "output",
            "top_k",
            "threshold",
            "raw",
            "features",
            "resume",
        }:
            raise LayerbookError(f"an evaluation has no use for {listing(sorted(fixed))}")
        model = model if isinstance(model, Layer) else load(model)
        task = chosen_task(model, validated(Settings, {"task": settings.get("task")}))
        if not isinstance(task, tasks.Classify | None):
            raise LayerbookError(f"only the task Classify can be scored, not {type(task).__name__}")
        self._root, self._column = path, None if self._is_folder else label_column or "label"
        self.job = job = Job(
            model=model,
            inputs=path,
            label_column=self._column,
            top_k=_TOP,
            threshold=0.0,
            **settings,
        )
        predictor = job.predictor
        self._is_binary = prod(predictor.layout.shape) == 1
        if self._is_binary and predictor.decoder.scores == "Values":
            raise LayerbookError("the model gives one value, which is no class")
        labels = predictor.labels or [str(i) for i in range(prod(predictor.layout.shape))]
        if self._is_binary:
            labels = [f"not {labels[0]}", labels[0]] if predictor.labels else ["0", "1"]
        self._indices = _indices({*self._expected()} - {""}, labels, bool(predictor.labels))
        self._truths, uses = self._expected(), Counter(labels)
        self._result = Evaluation(
            classes=[f"{x} ({i})" if uses[x] > 1 else x for i, x in enumerate(labels)]
        )

    def add(self, rows: Sequence[Row]) -> None:
        result, names = self._result, self._result.classes
        for row, truth in zip(rows, self._truths):
            if row.error is not None or not truth:
                result.errors[row.input] = row.error or f"it has no {self._column}"
                continue
            ranked = [(p.index, p.score) for p in row.predictions]
            if self._is_binary:
                ranked = sorted([(0, 1 - ranked[0][1]), (1, ranked[0][1])], key=lambda p: -p[1])
            expected, (best, score) = self._indices[truth], ranked[0]
            result.confusion[names[expected], names[best]] += 1
            result.among_top += expected in dict(ranked)
            if best != expected:
                result.mistakes.append(
                    Mistake(row.input, names[expected], names[best], score, row.text)
                )
        result.mistakes = heapq.nlargest(_MOST_MISTAKES, result.mistakes, lambda each: each.score)

    def result(self) -> Evaluation:
        if not self._result.count:
            name, error = next(iter(self._result.errors.items()))
            raise LayerbookError(f"no input could be scored. {name}: {error}")
        return self._result

    def _expected(self) -> Iterator[str]:
        """The label of each of the job's rows."""
        sources = self.job.sources
        files, counts = zip(*sources.sample_counts())
        if self._is_folder:
            names = labelled.class_names(files, self._root)
            return chain.from_iterable(repeat(name, n or 1) for name, n in zip(names, counts))
        (columns,) = sources.columns.values()
        if columns.count != sources.count:
            raise LayerbookError(
                f"{self._root} names a file of several samples, which one label cannot be for"
            )
        return columns.cells(self._column or "")


def _indices(names: Collection[str], labels: Sequence[str], are_named: bool) -> dict[str, int]:
    """The class that each name stands for: the one with that label, or else with that index."""
    exact: dict[str, list[int]] = {}
    alike: dict[str, list[int]] = {}
    for i, label in enumerate(labels):
        exact.setdefault(label, []).append(i)
        alike.setdefault(tables.plain(label), []).append(i)
    # Where labels are themselves numbers, an index could be taken for another class's label.
    has_indices = all(numbers.number(label) in (None, i) for i, label in enumerate(labels))
    found, problems = {}, list[str]()
    for name in sorted(names):
        number = numbers.number(name)
        by_index = (
            [int(number)]
            if has_indices and number is not None and number in range(len(labels))
            else []
        )
        match exact.get(name) or alike.get(tables.plain(name)) or by_index:
            case [index]:
                found[name] = index
            case []:
                hint = suggestion(name, labels) if len(problems) < 5 else ""
                problems.append(f"the model has no class {name:.80}{hint}")
            case several:
                problems.append(f"classes {several} share the label {name:.80}; use the index")
    if problems:
        known = (
            f"its labels are {listing(labels, 8)}"
            if are_named
            else "it has no labels, so give them with --labels"
        )
        more = [f"and so for {len(problems) - 5} more"] if problems[5:] else []
        raise LayerbookError("\n".join([*problems[:5], *more, known]))
    return found


def evaluate(
    model: Layer | str | os.PathLike[str],
    source: str | os.PathLike[str],
    label_column: str | None = None,
    **settings: Any,
) -> Evaluation:
    """Score a classifier on a folder of class folders, or on a CSV file with a column "label".

    The settings are a run config's, such as `column`, `labels` and `precision`.
    """
    scorer = Scorer(model, source, label_column, **settings)
    for rows in scorer.job.batches():
        scorer.add(rows)
    return scorer.result()
