"""The choice of the layers that become Int8.

A quarter of the samples show the ranges of values and guide the rounding of weights. The others,
which that rounding has not seen, show what each layer costs in accuracy. Errors add roughly in
squares, so layers are taken in order of speed gained for squared error added, until what is allowed
is spent. The result is then run, and if it does worse than predicted, less is spent.
"""

import logging
import time
from collections.abc import Mapping, Sequence
from math import inf
from numbers import Real
from typing import Any, Literal, overload

import numpy as np

from layerbook.compiled import CompiledLayer, Prepared
from layerbook.engines import Plan
from layerbook.errors import LayerbookError
from layerbook.layers import Layer
from layerbook.layers.base import require_finite
from layerbook.layers.batching import with_free_batch
from layerbook.layers.tree import AnyLayer, Tree
from layerbook.ops.graph import Array, Graph
from layerbook.ops.types import is_float
from layerbook.quantizing import graphs, sensitivity, storing
from layerbook.quantizing.promises import (
    AGREEMENT,
    Promise,
    Verdict,
    judged_values,
    promises_for,
    verdict,
)
from layerbook.quantizing.report import Report
from layerbook.quantizing.rounding import Moments, in_int8
from layerbook.quantizing.samples import Inputs, Samples, samples_of
from layerbook.quantizing.survey import Survey, surveyed

_MOST_SURVEYED = 16
# A layer may take this many times as large a share of the allowed error as it has of the gain. In
# resnet50, one would take half of the first for a sixtieth of the second.
_DEAREST = 5
_ATTEMPTS = 4  # with some layers in Int8, before none is


@overload
def quantize(
    model: AnyLayer,
    *samples: Any,
    agreement: float | None = None,
    error: float | None = None,
    device: str | None = None,
    report: Literal[False] = False,
    **reading: Any,
) -> AnyLayer: ...
@overload
def quantize(
    model: AnyLayer,
    *samples: Any,
    agreement: float | None = None,
    error: float | None = None,
    device: str | None = None,
    report: Literal[True],
    **reading: Any,
) -> tuple[AnyLayer, Report]: ...
def quantize(
    model: AnyLayer,
    *samples: Any,
    agreement: float | None = None,
    error: float | None = None,
    device: str | None = None,
    report: bool = False,
    **reading: Any,
) -> AnyLayer | tuple[AnyLayer, Report]:
    """A smaller and faster copy of a model: Int8 in the layers that can take it, and else Half.

    `samples` are what a call takes (an array, several, or a dict), a list of batches, or what a job
    takes (files, folders and globs). On other inputs of their kind, a classifier's best class is
    Float's with a chance of `agreement`, 0.97 by default. Any other output is within a relative
    `error` of Float's, 0.03 by default. If even Half is too coarse, the model stays as it is, with
    a warning. With `report`, the result is the model and a Report. Further settings are a job's
    for reading files, such as `column`.
    """
    if not isinstance(model, Layer):
        raise LayerbookError(f"quantize needs a layer, such as lb.load gives; got {model!r:.40}")
    for name, bound in ("agreement", agreement), ("error", error):
        is_number = isinstance(bound, Real) and not isinstance(bound, bool)
        if bound is not None and not (is_number and 0 < bound <= 1):
            raise LayerbookError(f"{name} must be above 0 and at most 1, got {bound!r:.40}")
    require_finite(model.check().parameters())
    with np.errstate(all="ignore"):  # NaN and infinities are judged, and break their promise
        search = _Search(model, samples, agreement, error, device, reading)
        small, run, found = search.best()
    result: Any = small
    return (result, search.report(small, run, found)) if report else result


class _Search:
    def __init__(
        self,
        model: Layer,
        given: Sequence[Any],
        agreement: float | None,
        error: float | None,
        device: str | None,
        reading: Mapping[str, Any],
    ) -> None:
        self.original, self.device, self.agreement = model, device, agreement or AGREEMENT
        self.model = storing.in_float(model)
        self.tree, self.run = Tree(self.model), self._compiled(self.model)
        samples = samples_of(self.model, given, device, reading)
        self.first = next(iter(samples))
        program = graphs.prepared_for(self.run, self.first).program
        self.promises = promises_for(program, agreement, error)
        _learn(self.run, samples, self.promises)
        self.seen, unseen = samples.split(min(max(len(samples) // 4, 1), _MOST_SURVEYED))
        self.unseen = unseen or self.seen

    def _compiled(self, model: Layer) -> CompiledLayer:
        return with_free_batch(model).compile(self.device)

    def best(self) -> tuple[Layer, CompiledLayer, Verdict]:
        survey = surveyed(self.run, self.seen)
        halves, wide = storing.halved(self.tree, survey.out_of_range)
        integers, costs = self._candidates(survey, [p for p in survey.gains if p not in wide])
        output = self.original.output_precision or self.original.precision
        output = "Double" if output == "Double" else "Float"
        budget = 1.0
        for attempt in range(_ATTEMPTS + 1):
            chosen = _chosen(costs, survey.gains, budget) if attempt < _ATTEMPTS else []
            taken = {path: integers[path] for path in chosen}
            small = storing.narrowed(self.model, halves, wide, taken, output)
            found = self._judged(run := self._compiled(small))
            if (found.cautious_load if chosen else found.load) <= 1:
                return small, run, found
            if not chosen:
                break
            # One unlucky sample can make a load look large, so the first cuts are limited.
            cut = max(0.8 / found.cautious_load**2, 0.4 ** (attempt + 1))
            budget = cut * sum(costs[path] for path in chosen)
        logging.getLogger("layerbook").warning(
            "layerbook: even Half would not be as accurate as asked, so the model stays as it is"
        )
        return self.original, (run := self._compiled(self.original)), self._judged(run)

    def _candidates(
        self, survey: Survey, paths: Sequence[str]
    ) -> tuple[dict[str, tuple[Array, Array]], dict[str, float]]:
        """For each of these layers, its integers and scales, and its cost in accuracy."""
        integers, rounded = {}, {}
        for path in paths:
            layer, moments = self.tree.layers[path], survey.moments.pop(path)
            weight = graphs.by_output(layer, self.tree.weights[self.tree.key(path, "weight")].array)
            if self.unseen is self.seen:  # nothing could show whether the rounding generalises
                moments = Moments()
            whole, scales = in_int8(weight, getattr(layer, "groups", 1), moments)
            integers[path] = graphs.by_output(layer, whole), scales
            rounded[path] = graphs.by_output(layer, (whole.T * scales).T)
        costs = sensitivity.costs(self.run, self.unseen, self.promises, rounded) if paths else {}
        return integers, costs

    def _judged(self, run: CompiledLayer) -> Verdict:
        answers = ((graphs.outputs_of(self.run, x), graphs.outputs_of(run, x)) for x in self.unseen)
        return verdict(self.promises, answers, self.agreement)

    def report(self, small: Layer, run: CompiledLayer, found: Verdict) -> Report:
        tree = Tree(small)
        precisions = {}
        for path in tree.holders.values():
            stated = (tree.layers[at].precision for at in tree.lineage(path))
            precisions[path] = next((each for each in stated if each != "Auto"), "Float")
        seconds = _least_seconds([run, self.run], self.first)
        sizes = (
            sum(t.array.nbytes for t in m.parameters().values()) for m in (small, self.original)
        )
        accuracy = found.agreement, found.expected_agreement, found.error
        return Report(
            precisions, len(self.unseen), *accuracy, seconds[0], seconds[1], run.device, *sizes
        )


def _learn(run: CompiledLayer, samples: Samples, promises: Sequence[Promise]) -> None:
    """Show the promises Float's values. Some lie inside the model if it gives integers."""

    @graphs.for_each_shape
    def planned(prepared: Prepared) -> Plan:
        ends = tuple(judged_values(prepared.program))
        return prepared.engine.prepare(Graph(prepared.program.graph.inputs, ends))

    for number, inputs in enumerate(samples):
        values = graphs.outputs_of(run, inputs)
        if not all(is_float(y.dtype) for y in values):
            prepared = graphs.prepared_for(run, inputs)
            values = graphs.on_host(planned(prepared), graphs.graph_inputs(prepared, inputs))
        if any(np.isnan(y).any() for y in values):
            raise LayerbookError(f"the model gives NaN in Float for sample {number}; leave it out")
        for promise in promises:
            promise.learn(values[promise.position])


def _chosen(costs: Mapping[str, float], gains: Mapping[str, float], budget: float) -> list[str]:
    chosen, total = [], sum(gains.values())
    for path in sorted(costs, key=lambda path: costs[path] / gains[path]):
        # A cost of 0 means that the samples do not exercise the layer, so nothing is known of it.
        if 0 < costs[path] < min(budget, _DEAREST * gains[path] / total):
            chosen.append(path)
            budget -= costs[path]
    return chosen


def _least_seconds(runs: Sequence[CompiledLayer], inputs: Inputs) -> list[float]:
    """They take turns, so that other work on the machine slows them alike."""
    least = [inf] * len(runs)
    for _ in range(5):
        for i, run in enumerate(runs):
            for _ in range(2):  # the first call brings the weights into the cache
                start = time.perf_counter()
                graphs.outputs_of(run, inputs)
                least[i] = min(least[i], time.perf_counter() - start)
    return least
