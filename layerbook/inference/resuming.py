"""Bringing an earlier output up to date, so that it has the rows of a fresh run in their order.

Rows that are out of date go first. New rows are then appended as they come, and at the end the file
is put in order if it needs to be. So a job can be stopped at any moment, and resumed again.
"""

import os
from array import array
from collections.abc import Sequence
from itertools import compress, islice
from pathlib import Path

import numpy as np
from xxhash import xxh3_64_intdigest

from layerbook.errors import LayerbookError, listing
from layerbook.inference import files
from layerbook.inference.outputs import Encoded, Output, Written
from layerbook.inference.pictures import Pictures
from layerbook.inference.predictor import Predictor
from layerbook.inference.rows import Row
from layerbook.inference.samples import chunks
from layerbook.inference.sources import Sources
from layerbook.ops.graph import Array

# What is remembered of each row in the file. `checksum` is that of its input if it has a result.
# For an error it is that of the row itself, which shows whether the input fails in the same way.
_INDEX = np.dtype([("name", "u8"), ("checksum", "u8"), ("failed", "?"), ("recorded", "?")])


class Earlier:
    """Making one decides which rows stay, or raises if they are another job's."""

    def __init__(
        self,
        output: Output,
        pictures: Pictures | None,
        predictor: Predictor,
        sources: Sources,
        folder: Path,
    ) -> None:
        self._output, self._pictures, self._predictor = output, pictures, predictor
        self._sources = sources
        self._recipe = output.earlier_recipe()
        self._index = index = self._read_index(folder)
        # For each input, the number of its row in the file, or -1.
        self._numbers = numbers = self._match()
        has_row = numbers >= 0
        failed = np.zeros_like(has_row)
        failed[has_row] = index["failed"][numbers[has_row]]
        has_result = has_row & ~failed
        recorded = index["checksum"][numbers[has_result]]
        has_result[has_result.copy()] = recorded == self._current_checksums(has_result)
        numbers[~(has_result | failed)] = -1

        self.to_run: Array = ~has_result
        self.kept = int(has_result.sum())
        self.outdated = int((~index["failed"]).sum()) - self.kept
        self._errors = iter(index["checksum"][numbers[failed]])
        self._positions = iter(np.flatnonzero(self.to_run))

    def write(self, rows: Sequence[Row], checksums: Sequence[int]) -> int:
        """Add the next rows. Gives the number of errors among them that the file already had."""
        count = self._drop_outdated()
        new: list[Encoded] = []
        for encoded, position in zip(map(self._output.encode, rows, checksums), self._positions):
            if self._numbers[position] < 0 or next(self._errors) != _checksum_of(encoded):
                self._numbers[position] = count + len(new)
                new.append(encoded)
        self._output.append(new)
        return len(rows) - len(new)

    def finish(self) -> None:
        if not np.array_equal(self._numbers, np.arange(self._drop_outdated())):
            self._output.rewrite(self._numbers)

    def _drop_outdated(self) -> int:
        """Before the first write, remove the rows that are not kept. Gives the count of rows."""
        output = self._output
        if output.count is None:
            has_row = self._numbers >= 0
            order = self._numbers[has_row]
            is_start = order.max(initial=-1) == len(order) - 1
            if not len(order) or (is_start and self._recipe == output.recipe):
                output.truncate(len(order))
            else:
                output.rewrite(order)
                self._numbers[has_row] = np.arange(len(order))
        return output.count or 0

    def _match(self) -> Array:
        """For each input, the number of a recorded row with its name, or -1."""
        output, old, count = self._output, self._recipe, self._sources.count
        usable = np.flatnonzero(self._index["recorded"])
        if (
            old is None
            or not len(usable)
            or output.recipe.changes_since(old)
            or old.code != output.recipe.code
            or output.format_for(old.layout).layout != output.format.layout
        ):
            return np.full(count, -1)
        names = (_name_key(item.name) for item in self._sources.inputs())
        # A job that was stopped may have both an error and a result for an input. Results win.
        usable = usable[np.argsort(self._index["failed"][usable], kind="stable")]
        places = _places(np.fromiter(names, np.uint64, count), self._index["name"][usable])
        return np.where(places >= 0, usable[places], -1)

    def _current_checksums(self, chosen: Array) -> Array:
        """With 0 for an input whose picture is gone."""
        pictures, checksums = self._pictures, array("Q")
        for inputs in chunks(compress(self._sources.inputs(), chosen), self._predictor.window):
            for item, checksum in zip(inputs, self._predictor.intake.checksums(inputs)):
                if pictures:
                    is_there = pictures.path(item.name).is_file()
                    checksum = pictures.checksum(item.name, checksum) if is_there else 0
                checksums.append(checksum)
        return np.asarray(checksums)

    def _read_index(self, folder: Path) -> Array:
        """Read the file's rows, and refuse to go on if that would destroy another job's results."""
        output, old = self._output, self._recipe
        format = output.format_for(old.layout) if old else output.format
        own, others = {file.name for file in self._sources.files()}, set()
        last: Written | None = None

        def entry(row: Written) -> tuple[int, int, bool, bool]:
            nonlocal last
            if not row.failed:
                if (name := files.file_name(row.input)) in own:
                    last = row
                else:
                    others.add(name)
            checksum = _checksum_of(row.encoded) if row.failed else row.checksum or 0
            return _name_key(row.input), checksum, row.failed, row.checksum is not None

        try:
            index = np.fromiter(map(entry, output.earlier_rows(format)), _INDEX)
        except ValueError as error:
            raise self._refusal(f"it is not this job's output ({error})") from None
        is_recorded = bool((index["recorded"] & ~index["failed"]).any())
        if old and is_recorded and (changes := output.recipe.changes_since(old)):
            raise self._refusal(f"it was made with another {' and '.join(changes)}")
        # A file that is gone loses its row. One that is still there may be left out by mistake.
        if is_recorded or last:
            others = {name for name in others if os.path.exists(folder / name)}
        if others:
            names = listing(sorted(others), 3)
            raise self._refusal(f"it has rows for {names}, not among this job's inputs")
        if last and not is_recorded and not self._pictures:  # Those have a mark of their own.
            self._check_by_running(last)
        return index

    def _check_by_running(self, written: Written) -> None:
        """With no record, only a row's result can show that the file is this job's to replace."""
        predictor, output = self._predictor, self._output
        again = islice((item for item in self._sources.inputs() if item.name == written.input), 1)
        rows = map(output.fitted, predictor.rows(predictor.intake.load(again)))
        if not any(output.format.agrees(written.encoded[0], row) for row in rows):
            raise self._refusal(
                f"it has no record of how it was made, and {written.input} gives another result "
                "now, so that file, the model or the settings have changed"
            )

    def _refusal(self, reason: str) -> LayerbookError:
        path = self._output.path
        return LayerbookError(f"cannot resume {path}: {reason}; --overwrite starts afresh")


def _places(wanted: Array, keys: Array) -> Array:
    """Where each wanted key is among `keys`, or -1. A repeated one gets the next such place."""
    asked, held = np.argsort(wanted, kind="stable"), np.argsort(keys, kind="stable")
    wanted, keys = wanted[asked], keys[held]
    repeat = np.arange(len(wanted)) - np.searchsorted(wanted, wanted)
    found = np.searchsorted(keys, wanted) + repeat
    exists = found < np.searchsorted(keys, wanted, "right")
    places = np.full(len(wanted), -1)
    places[asked[exists]] = held[found[exists]]
    return places


def _name_key(name: str) -> int:
    return xxh3_64_intdigest(name.encode())


def _checksum_of(row: Encoded) -> int:
    return xxh3_64_intdigest(b"".join(row))
