"""Every error that a user can cause, and the wording that their messages share."""

import difflib
from collections.abc import Iterable, Sequence


class LayerbookError(Exception):
    """Says where something went wrong, what was needed and what arrived."""


class FormatError(LayerbookError):
    """A document or file is not what it should be. `problems` has one line for each mistake."""

    def __init__(self, *problems: str) -> None:
        super().__init__(*problems)
        self.problems = problems

    def __str__(self) -> str:
        return "\n".join(self.problems)


class ShapeError(LayerbookError):
    """An input does not fit a layer.

    One that does not `block_loading` is left for `check` and for calls, so the file can be opened.
    """

    def __init__(self, message: str, blocks_loading: bool = True) -> None:
        super().__init__(message)
        self.blocks_loading, self.where = blocks_loading, ""

    def __str__(self) -> str:
        return f"{self.where}: {self.args[0]}" if self.where else str(self.args[0])


class UnknownNameError(LayerbookError, KeyError):
    """There is no layer, input or output of some name."""

    __str__ = Exception.__str__  # KeyError's would put the message in quotes


class WeightsError(LayerbookError):
    """Weights are missing, unused, damaged or not finite."""


class DeviceError(LayerbookError):
    """A device is absent or broken, or cannot run a network."""


def out_of_memory(size: int | None = None) -> LayerbookError:
    amount = f" ({size / 2**30:,.1f} GiB)" if size else ""
    return LayerbookError(f"there is not enough memory for this call{amount}; use a smaller input")


def suggestion(word: object, choices: Iterable[str]) -> str:
    """The end of a message that offers the nearest valid spelling, if any is near."""
    spellings = {choice.lower(): choice for choice in choices}
    nearest = difflib.get_close_matches(str(word).lower()[:100], spellings, n=1)
    return f"; did you mean {spellings[nearest[0]]}?" if nearest else ""


def listing(names: Sequence[str], most: int = 20) -> str:
    rest = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + rest
