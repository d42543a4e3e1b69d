"""What each epoch of a run measured."""

import os
from math import inf
from typing import NamedTuple


class Epoch(NamedTuple):
    number: int
    """From 1."""
    loss: float
    """The mean over the epoch's samples, as each batch was learnt from."""
    validation_loss: float | None
    validation_accuracy: float | None
    """For classes or yes/no answers."""
    learning_rate: float
    """That of the epoch's last step."""

    def __str__(self) -> str:
        parts = [f"epoch {self.number}", f"loss {self.loss:.4g}"]
        if self.validation_loss is not None:
            parts.append(f"validation loss {self.validation_loss:.4g}")
        if self.validation_accuracy is not None:
            parts.append(f"accuracy {self.validation_accuracy:.1%}")
        return ", ".join(parts)


class History(list[Epoch]):
    """A list of epochs, for `fit` to fill."""

    @property
    def best(self) -> Epoch | None:
        """The first with the least validation loss. None without validation."""
        best, least = None, inf
        for epoch in self:
            if epoch.validation_loss is not None and epoch.validation_loss < least:
                best, least = epoch, epoch.validation_loss
        return best

    def draw(self, path: str | os.PathLike[str]) -> None:
        """Write the curves of loss and accuracy, as a .png or an .svg file."""
        from layerbook.training import curves  # which brings Pillow

        curves.write(self, self.best, path)

    def _repr_svg_(self) -> str | None:
        from layerbook.training import curves

        return curves.svg(self, self.best) if self else None
