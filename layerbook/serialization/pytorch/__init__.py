"""From a PyTorch module to a network of ordinary layers. PyTorch is imported on first use."""

from typing import Any

from layerbook.errors import LayerbookError
from layerbook.layers import Layer


def from_torch(
    module: Any, /, *example_inputs: Any, dynamic_shapes: Any = None, **named_inputs: Any
) -> Layer:
    """The network that computes what a `torch.nn.Module` does in inference.

    The examples are arguments for one call of the module. `dynamic_shapes` says which lengths are
    free, as in `torch.export.export`; by default the batch is, if the module allows that.
    An `ExportedProgram` may take the module's place, and needs neither.
    """
    try:
        import torch  # noqa: F401
    except ImportError as error:
        raise LayerbookError('from_torch needs PyTorch: pip install "layerbook[torch]"') from error
    from layerbook.serialization.pytorch.converting import converted

    return converted(module, example_inputs, named_inputs, dynamic_shapes)
