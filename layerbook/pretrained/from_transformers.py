"""A model from transformers, built only from the classes that the library itself has."""

import inspect
import os
import re
from functools import partial
from typing import Any

import numpy as np
import torch
import transformers

from layerbook.errors import FormatError, listing
from layerbook.layers.signature import BATCH
from layerbook.pretrained import processors, tasks
from layerbook.pretrained.checkpoint import Argument, Checkpoint, image, licence_of

_OWN_CODE = "it needs its repository's own code, which layerbook never runs"
_EXAMPLE_TOKENS = 11
_EXAMPLE_SAMPLES = 16_000  # a second of speech


def fetch(name: str) -> Checkpoint:
    """By a repository's name or a folder's."""
    transformers.logging.set_verbosity_error()  # what matters of its report on weights is raised
    is_folder = os.path.isdir(name := os.path.expanduser(name))
    module, lacks_pooler = _module(name)
    module.register_forward_hook(partial(_results, lacks_pooler))
    taken = inspect.signature(module.forward).parameters
    fields: dict[str, Any] = {
        "name": os.path.basename(os.path.abspath(name)),
        "description": f"{type(module).__name__}, from transformers",
        "source": None if is_folder else f"https://huggingface.co/{name}",
        "licence": licence_of(name),
        **_classes(module),
    }
    arguments, notes = _sequences(module), []
    has_two_towers = hasattr(module.config, "vision_config") and "pixel_values" in taken
    if module.main_input_name == "pixel_values" or has_two_towers:
        steps, shape = processors.read(name, module.config)
        # Windows are padded and shifted by the size, which is slow to trace and leaves few sizes.
        pixels = image(shape, is_free=not hasattr(module.config, "window_size"))
        if "input_ids" in arguments:  # as for CLIP, which compares each text with each image
            pixels.free[0] = "M"
        arguments["pixel_values"], fields["preprocessing"] = pixels, steps
        if not steps:
            notes.append(
                "it has no preprocessing: its image processor is missing, or cannot be expressed"
            )
    if module.main_input_name not in arguments:
        raise FormatError(
            f"the shape of its {module.main_input_name} is not known; "
            "call lb.from_torch on the module, with an example"
        )
    arguments = {key: arguments[key] for key in taken if key in arguments}
    fields["task"] = tasks.task(name, module, fields.get("scores"))
    if arguments.keys() <= tasks.TOKEN_INPUTS:
        fields["tokenizer"] = tasks.tokenizer(name, module)
        if not fields["tokenizer"]:
            notes.append("it has no tokenizer: there is none, or none that a tokenizer.json holds")
    elif "input_values" in arguments:
        fields["audio"] = tasks.audio(name)
    options = {"use_cache": False} if "use_cache" in taken else {}
    return Checkpoint("transformers", module, arguments, fields, options, notes=notes)


def _module(name: str) -> tuple[Any, bool]:
    """With the head that the checkpoint was saved with, and whether it was saved without pooler."""
    stated, _ = transformers.PreTrainedConfig.get_config_dict(name)
    (architecture, *_) = stated.get("architectures") or ["AutoModel"]
    # sentence-transformers drops a head that was left over from pretraining.
    if re.search("For[A-Z]|LMHead", architecture) and tasks.embedding(name):
        architecture = "AutoModel"
    kind = getattr(transformers, architecture, None)
    is_model = isinstance(kind, type) and issubclass(kind, transformers.PreTrainedModel)
    if "auto_map" in stated and not (
        is_model and stated.get("model_type") in transformers.CONFIG_MAPPING
    ):
        raise FormatError(_OWN_CODE)
    if not is_model and architecture != "AutoModel":
        raise FormatError(
            f"transformers {transformers.__version__} has no model {architecture:.80}"
        )
    if stated.get("quantization_config"):  # whose kernels may come from the hub
        raise FormatError("it is quantised; convert the model that it was made from")
    config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    model_class: Any = kind if is_model else transformers.MODEL_MAPPING[type(config)]
    module, found = model_class.from_pretrained(
        name,
        config=config,
        trust_remote_code=False,
        weights_only=True,
        dtype=torch.float32,
        # Left to the config, this could name a kernel on the hub.
        attn_implementation="sdpa" if model_class._supports_sdpa else "eager",
        output_loading_info=True,
    )
    # They would be random. A pooler's output can be dropped, and only training masks a spectrum.
    missing = sorted(found["missing_keys"])
    if needed := [key for key in missing if not re.search(r"^pooler\.|masked_spec_embed$", key)]:
        raise FormatError(
            f"the checkpoint lacks these weights of {architecture}: {listing(needed)}"
        )
    for each in module.modules():
        if hasattr(getattr(each, "config", None), "use_cache"):
            each.config.use_cache = False
    module.config.return_dict = True
    return module.eval(), any(key.startswith("pooler.") for key in missing)


def _results(lacks_pooler: bool, module: Any, inputs: Any, output: Any) -> dict[str, Any]:
    """The tensors among the outputs, less the hidden states if there is a head."""
    tensors = {key: y for key, y in output.items() if isinstance(y, torch.Tensor)}
    if lacks_pooler:
        tensors.pop("pooler_output", None)
    from_head = {key: y for key, y in tensors.items() if "hidden_state" not in key}
    return from_head if any("logits" in key for key in tensors) else tensors


def _sequences(module: Any) -> dict[str, Argument]:
    """The tokens or the sound that the module takes, and the tokens that its decoder does."""
    config, main = module.config, module.main_input_name
    arguments = {}
    if main == "input_ids":
        types = ["token_type_ids"] * (getattr(config, "type_vocab_size", 0) > 1)
        tokens = Argument(np.ones((2, _EXAMPLE_TOKENS), np.int64), {0: BATCH, 1: "T"})
        arguments = dict.fromkeys([main, "attention_mask", *types], tokens)
    elif main == "input_values" and hasattr(config, "conv_kernel"):
        sound = np.zeros((2, _EXAMPLE_SAMPLES), np.float32)
        arguments[main] = Argument(sound, {0: BATCH, 1: "T"})
    elif main == "input_features" and config.model_type == "whisper":
        shape = 2, config.num_mel_bins, 2 * config.max_source_positions
        arguments[main] = Argument(np.zeros(shape, np.float32), {0: BATCH})
    # Heads for classes and answers make their decoder's input from the encoder's.
    if config.is_encoder_decoder and not re.search("Classif|Answer", type(module).__name__):
        earlier = np.ones((2, _EXAMPLE_TOKENS - 4), np.int64)
        arguments["decoder_input_ids"] = Argument(earlier, {0: BATCH, 1: "S"})
    return arguments


def _classes(module: Any) -> dict[str, Any]:
    """The labels and scores of a head that has classes."""
    config, head = module.config, type(module).__name__
    if not any(task in head for task in ("Classification", "Detection", "Segmentation")):
        return {}
    labels = [str(config.id2label.get(i, i)) for i in range(config.num_labels)]
    classifier = getattr(module, "class_labels_classifier", None)
    if classifier is not None and classifier.out_features == len(labels) + 1:
        labels.append("no object")
    are_names = any(label != f"LABEL_{i}" for i, label in enumerate(labels))
    scores = "Logits" if "Detection" not in head else None
    # These are the rules by which transformers chooses a loss.
    if config.problem_type == "multi_label_classification":
        scores = "MultiLabelLogits"
    elif config.problem_type == "regression" or len(labels) == 1:
        scores = "Values"
    return {"labels": labels if are_names else None, "scores": scores}
