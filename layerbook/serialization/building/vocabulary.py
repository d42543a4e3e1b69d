"""ONNX's words for ours, which the operators and the ONNX writer both use."""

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
            "Reciprocal", "Exp", "Log", "Sin", "Cos", "Erf", "Tan", "Asin", "Acos", "Atan", "Sinh",
            "Cosh", "Asinh", "Acosh", "Atanh",
        )
    },
}  # fmt: skip
# Those that a recurrent operator can name.
CELL_ACTIVATIONS = {
    mode: ACTIVATIONS[mode]
    for mode in (
        "ReLU",
        "LeakyReLU",
        "ELU",
        "HardSigmoid",
        "Sigmoid",
        "Tanh",
        "Softplus",
        "Softsign",
    )
} | {"Linear": ("Affine", {"slope": Setting("alpha", 1.0), "offset": Setting("beta", 0.0)})}
DIRECTIONS = {"Forward": "forward", "Reverse": "reverse", "Both": "bidirectional"}
# For each of ONNX's gates in turn, its place among ours.
GATE_ORDERS, PEEPHOLE_ORDER = {"LSTM": (0, 3, 1, 2), "GRU": (1, 0, 2), "RNN": (0,)}, (0, 2, 1)
REDUCTIONS = {
    "Sum": "ReduceSum",
    "Avg": "ReduceMean",
    "Max": "ReduceMax",
    "Min": "ReduceMin",
    "Product": "ReduceProd",
}
UPDATES = {
    "Replace": "none",
    "Sum": "add",
    "Avg": "mean",
    "Product": "mul",
    "Max": "max",
    "Min": "min",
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

Word = TypeVar("Word")


def ours(words: Mapping[Word, str]) -> dict[str, Word]:
    """One of these tables, from ONNX's word to ours."""
    return {theirs: word for word, theirs in words.items()}
