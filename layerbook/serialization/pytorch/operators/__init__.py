"""ATen's operators, each as calls to the builder's."""

from layerbook.serialization.pytorch.operators import (  # noqa: F401 (they register their operators)
    creation,
    elementwise,
    indexing,
    movement,
    normalization,
    products,
    reductions,
    sequences,
    windows,
)
