"""Whether a model can take its samples in batches of any size, with the same answer for each."""

from collections.abc import Sequence
from typing import NamedTuple, Self

from layerbook import dims
from layerbook.dims.algebra import lowest, names_in
from layerbook.dims.cases import Case, each_case
from layerbook.errors import ShapeError
from layerbook.layers.base import Layer
from layerbook.layers.lowering import Trace
from layerbook.layers.signature import BATCH
from layerbook.layers.tree import AnyLayer, Tree
from layerbook.ops.batching import keeps_samples_apart
from layerbook.ops.graph import FLOAT, Shape, Value, placeholder

_MOST_CASES = 8  # ways through a model that branches on a free length


class Batching(NamedTuple):
    is_safe: bool
    """The graph proves that no sample's answer depends on its batch: see `with_free_batch`."""
    fixed: int | None = None
    """Failing that, the one size of batch that the model takes, if it takes only one."""

    @classmethod
    def of(cls, model: Layer, samples: Sequence[Shape | None], *layers: str) -> Self:
        """For samples of these shapes, and the model's outputs or else those of these layers.

        A length may be a name. None stands for a scalar that all samples share.
        """
        batch: dims.Length = dims.named(BATCH)
        tree = Tree(with_free_batch(model))
        inputs = [placeholder(() if s is None else (batch, *s), FLOAT) for s in samples]

        def lowered() -> Sequence[Value] | None:
            trace = Trace(tree)
            try:
                outputs = trace.lower(inputs, FLOAT)
                taps = (tree.tap(name).chosen(trace.results) for name in layers)
                return [y for chosen in taps for y in chosen.values()] or outputs
            except Exception:  # a user's layer may fail in any way on a length that is no number
                return None

        def is_safe(case: Case, outputs: Sequence[Value] | None) -> bool:
            is_free = not any(BATCH in names_in(each.difference) for each in case.constraints)
            return is_free and bool(outputs) and keeps_samples_apart(inputs, outputs or ())

        cases = each_case(lowered)
        case, outputs = next(cases)
        if is_safe(case, outputs) and all(
            count < _MOST_CASES and is_safe(*each) for count, each in enumerate(cases)
        ):
            return cls(True)
        with case.active():
            least, most = lowest(batch), -lowest(-batch)
        is_required = outputs and least == most and not case.specialized
        stated = None if model.signature and model.signature.any_batch else stated_batch(model)
        return cls(False, int(least) if is_required else stated)

    def check_one_at_a_time(self) -> None:
        """Raise if there is no answer for one sample by itself."""
        if self.fixed and self.fixed > 1:
            raise ShapeError(
                f"the model takes batches of exactly {self.fixed}, in which a sample's answer may "
                "depend on the others; call it from Python, or export it for a batch of 1"
            )


def stated_batch(model: Layer) -> int | None:
    """The number that the signature has for the inputs' first axis, if it has one."""
    first = model.signature.batch if model.signature else None
    return first if isinstance(first, int) else None


def with_free_batch(model: AnyLayer) -> AnyLayer:
    """The model with a signature that lets calls have any batch, whether or not that is safe."""
    if model.signature is None or stated_batch(model) is None:
        return model
    signature = model.signature.replace(any_batch=True)
    return model.replace(signature=signature, input_shape=model.input_shape)
