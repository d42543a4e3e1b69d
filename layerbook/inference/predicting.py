"""`predict`: the classes of one image, without a job."""

import os
from weakref import WeakKeyDictionary

import numpy as np
from PIL import Image

from layerbook.compiled import CompiledLayer, on_default_device
from layerbook.errors import LayerbookError, ShapeError
from layerbook.inference import images
from layerbook.inference.classes import NOT_FINITE, TOP_K, Classes
from layerbook.inference.config import MAX_PIXELS
from layerbook.inference.rows import Prediction, log_note
from layerbook.layers import Layer
from layerbook.layers.batching import Batching, stated_batch
from layerbook.layers.image_input import ImageInput
from layerbook.ops.graph import Array
from layerbook.program import Call, Program

# Proving these can take longer than running the model, so they are kept for as long as its plans.
_IMAGE_INPUTS: WeakKeyDictionary[CompiledLayer, ImageInput] = WeakKeyDictionary()
_CLASSES: WeakKeyDictionary[Program, Classes] = WeakKeyDictionary()


def predict(
    model: Layer, path_or_image: str | os.PathLike[str] | Image.Image | Array, top_k: int = TOP_K
) -> tuple[Prediction, ...]:
    """The likeliest classes of one image, best first, using the model's own preprocessing.

    The image is a file, a Pillow image, or pixels of shape (height, width[, bands]).
    """
    if isinstance(top_k, bool) or not isinstance(top_k, int | np.integer) or top_k < 1:
        raise LayerbookError(f"top_k must be a whole number from 1, got {top_k!r:.40}")
    image = images.opened(path_or_image, MAX_PIXELS)
    if image.note:
        log_note(str(path_or_image), image.note)
    run = on_default_device(model)
    steps, dtype, _ = _image_input(run)
    x = _as_batch(model, images.preprocessed(image, steps, MAX_PIXELS, dtype))
    if isinstance(outputs := run(x), tuple):
        raise ShapeError(f"classes need one output, but the model has {len(outputs)}")
    program = run.prepared(Call(((x.shape, x.dtype),))).program
    if program not in _CLASSES:
        _CLASSES[program] = Classes.of(program.trace)
    classes = _CLASSES[program]
    classes.check(outputs.shape[1:])
    if not (best := classes.best(outputs[:1], top_k)[0]):
        raise LayerbookError(NOT_FINITE)
    return best


def _image_input(run: CompiledLayer) -> ImageInput:
    if run not in _IMAGE_INPUTS:
        found = ImageInput.of(run.layer)
        found.check()
        if found.doubt:
            log_note("predict", found.doubt)
        _IMAGE_INPUTS[run] = found
    return _IMAGE_INPUTS[run]


def _as_batch(model: Layer, sample: Array) -> Array:
    """The sample alone, or as many copies of it as the model's signature demands."""
    copies = 1 if model.signature and model.signature.any_batch else stated_batch(model) or 1
    if copies > 1:
        Batching.of(model, [sample.shape]).check_one_at_a_time()
    return np.stack([sample] * copies)
