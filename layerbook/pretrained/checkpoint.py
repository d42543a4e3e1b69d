"""A library's module, with all that is needed to make a model file of it."""

import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from layerbook.errors import FormatError, LayerbookError
from layerbook.layers import DAGNetwork, Layer
from layerbook.layers.fields import SampleShape
from layerbook.layers.signature import BATCH
from layerbook.ops.graph import Array
from layerbook.serialization.pytorch import from_torch

_IMAGE_SIZES = {2: "H", 3: "W"}


class Argument(NamedTuple):
    example: Array
    free: dict[int, str]
    """The name of each axis that is to be free, if the module allows that."""

    def resized(self, shape: SampleShape) -> "Argument":
        lengths = [n or own for n, own in zip(shape, self.example.shape[1:])]
        names = (_IMAGE_SIZES if len(shape) == 3 else {}) | self.free
        free = {axis: name for axis, name in names.items() if not axis or not shape[axis - 1]}
        return Argument(np.resize(self.example, (len(self.example), *lengths)), free)


def image(shape: Sequence[int], is_free: bool = True) -> Argument:
    sizes = _IMAGE_SIZES if is_free else {}
    return Argument(np.zeros((2, *shape), np.float32), {0: BATCH} | sizes)


def licence_of(name: str) -> str | None:
    """As the model card of a repository or a folder has it."""
    from huggingface_hub import ModelCard

    with suppress(Exception):  # a card may be missing or malformed, and is not needed
        card = ModelCard.load(os.path.join(name, "README.md") if os.path.isdir(name) else name).data
        licence = card.get("license_name") or card.get("license")
        return licence if isinstance(licence, str) else ", ".join(licence)
    return None


@dataclass
class Checkpoint:
    library: str
    module: Any
    """A call with the `arguments` and `options` gives a dict of tensors."""
    arguments: dict[str, Argument]
    fields: dict[str, Any]
    """The network's own: its name, labels, preprocessing and so on."""
    options: dict[str, Any] = field(default_factory=dict)
    input_name: str | None = None
    """For the first input, in the place of its argument's."""
    notes: list[str] = field(default_factory=list)
    """What the user should know that the network lacks."""

    def __str__(self) -> str:
        return f"the original in {self.library}"

    def __call__(self, inputs: Sequence[Array]) -> Sequence[Array]:
        import torch

        tensors = dict(zip(self.arguments, map(torch.tensor, inputs)))
        try:
            with torch.no_grad():
                return [y.numpy() for y in self.module(**tensors, **self.options).values()]
        except Exception as error:  # the module's own code may raise anything
            raise LayerbookError(f"{self.library} cannot run this input: {error}") from error

    def plausible(self, inputs: Sequence[Array]) -> list[Array]:
        """Random inputs, with a mask and token types such as a tokenizer gives for padded text."""
        arrays = dict(zip(self.arguments, inputs))
        if (mask := arrays.get("attention_mask")) is not None:
            lengths = np.maximum(mask.shape[1] - np.arange(len(mask)), 1)
            arrays["attention_mask"] = (np.arange(mask.shape[1]) < lengths[:, None]).astype(
                mask.dtype
            )
        if "token_type_ids" in arrays:
            arrays["token_type_ids"] = np.sort(arrays["token_type_ids"] % 2)
        return [*arrays.values()]

    def resize(self, shapes: Sequence[SampleShape]) -> None:
        """Ask for samples of these shapes, in which None is a free length."""
        ranks = [each.example.ndim - 1 for each in self.arguments.values()]
        if [*map(len, shapes)] != ranks:
            takes = (f"{name} {each.example.shape[1:]}" for name, each in self.arguments.items())
            raise FormatError(f"--input-shape needs shapes like those of {', '.join(takes)}")
        self.arguments = {
            name: each.resized(shape) for (name, each), shape in zip(self.arguments.items(), shapes)
        }

    def network(self) -> Layer:
        """With as many free lengths as the module allows. An image's are given up first."""
        wanted = [each.free for each in self.arguments.values()]
        choices = [
            [{axis: name for axis, name in axes.items() if axis < rank} for axes in wanted]
            for rank in (4, 2, 1, 0)
        ]
        *freer, fixed = (free for i, free in enumerate(choices) if free not in choices[:i])
        for free in freer:
            with suppress(LayerbookError):
                network = self._converted(free)
                break
        else:
            network = self._converted(free := fixed)
        inputs = [*network.input_ports()]
        if free != wanted:
            shapes = " and ".join(f"({', '.join(map(str, x.shape or ()))})" for x in inputs)
            self.notes.append(f"it takes only {shapes}, and could not be converted for other sizes")
        fields = dict(self.fields)
        if self.input_name and network.signature:
            inputs[0] = inputs[0].replace(name=self.input_name)
            fields["signature"] = network.signature.replace(inputs=inputs)
            if isinstance(network, DAGNetwork):  # whose links have the old name
                fields["inputs"] = network.inputs
        return network.replace(**fields)

    def _converted(self, free: list[dict[int, str]]) -> Layer:
        from torch.export import Dim

        dims = {name: Dim(name) for axes in free for name in axes.values()}
        shapes: dict[str, Any] = dict.fromkeys(self.options)
        examples = {}
        for (name, argument), axes in zip(self.arguments.items(), free):
            shapes[name] = {axis: dims[length] for axis, length in axes.items()}
            examples[name] = argument.example if axes else argument.example[:1]
        return from_torch(self.module, dynamic_shapes=shapes, **examples, **self.options)
