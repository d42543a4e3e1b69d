"""From a text to tokens, by the tokenizers library."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import orjson

from layerbook import dims
from layerbook.dims.algebra import lowest
from layerbook.errors import FormatError, LayerbookError, listing
from layerbook.layers import Layer, Tokenizer, shapes
from layerbook.layers.signature import Port
from layerbook.layers.tree import Tree
from layerbook.ops.graph import Array

Text = str | tuple[str, str]
_ROLES = {"mask": "mask", "type": "types", "segment": "types", "position": "positions"}


def role_of(name: str) -> str:
    """What an input takes, by its name: the mask, the token types, positions, or else the ids."""
    return next((role for word, role in _ROLES.items() if word in name.lower()), "ids")


class Encoder:
    """Gives each of a model's inputs for a text. Safe for many threads."""

    def __init__(self, tokenizer: Tokenizer, model: Layer, ports: Sequence[Port]) -> None:
        self.tokenizer, self._ports = tokenizer, ports
        self._roles = [role_of(port.name) for port in ports] if ports[1:] else ["ids"]
        if self._roles.count("ids") != 1:
            raise LayerbookError(
                "a tokenizer gives input_ids, attention_mask, token_type_ids and position_ids, "
                f"but the model takes {listing([port.name for port in ports])}"
            )
        length = (ports[self._roles.index("ids")].shape or (None,))[-1]
        self.fixed = length if isinstance(length, int) else None
        definition = _parsed(tokenizer.definition)
        cutting, padding = (definition.get(key) or {} for key in ("truncation", "padding"))
        self.limit: int | None = (
            tokenizer.max_tokens
            or self.fixed
            or _longest(model, length)
            or cutting.get("max_length")
        )
        self._pad_id: int = padding.get("pad_id", 0)
        if self.fixed and not padding and "mask" not in self._roles:
            raise LayerbookError(
                f"the model takes exactly {self.fixed} tokens and no mask, and the tokenizer's "
                'file has no "padding" to say how a shorter text is filled'
            )
        cutting = {"direction": cutting.get("direction", "Right"), "max_length": self.limit}
        padding = {"direction": "Right", "pad_id": 0, "pad_type_id": 0, "pad_token": ""} | padding
        padding |= {"strategy": {"Fixed": self.fixed}, "pad_to_multiple_of": None}
        definition["truncation"] = self.limit and cutting | {
            "strategy": "LongestFirst",
            "stride": 0,
        }
        definition["padding"] = self.fixed and padding
        self._library = _built(definition)
        if self.limit and self.limit <= len(self._library.encode("").ids) and not self.fixed:
            raise LayerbookError(f"max_tokens of {self.limit} leaves no room for a text")

    @property
    def may_pad(self) -> bool:
        return self.tokenizer.padding == "Masked" and "mask" in self._roles and not self.fixed

    def encode(self, text: Text) -> tuple[tuple[Array, ...], Array]:
        """The inputs for a batch of this one text, and which of its tokens are not padding."""
        try:
            (encoding,) = self._library.encode_batch([text])  # in every version, this takes pairs
        except Exception as error:  # The library has no class of its own for errors.
            raise FormatError(f"the tokenizer refuses this text: {error!s:.200}") from None
        if not len(ids := encoding.ids):
            raise FormatError("the text has no tokens")
        mask = np.array(encoding.attention_mask, bool)
        given = {"ids": ids, "mask": mask, "types": encoding.type_ids, "positions": range(len(ids))}
        return self._arrays(given), mask

    def blank(self, length: int) -> tuple[Array, ...]:
        """Inputs that have the shapes and types of a text's."""
        return self._arrays(dict.fromkeys(self._roles, (0,) * (self.fixed or length)))

    def padded(self, texts: Sequence[Sequence[Array]], length: int) -> list[Array]:
        """One batch of these encoded texts."""
        batch = []
        for role, column in zip(self._roles, zip(*texts)):
            array = np.full((len(column), length), self._pad_id * (role == "ids"), column[0].dtype)
            for row, x in zip(array, column):
                row[: x.shape[1]] = x
            batch.append(array)
        return batch

    def _arrays(self, given: dict[str, Any]) -> tuple[Array, ...]:
        return tuple(
            np.array(given[role], np.int64 if port.exact_type is None else port.exact_type)[None]
            for role, port in zip(self._roles, self._ports)
        )


def _parsed(definition: str) -> dict[str, Any]:
    with suppress(orjson.JSONDecodeError):
        data = orjson.loads(definition)
        if (
            isinstance(data, dict)
            and "model" in data
            and all(isinstance(data.get(key), dict | None) for key in ("truncation", "padding"))
        ):
            return data
    raise FormatError("the tokenizer needs a tokenizer.json, as the tokenizers library saves it")


def _built(definition: dict[str, Any]) -> Any:
    import tokenizers

    try:
        built: Any = tokenizers.Tokenizer.from_str(orjson.dumps(definition).decode())
        # Version 1 encodes with a compiled form, and transformers still needs an earlier version.
        return built.compile() if hasattr(built, "compile") else built
    except Exception as error:
        raise FormatError(f"the tokenizer cannot be read: {error!s:.200}") from None


def _longest(model: Layer, length: Any) -> int | None:
    """The most tokens that the model's signature and layers allow, if they set a limit."""
    if not (isinstance(length, str) and model.input_ports()):
        return None
    case, _ = next(shapes.cases(Tree(model), model.input_ports()))
    with case.active():
        most = -lowest(-dims.named(length))
    return int(most) if 0 < most < 2**31 and not case.specialized else None
