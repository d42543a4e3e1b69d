from dataclasses import dataclass

import numpy as np

import layerbook as lb


@dataclass(frozen=True)
class Fixed:
    """An input with set values, such as lengths, which has no gradient."""

    values: list


class Case:
    """A layer and the shapes of its inputs, batch included.

    positive: it needs inputs above 0. training: it is run in training mode.
    mixes_samples: a sample's output depends on the other samples or on its place among them.
    """

    def __init__(self, layer, *shapes, positive=False, training=False, mixes_samples=False):
        self.architecture, self.positive, self.given = layer, positive, shapes
        self.shapes = [np.shape(s.values) if isinstance(s, Fixed) else s for s in shapes]
        self.options = {"training": True, "seed": 5} if training else {}
        self.mixes_samples = mixes_samples or training

    def __repr__(self):
        layer = self.architecture
        return f"{type(layer).__name__}-{layer.mode}" + ("-training" if self.options else "")

    @property
    def layer(self) -> lb.Layer:
        """With weights, none of them the 0 or 1 that would hide a mistake."""
        layer = self.architecture.initialized(input_shape=[shape[1:] for shape in self.shapes])
        rng = np.random.default_rng(1)
        return layer.with_parameters(
            {
                key: tensor.array + rng.uniform(0.02, 0.2, tensor.shape).astype(tensor.dtype)
                for key, tensor in layer.parameters().items()
            }
        )

    def inputs(self, dtype=np.float64):
        rng = np.random.default_rng(0)

        def make(shape):
            if isinstance(shape, Fixed):
                return np.array(shape.values)
            x = rng.uniform(0.2, 3, shape) if self.positive else rng.normal(0, 2, shape)
            return x.astype(dtype)

        return [make(shape) for shape in self.given]
