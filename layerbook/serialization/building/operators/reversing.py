"""Reversing each sample of a padded batch within its own length."""

from typing import Literal

import numpy as np

from layerbook.errors import FormatError
from layerbook.ops.types import INT64
from layerbook.serialization.building.builder import Builder
from layerbook.serialization.building.operators.arithmetic import comparison, subtract, where
from layerbook.serialization.building.operators.constants import broadcast, steps
from layerbook.serialization.building.operators.indexing import gather_elements
from layerbook.serialization.building.operators.movement import unsqueezed
from layerbook.serialization.building.operators.table import operator
from layerbook.serialization.building.values import Operand, static


@operator("ReverseSequence")
def reverse_sequence(
    builder: Builder,
    x: Operand,
    lengths: Operand,
    *,
    batch_axis: Literal[0, 1] = 1,
    time_axis: Literal[0, 1] = 0,
) -> Operand:
    """A gather, whose check of its indices also refuses a length that is out of range."""
    if batch_axis == time_axis or x.ndim < 2 or lengths.ndim != 1:
        raise FormatError("needs a batch axis, another axis for time, and a vector of lengths")
    zero, one, longest = (
        np.array(0, INT64),
        np.array(1, INT64),
        static([x.shape[time_axis]], (), INT64),
    )
    times = unsqueezed(builder, steps(builder, zero, longest, one), [batch_axis])
    lengths = unsqueezed(builder, lengths, [time_axis])
    mirrored = subtract(builder, subtract(builder, lengths, one), times)
    places = where(builder, comparison("Less", builder, times, lengths), mirrored, times)
    places = where(builder, comparison("Less", builder, lengths, zero), longest, places)
    places = broadcast(builder, unsqueezed(builder, places, range(2, x.ndim)), x.shape)
    return gather_elements(builder, x, places, axis=time_axis)
