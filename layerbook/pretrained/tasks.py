"""What a model from transformers is for, and how its text or sound is prepared."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.utils import cached_file

from layerbook.layers import Audio, Tokenizer, tasks

TOKEN_INPUTS = {"input_ids", "attention_mask", "token_type_ids"}
_POOLINGS = {"mean": "Mean", "max": "Max", "cls": "First", "lasttoken": "Last"}
_NO_LIMIT = 10**6  # A tokenizer with no limit states a huge one.


def task(name: str, module: Any, scores: str | None) -> tasks.Task | None:
    """As its head shows, or the files of sentence-transformers beside it."""
    head = type(module).__name__
    if head.endswith(("ImageClassification", "SequenceClassification", "AudioClassification")):
        if scores == "Values":
            return tasks.Values()
        return tasks.MultiLabel() if scores == "MultiLabelLogits" else tasks.Classify()
    if head.endswith("ForObjectDetection") and module.main_input_name == "pixel_values":
        # A focal loss trains a sigmoid for each class, with no class for the background.
        is_focal = any("focal" in key for key in module.config.to_dict())
        activation: Any = "Sigmoid" if is_focal else None
        return tasks.Detect(mode="DETR", scores="logits", boxes="pred_boxes", activation=activation)
    if head.endswith("ForSemanticSegmentation"):
        return tasks.Segment()
    if head.endswith("ForDepthEstimation"):
        return tasks.Image(levels="Stretch", size="Original")
    return embedding(name)


def embedding(name: str) -> tasks.Embed | None:
    """None if there is a step that Embed lacks, such as a dense layer after the pooling."""
    steps = {step["type"].rpartition(".")[2]: step["path"] for step in _json(name, "modules.json")}
    if "Pooling" not in steps or steps.keys() - {"Transformer", "Pooling", "Normalize"}:
        return None
    stated = _json(name, f"{steps['Pooling']}/config.json")
    modes = [key.split("_", 2)[2] for key in stated if "_mode_" in key and stated[key]]
    mode = stated.get("pooling_mode") or " ".join(modes).removesuffix("s").removesuffix("_token")
    pooling: Any = _POOLINGS.get(str(mode))
    if pooling is None:
        return None
    return tasks.Embed(
        output="last_hidden_state", pooling=pooling, unit_length="Normalize" in steps
    )


def tokenizer(name: str, module: Any) -> Tokenizer | None:
    """None unless the tokenizers library, by itself, gives the tokens that transformers does."""
    with suppress(Exception):  # there may be none, or one that is written in Python
        own = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        sentences = _json(name, "sentence_bert_config.json")
        backend, text = own.backend_tokenizer, "A naïve test, of 2 Words."
        definition = backend.to_str()
        if own(text)["input_ids"] != backend.encode(text).ids or sentences.get("do_lower_case"):
            return None
        limit = sentences.get("max_seq_length") or own.model_max_length
        return Tokenizer(
            definition=definition,
            max_tokens=limit if limit < _NO_LIMIT else None,
            padding="Masked" if _ignores_padding(module, own(text)["input_ids"]) else "Never",
        )
    return None


def _ignores_padding(module: Any, ids: list[int]) -> bool:
    """Some models mix neighbouring tokens, or find the last one by its id, whatever the mask."""

    def outputs(extra: int) -> list[Any]:
        mask = torch.tensor([[1] * len(ids) + [0] * extra])
        with torch.no_grad():
            found = module(input_ids=torch.tensor([ids + [0] * extra]), attention_mask=mask)
        return [y[:, : len(ids)] if y.ndim > 2 else y for y in found.values()]

    plain = outputs(0)
    pairs = (pair for extra in (1, 6) for pair in zip(plain, outputs(extra)))
    return all(a.shape == b.shape and (a - b).abs().max() <= 1e-4 * a.abs().max() for a, b in pairs)


def audio(name: str) -> Audio | None:
    with suppress(OSError, ValueError):  # there is none
        own = transformers.AutoFeatureExtractor.from_pretrained(name, trust_remote_code=False)
        if isinstance(own, transformers.Wav2Vec2FeatureExtractor):
            return Audio(rate=own.sampling_rate, normalize=own.do_normalize)
    return None


def _json(name: str, file: str) -> Any:
    """A file of the repository or folder, which is empty if it is not there."""
    with suppress(OSError):
        return json.loads(Path(cached_file(name, file)).read_bytes())
    return {}
