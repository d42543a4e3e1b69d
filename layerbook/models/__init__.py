"""The zoo: pretrained networks, each an ordinary model file."""

from pathlib import Path


def files() -> dict[str, Path]:
    """Each model's file, by the name that `load` takes."""
    return {path.stem: path for path in sorted(Path(__file__).parent.glob("*.json"))}
