"""Runs of layers that are really one, such as an attention that an exporter has spelt out.

`idioms.py` sees each layer as it is added. The rules here run on the whole graph afterwards, when
it is known what else uses each value.
"""

from collections.abc import Sequence

from layerbook.serialization.building.builder import Builder
from layerbook.serialization.building.patterns import (
    attention,
    elementwise,
    heads,
    masks,
    movement,
    positions,
    rotary,
)
from layerbook.serialization.building.patterns.rewriting import Rewriter
from layerbook.serialization.building.values import Variable

_PASSES = (
    (elementwise.normalization, elementwise.affine, elementwise.tanh_gelu, attention.spelt_out),
    (positions.gather_in_order, rotary.rotation, rotary.grouped_heads),
    (masks.plain_mask, positions.gather_by_sample),
    (heads.joined,),
    (movement.shortest, movement.pixel_shuffle, movement.on_last_axis, movement.one_entry),
    (heads.with_projections,),
    (heads.with_output,),
    (movement.shortest,),
)


def simplified(
    builder: Builder, outputs: Sequence[Variable]
) -> tuple[list[Variable], list[Variable]]:
    """The steps that the outputs need, in order, and those outputs."""
    rewriter = Rewriter(builder, outputs)
    with builder.facts.active():
        for rules in _PASSES:
            rewriter.apply(rules)
    return [x for x in builder.variables if x.layer], rewriter.outputs
