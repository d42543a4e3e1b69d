"""The preprocessing that one of transformers' image processors does.

Processors read the same settings in different ways, so each reading is tried against the processor.
"""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np
import transformers
from PIL import Image

from layerbook.errors import FormatError
from layerbook.inference.config import MAX_PIXELS
from layerbook.inference.images.decoding import opened
from layerbook.inference.images.preprocessing import preprocessed
from layerbook.layers.preprocessing import Preprocessing
from layerbook.ops.graph import Array

# Wide, tall and very wide, with sides that leave odd margins for a crop.
_PROBES = (170, 256), (331, 203), (97, 251), (300, 305), (120, 133)


def read(name: str, config: Any) -> tuple[Preprocessing | None, tuple[int, int, int]]:
    """The steps, if they can be expressed, and the shape of an image that the model takes."""
    vision = getattr(config, "vision_config", None) or getattr(config, "encoder", config)
    channels = getattr(vision, "num_channels", 3)
    try:
        processor = transformers.AutoImageProcessor.from_pretrained(
            name, trust_remote_code=False, backend="pil"
        )
    except (OSError, ValueError):  # there is none, or it needs the repository's own code
        size = getattr(vision, "image_size", 224)
        height, width = (size, size) if isinstance(size, int) else size
        return None, (channels, height, width)
    rng = np.random.default_rng(0)
    probes = [Image.fromarray(rng.integers(0, 256, (*size, 3), np.uint8)) for size in _PROBES]
    probes = [x.convert("L" if channels == 1 else "RGB") for x in probes]
    results = [np.asarray(processor(x)["pixel_values"][0]) for x in probes]
    if results[0].ndim != 3:
        raise FormatError("its input is no single image; call lb.from_torch on it, with an example")
    for steps in _readings(processor, channels):
        if all(_gives(steps, x, y) for x, y in zip(probes, results)):
            return steps, results[0].shape
    return None, results[0].shape


def _readings(processor: Any, channels: int) -> Iterator[Preprocessing]:
    def setting(name: str, switch: str, default: Any = None) -> Any:
        value = getattr(processor, name, None) if getattr(processor, switch, False) else None
        return default if value is None else value

    size, crop = setting("size", "do_resize", {}), setting("crop_size", "do_center_crop", {})
    shorter, cropped = size.get("shortest_edge"), _sides(crop)
    geometries = [
        {"resize": shorter or _sides(size), "longest": size.get("longest_edge"), "crop": cropped}
    ]
    if shorter:  # ConvNeXt's and PoolFormer's, for which it is the final size
        larger = int(shorter / (getattr(processor, "crop_pct", None) or 1))
        geometries += [{"resize": larger, "crop": cropped or shorter}, {"resize": (shorter,) * 2}]
    for geometry in geometries:
        with suppress(TypeError, ValueError):  # a setting that has no like in ours
            yield Preprocessing.model_validate(
                geometry
                | {
                    "filter": Image.Resampling(setting("resample", "do_resize", 2)).name,
                    "crop_rounding": "Down" if geometry.get("crop") else "Even",
                    "bands": "Grey"
                    if channels == 1
                    else "BGR"
                    if getattr(processor, "do_flip_channel_order", False)
                    else "RGB",
                    "divisor": round(1 / setting("rescale_factor", "do_rescale", 1), 6),
                    "mean": np.ravel(setting("image_mean", "do_normalize", 0.0)).tolist(),
                    "std": np.ravel(setting("image_std", "do_normalize", 1.0)).tolist(),
                }
            )


def _sides(size: Any) -> tuple[int, int] | None:
    return (size["height"], size["width"]) if size.get("height") else None


def _gives(steps: Preprocessing, probe: Image.Image, expected: Array) -> bool:
    try:
        actual = preprocessed(opened(probe, MAX_PIXELS), steps, MAX_PIXELS)
    except FormatError:  # as for a crop that is larger than the image
        return False
    return actual.shape == expected.shape and np.allclose(actual, expected, atol=1e-4)
