"""The zoo's models, and their reference inputs and outputs."""

import numpy as np
import pytest
from PIL import Image

import layerbook as lb


def from_hub(name):
    try:
        return lb.load(name)
    except lb.WeightsError as error:
        if "could not be downloaded" in str(error):
            pytest.skip("needs the Hugging Face hub")
        raise


def prepared(photo, steps):
    """A landscape photo as timm prepares it."""
    image = Image.open(photo).convert("RGB")
    width = int(steps.resize * image.width / image.height)
    image = image.resize((width, steps.resize), Image.Resampling[steps.filter.upper()])
    left, top = (round((n - steps.crop) / 2) for n in image.size)
    pixels = np.array(image)[top : top + steps.crop, left : left + steps.crop] / steps.divisor
    return np.float32((pixels - steps.mean) / steps.std).transpose(2, 0, 1)[None]


def relative_error(logits, expected):
    return np.linalg.norm(logits - expected["logits"]) / np.linalg.norm(expected["logits"])
