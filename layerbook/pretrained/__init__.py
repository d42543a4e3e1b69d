"""Pretrained models from timm and transformers, by `from_torch`. Both are imported on first use."""

import importlib

from layerbook.errors import FormatError, LayerbookError
from layerbook.pretrained.checkpoint import Checkpoint

__all__ = ["Checkpoint", "fetch", "is_named"]
from layerbook.serialization.files import LIBRARIES, naming


def is_named(source: str) -> bool:
    return source.startswith(LIBRARIES)


def fetch(source: str) -> Checkpoint:
    """The module that "timm:NAME" or "transformers:NAME" names. No code is taken from the hub."""
    library, _, name = source.partition(":")
    with naming(source):
        if not name:
            raise FormatError("needs a model's name after the colon")
        try:
            reader = importlib.import_module(f"{__name__}.from_{library}")
        except ImportError as error:
            raise FormatError(
                f'this needs {library} and PyTorch ({error}): pip install "layerbook[{library}]"'
            ) from None
        try:
            checkpoint: Checkpoint = reader.fetch(name)
        except LayerbookError:
            raise
        except Exception as error:  # neither library has a base for its own
            said = str(error).strip().partition("\n\n")[0][:1000] or type(error).__name__
            raise FormatError(f"{library} cannot load this model: {said}") from error
    return checkpoint
