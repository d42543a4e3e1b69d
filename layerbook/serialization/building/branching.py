"""Networks that take one way or another, by their free lengths or by a value that they compute."""

from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from layerbook import dims
from layerbook import layers as L
from layerbook.dims import Dim, Length
from layerbook.dims.algebra import lowest, names_in, normalized
from layerbook.errors import FormatError
from layerbook.layers.fields import LARGEST
from layerbook.layers.signature import BATCH, numbered
from layerbook.ops.types import INT64
from layerbook.serialization.building.assembly import assembled
from layerbook.serialization.building.builder import Builder
from layerbook.serialization.building.operators.arithmetic import negation
from layerbook.serialization.building.operators.movement import unsqueezed
from layerbook.serialization.building.values import FIX_SIZE, Operand, Unranked, Variable, is_fixed


@dataclass(frozen=True, eq=False)
class Condition:
    """That a length equals a number, or is at least that number; or, if `negated`, the opposite."""

    length: Dim
    relation: Literal["==", ">="]
    number: int
    negated: bool = False

    @classmethod
    def of(cls, truth: Dim) -> "Condition":
        """The comparison that a length of 0 or 1 came from, in the form that proofs can use."""
        difference, negated = truth - 1, False
        while True:
            factor, body, constant = normalized(difference)
            least = -(constant // factor)
            if all(c < 0 for c in body.terms.values()):
                body, least, negated = -body, 1 - least, not negated
            ((atom, *others), _), *more = body.terms.items()
            if not (others or more) and atom.kind == "//" and is_fixed(atom.arguments[1]):
                difference = atom.arguments[0] - least * atom.arguments[1]
                continue
            if others or more or atom.kind not in ("min", "max"):
                return cls(body, ">=", least, negated)
            a, b = sorted(atom.arguments, key=lambda n: isinstance(n, int))
            if isinstance(b, int) and (b >= least) == (atom.kind == "min"):
                difference = a - least
            elif atom.kind == "max" and least == 1 and dims.known_equal(a, -b):  # abs(a) >= 1
                a = a if any(c > 0 for m, c in a.terms.items() if m) else b
                constant = normalized(a)[2]
                return cls(a - constant, "==", -constant, not negated)
            else:
                return cls(body, ">=", least, negated)

    def __invert__(self) -> "Condition":
        return replace(self, negated=not self.negated)

    def __str__(self) -> str:
        if self.negated and self.relation == ">=":
            return f"{self.length} <= {self.number - 1}"
        return f"{self.length} {'!=' if self.negated else self.relation} {self.number}"

    def _as_fact(self) -> tuple[Length, Literal["==", "!=", ">="]]:
        difference = self.length - self.number
        if self.relation == "==":
            return difference, "!=" if self.negated else "=="
        return -1 - difference if self.negated else difference, ">="

    def proved(self, builder: Builder) -> bool | None:
        return builder.facts.proved(*self._as_fact())

    def assumed(self, builder: Builder) -> Builder:
        """A fork of a builder, for the sizes at which this holds."""
        if builder.batch and BATCH in names_in(self.length):
            raise FormatError("what it does depends on the batch")
        if not builder.is_brief(self.length) or abs(self.number) >= LARGEST:
            raise FormatError(f"its condition is too long an expression; {FIX_SIZE}")
        fork = builder.forked()
        with fork.facts.active():
            fork.facts.expect(*self._as_fact(), self.__str__)
        return fork

    def switch(self, then: L.Layer, otherwise: L.Layer) -> L.SwitchLayer:
        if self.negated == (self.relation == "=="):  # it holds in no one range that has an end
            return (~self).switch(otherwise, then)
        least, most = int(max(lowest(self.length), -LARGEST)), self.number - 1
        span = (least, most) if self.negated else (self.number, self.number)
        return L.SwitchLayer(length=repr(self.length), ranges=(span,), layers=(then, otherwise))


@dataclass
class Branch:
    """What a fork of a builder went on to give."""

    builder: Builder
    outputs: Sequence[Variable]

    def steps(self, trunk: Builder) -> list[Variable]:
        """The variables of its own that its outputs need."""
        needed = set(self.outputs)
        own = self.builder.variables[len(trunk.variables) :]
        for x in reversed(own):
            needed.update(x.inputs if x in needed else ())
        return [x for x in own if x in needed]

    def taken(self, trunk: Builder) -> list[Variable]:
        """What it takes from before the fork."""
        steps = dict.fromkeys(self.steps(trunk))
        used = *(x for step in steps for x in step.inputs), *self.outputs
        return [x for x in dict.fromkeys(used) if x not in steps]

    def network(self, trunk: Builder, taken: Sequence[Variable], name: str) -> L.Layer:
        part = copy(self.builder)
        names = numbered("input", len(taken))
        part.inputs = [Variable(x.shape, x.dtype, name) for x, name in zip(taken, names)]
        part.variables = self.steps(trunk)
        own = dict(zip(taken, part.inputs))
        for step in part.variables:
            step.inputs = tuple(own.get(x, x) for x in step.inputs)
        requires = tuple(part.requires[len(trunk.requires) :])
        fields = {"name": name, "signature": L.Signature(requires=requires) if requires else None}
        return assembled(part, [own.get(y, y) for y in self.outputs], fields, is_part=True)


def switched(
    builder: Builder, condition: Condition, then: Branch, otherwise: Branch
) -> list[Variable]:
    """The outputs of a layer that runs one of two branches, which assumed a condition and not."""
    outputs: list[Variable] = []
    for a, b in zip(then.outputs, otherwise.outputs, strict=True):
        if a.dtype != b.dtype:
            raise FormatError(f"one branch gives {a.dtype} where the other gives {b.dtype}")
        if a.ndim != b.ndim or Unranked in (type(a), type(b)):
            outputs.append(Unranked((), a.dtype, ""))
            continue
        lengths = zip(a.shape, b.shape)
        shape = tuple(_either(builder, condition, (then, m), (otherwise, n)) for m, n in lengths)
        outputs.append(Variable(shape, a.dtype, ""))
    taken = [*dict.fromkeys([*then.taken(builder), *otherwise.taken(builder)])] or builder.inputs[
        :1
    ]
    networks = then.network(builder, taken, "then"), otherwise.network(builder, taken, "else")
    return builder.placed(condition.switch(*networks), tuple(taken), outputs)


def _either(builder: Builder, condition: Condition, *sides: tuple[Branch, Length]) -> Length:
    """A length that is the first branch's where a condition holds, and else the second's."""
    (_, a), (_, b) = sides
    if repr(a) == repr(b):
        return a
    if not (builder.is_brief(a) and builder.is_brief(b)):
        return builder.new_length(0)
    for (branch, _), other in zip(sides, (b, a)):
        with branch.builder.facts.active():
            if dims.known_equal(a, b):
                return other
    difference = condition.length - condition.number
    fails = dims.minimum(
        abs(difference) if condition.relation == "==" else dims.maximum(-difference, 0), 1
    )
    return b + (a - b) * fails if condition.negated else a + (b - a) * fails


def required(builder: Builder, condition: Condition, only: Branch) -> list[Variable]:
    """The outputs of the only branch that can run. Calls must then meet its condition."""
    only.builder.requires.insert(len(builder.requires), str(condition))
    builder.adopt(only.builder)
    return list(only.outputs)


def only_if(builder: Builder, holds: Operand, x: Variable) -> Variable:
    """x, in a call that fails unless a boolean that it computes is true.

    Indices are the one thing that engines check as they run, so this takes entry 0 or 1 of one.
    """
    index = builder.cast(builder.variable(negation(builder, holds)), INT64)
    entries = builder.variable(unsqueezed(builder, x, [0]))
    label, builder.label = builder.label, "no_branch_fits_these_inputs"  # as the error will say
    y = builder.append(L.GatherLayer(axis=0), (entries, index), x.dtype)
    builder.label = label
    return y


def masked(builder: Builder, holds: Variable, x: Variable) -> Variable:
    """An input for a branch that is computed even when it is not taken, on harmless values.

    An index of 0 is in range, and no NaN that the branch makes can reach the gradient of x.
    """
    harmless = builder.variable(np.array(x.dtype.kind == "f", x.dtype))
    return builder.append(L.SelectLayer(), (holds, x, harmless), x.dtype)
