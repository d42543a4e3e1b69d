"""What `quantize` did, and what that costs and gains."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

from layerbook.text import counted, rounded

_FEW_SAMPLES = 6  # that were judged, which is as many as 8 given ones leave


@dataclass(frozen=True)
class Report:
    """`str` gives it as the command prints it. Accuracy and speed are against Float's."""

    precisions: Mapping[str, str]
    """By path, for each layer that has weights."""
    samples: int
    """How many calls the accuracy was measured on."""
    agreement: float | None
    """The share of those with the same best class, or equal integers. None without either."""
    expected_agreement: float | None
    """A cautious estimate of that share for other inputs of their kind."""
    error: float | None
    """The length of the error over that of the output, for the worst output that is bounded so."""
    seconds: float
    """For one call, which holds one sample if the model allows it."""
    float_seconds: float
    device: str
    size: int
    """Of the weights, in bytes."""
    original_size: int

    @property
    def speedup(self) -> float:
        return self.float_seconds / self.seconds

    def __str__(self) -> str:
        counts, on = Counter(self.precisions.values()), f"on {counted(self.samples, 'sample')}"
        lines = {"layers": ", ".join(f"{n} in {name}" for name, n in counts.most_common())}
        if self.agreement is not None:
            expected = f"{self.expected_agreement:.1%} or more is expected on others"
            lines["agreement"] = f"{self.agreement:.1%} with Float {on}; {expected}"
        if self.error is not None:
            lines["error"] = f"{self.error:.2g} of the output's length, {on}"
        if self.samples < _FEW_SAMPLES:
            lines["note"] = "so few samples say little of other inputs; give 30 to 100"
        lines["speed"] = (
            f"{self.speedup:.2f}x Float's: {self.seconds * 1e3:.3g} ms a call against "
            f"{self.float_seconds * 1e3:.3g} ms, on {self.device}"
        )
        lines["size"] = f"{_bytes(self.size)} of weights, from {_bytes(self.original_size)}"
        return "\n".join(f"{name:<10} {text}" for name, text in lines.items())


def _bytes(size: int) -> str:
    return f"{rounded(size)}B" if size >= 1000 else f"{size} B"
