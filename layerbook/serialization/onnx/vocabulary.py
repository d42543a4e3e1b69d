"""ONNX's words for ours, which both directions use."""

from collections.abc import Mapping
from typing import NamedTuple, TypeVar


class Setting(NamedTuple):
    attribute: str
    default: float


# Activations that are one operator, each with its fields.
ACTIVATIONS: dict[str, tuple[str, dict[str, Setting]]] = {
    "ReLU": ("Relu", {}),
    "LeakyReLU": ("LeakyRelu", {"slope": Setting("alpha", 0.01)}),
    "ELU": ("Elu", {"scale": Setting("alpha", 1.0)}),
    "HardSigmoid": (
        "HardSigmoid",
        {"slope": Setting("alpha", 0.2), "offset": Setting("beta", 0.5)},
    ),
    "Negative": ("Neg", {}),
    **{
        name: (name, {})
        for name in (
            "Sigmoid", "Tanh", "Softplus", "Softsign", "Mish", "HardSwish", "Abs", "Sign", "Sqrt",
            "Reciprocal", "Exp", "Log", "Sin", "Cos", "Erf",
        )
    },
}  # fmt: skip
REDUCTIONS = {
    "Sum": "ReduceSum",
    "Avg": "ReduceMean",
    "Max": "ReduceMax",
    "Min": "ReduceMin",
    "Product": "ReduceProd",
}
SAME = {"SameUpper": "SAME_UPPER", "SameLower": "SAME_LOWER"}
PADDINGS = {"Constant": "constant", "Reflect": "reflect", "Edge": "edge", "Wrap": "wrap"}
FITS = {"Stretch": "stretch", "Inside": "not_larger", "Cover": "not_smaller"}
ALIGNMENTS = {
    "HalfPixel": "half_pixel",
    "HalfPixelCentred": "half_pixel_symmetric",
    "HalfPixelOrFirst": "pytorch_half_pixel",
    "Corners": "align_corners",
    "Asymmetric": "asymmetric",
}
ROUNDINGS = {
    "Floor": "floor",
    "Ceil": "ceil",
    "HalfDown": "round_prefer_floor",
    "HalfUp": "round_prefer_ceil",
}

# A network's fields in a file's metadata. The licence has the key that ONNX suggests.
TEXT_METADATA = {
    "name": "layerbook.name",
    "licence": "model_license",
    "source": "layerbook.source",
    "scores": "layerbook.scores",
}
JSON_METADATA = {"preprocessing": "layerbook.preprocessing", "labels": "layerbook.labels"}
# The doc_string of each initializer of floats, which says whether training may change it.
WEIGHT_NOTE, FIXED_NOTE = "layerbook: weight", "layerbook: fixed"

Word = TypeVar("Word")


def ours(words: Mapping[Word, str]) -> dict[str, Word]:
    """One of these tables, from ONNX's word to ours."""
    return {theirs: word for word, theirs in words.items()}
