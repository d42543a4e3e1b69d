"""A model from timm, which loads safetensors, or else a pickle that may hold only tensors."""

import inspect
import math
import os
from typing import Any

import timm

from layerbook.layers.preprocessing import Preprocessing
from layerbook.pretrained.checkpoint import Checkpoint, image, licence_of


def fetch(name: str) -> Checkpoint:
    """By timm's own name, a repository's, or a folder's."""
    folder = os.path.expanduser(name)
    if "/" in name and ":" not in name:
        name = f"local-dir:{folder}" if os.path.isdir(folder) else f"hf-hub:{name}"
    module = timm.create_model(name, pretrained=True).eval()
    config, data = module.pretrained_cfg, timm.data.resolve_model_data_config(module)
    is_classifier = module.num_classes > 0
    module.register_forward_hook(lambda _, __, y: {"logits" if is_classifier else "embedding": y})
    full_name = ".".join(filter(None, (config["architecture"], config.get("tag"))))
    repository = config.get("hf_hub_id")
    # Of a model that someone else trained, neither the classes nor the loss can be told.
    is_timms = not name.startswith("local-dir:") and (repository or "timm/").startswith("timm/")
    fields = {
        "name": full_name,
        "description": config.get("description") or f"{full_name}, from timm",
        "source": repository and f"https://huggingface.co/{repository}",
        "licence": licence_of(name.partition(":")[2]) if ":" in name else config.get("license"),
        "labels": _labels(module, is_timms) if is_classifier else None,
        "scores": "Values" if not is_classifier else "Logits" if is_timms else None,
        "preprocessing": (steps := _preprocessing(data)),
    }
    argument = next(iter(inspect.signature(module.forward).parameters))
    example = image(data["input_size"], is_free=not config.get("fixed_input_size"))
    notes = [] if steps else [f"it has no preprocessing, since timm's cannot be expressed: {data}"]
    return Checkpoint("timm", module, {argument: example}, fields, input_name="input", notes=notes)


def _labels(module: Any, is_timms: bool) -> list[str] | None:
    config, classes = module.pretrained_cfg, range(module.num_classes)
    if names := config.get("label_names"):
        if isinstance(names, dict):
            names = [names.get(i, names.get(str(i), str(i))) for i in classes]
        return [*map(str, names)] if len(names) == len(classes) else None
    if not (is_timms and (subset := timm.data.infer_imagenet_subset(module))):
        return None
    imagenet = timm.data.ImageNetInfo(subset)
    return [imagenet.index_to_description(i).partition(",")[0] for i in classes]


def _preprocessing(data: dict[str, Any]) -> Preprocessing | None:
    """What `timm.data.create_transform` makes of a data config."""
    channels, height, width = data["input_size"]
    resize = tuple(math.floor(n / data["crop_pct"]) for n in (height, width))
    is_squashed = data["crop_mode"] == "squash"
    is_cropped = data["crop_mode"] == "center" and height == width
    filters = "bilinear", "bicubic", "nearest", "box", "lanczos"
    if not (
        (is_squashed or is_cropped) and channels in (1, 3) and data["interpolation"] in filters
    ):
        return None
    return Preprocessing(
        resize=resize if is_squashed else resize[0],
        filter=data["interpolation"].capitalize(),
        crop=height if height == width else (height, width),
        bands="RGB" if channels == 3 else "Grey",
        mean=tuple(map(float, data["mean"])),
        std=tuple(map(float, data["std"])),
    )
