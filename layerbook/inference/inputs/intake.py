"""What a model takes, and the way there from each kind of input."""

import sys
from collections.abc import Iterable, Mapping, Sequence
from itertools import groupby
from math import prod
from pathlib import Path
from typing import IO, Any

import numpy as np

from layerbook.errors import FormatError, LayerbookError
from layerbook.inference import checksums, images, reading
from layerbook.inference.config import Settings
from layerbook.inference.files import ARRAYS, Input
from layerbook.inference.images.picture import Picture
from layerbook.inference.inputs import npy, sounds, tables, texts
from layerbook.inference.samples import Sample, chunks
from layerbook.layers import Audio, Layer, Preprocessing, Tokenizer
from layerbook.layers.image_input import ImageInput
from layerbook.layers.networks import stated_for_input
from layerbook.layers.signature import Port
from layerbook.ops.graph import DOUBLE, FLOAT, Array
from layerbook.ops.types import limits
from layerbook.serialization import hub
from layerbook.serialization.named_files import read_text
from layerbook.text import counted

_SHOWN_CHARACTERS = 80  # of a text


class Intake:
    """The model's own statements, with the settings' changes. Safe for many threads."""

    SUFFIXES = (*images.SUFFIXES, *sounds.SUFFIXES, *ARRAYS)
    """Of the files that a list or a table may name."""

    def __init__(self, model: Layer, settings: Settings, keeps_checksums: bool = False) -> None:
        self.max_pixels, self._keeps_checksums = settings.max_pixels, keeps_checksums
        self.ports = _ports(model)
        self.names = tuple(port.name for port in self.ports)
        self.image_input = ImageInput.of(model, settings.preprocessing)
        self.steps = self.image_input.steps
        self.audio: Audio | None = settings.over(stated_for_input(model, "audio"), settings.audio)
        self.columns: tuple[str, ...] = stated_for_input(model, "columns") or ()
        tokenizer = _tokenizer(stated_for_input(model, "tokenizer"), settings)
        self.text = texts.Encoder(tokenizer, model, self.ports) if tokenizer else None
        self.usual_rate: int | None = None
        """Where no rate is stated, that of a job's first recording."""
        is_double = "Double" in (model.precision, getattr(settings, "precision", None))
        self._float = DOUBLE if is_double or self.ports[0].dtype == "float64" else FLOAT
        self._arrays = npy.Reader()

    @property
    def takes_images(self) -> bool:
        is_spatial = not self.ports[1:] and len(self.ports[0].shape or ()) == 4
        return not (self.text or self.audio) and (self.image_input.is_stated or is_spatial)

    @property
    def takes_media(self) -> bool:
        return self.takes_images or bool(self.audio)

    @property
    def number_count(self) -> int | None:
        """How many numbers a sample has in all its inputs, if that is fixed."""
        shapes: list[Any] = [port.shape for port in self.ports]
        is_fixed = all(s is not None and all(isinstance(n, int) for n in s[1:]) for s in shapes)
        return sum(prod(shape[1:]) for shape in shapes) if is_fixed else None

    def wanted(self) -> list[tuple[str, tuple[str, ...]]]:
        """What to take from a folder: the first of these kinds of file that it has."""
        archives = ".npz files", (".npz",)
        if self.text:
            return [("text files or tables", tables.SUFFIXES), ("arrays", ARRAYS)]
        if self.audio:
            return [("recordings or .npy arrays", (*sounds.SUFFIXES, ".npy")), archives]
        kinds = [("images or .npy arrays", (*images.SUFFIXES, ".npy")), archives]
        others = [("recordings", sounds.SUFFIXES), ("tables", (".csv", ".tsv"))]
        return kinds if self.takes_images else kinds + others

    # A job's inputs

    def load(self, inputs: Iterable[Input]) -> list[Sample]:
        samples: list[Sample] = []
        for items in _by_file(inputs):
            try:
                samples += self._loaded(items)
            except FormatError as error:
                samples += [Sample(item.name, item.path, error=str(error)) for item in items]
        return samples

    def checksums(self, inputs: Iterable[Input]) -> list[int]:
        """What `load` would give as the inputs' checksums, without decoding anything."""
        found: list[int] = []
        for first, *others in _by_file(inputs):
            try:
                if first.content is not None:
                    found.append(checksums.of_content(first.content))
                elif first.is_array or first.problem:
                    found += [sample.checksum for sample in self._loaded([first, *others])]
                else:
                    with reading.opened(first.path) as file:
                        checksum = checksums.of_file(file)
                    found.append(checksum)
            except FormatError:
                found += [0] * (1 + len(others))
        return found

    def _loaded(self, items: Sequence[Input]) -> list[Sample]:
        first = items[0]
        if first.problem:
            raise FormatError(first.problem)
        if first.content is not None:
            sample = self.of_content(first.content)
            checksum = checksums.of_content(first.content) if self._keeps_checksums else 0
        elif first.is_array:
            arrays = self._arrays.read(first.path, [item.position for item in items])
            return [
                Sample(item.name, item.path, (x[None],), None, checksum)
                for item, x, checksum in zip(items, arrays, checksums.of_samples(arrays))
            ]
        else:
            with reading.opened(first.path) as file:
                decoded = self.decode(file, first.suffix)
                checksum = checksums.of_file(file) if self._keeps_checksums else 0
            sample = self.of_content(decoded)
        return [sample._replace(name=first.name, path=first.path, checksum=checksum)]

    # Each kind of input

    def decode(self, file: IO[bytes], suffix: str = "") -> Picture | sounds.Sound:
        """By its content. The suffix only chooses the message for a file that is neither."""
        if self.text:
            raise FormatError("the model takes text, from a file named .txt, .csv or .tsv")
        start = file.read(12)
        file.seek(0)
        if sounds.is_sound(start) or suffix in sounds.SUFFIXES or (self.audio and start):
            return sounds.decode(file)
        return images.decode(file, self.max_pixels)

    def of_content(self, content: Any) -> Sample:
        """A picture, a sound, a text or a pair, a list of numbers, or a call's arrays by name."""
        if isinstance(content, Picture):
            return self.of_picture(content, self.steps)
        if isinstance(content, sounds.Sound):
            return self._of_sound(content)
        if isinstance(content, Mapping):
            masks = (x for name, x in content.items() if texts.role_of(name) == "mask")
            mask = next((x[0] != 0 for x in masks if x.ndim == 2), None)
            return Sample(arrays=tuple(content.values()), mask=mask)
        if isinstance(content, list):
            return Sample(arrays=self._of_numbers(content))
        assert self.text
        arrays, mask = self.text.encode(content)
        shown = content if isinstance(content, str) else " | ".join(content)
        return Sample(
            arrays=arrays,
            mask=mask,
            text=shown[:_SHOWN_CHARACTERS],
            is_truncated=bool(mask.sum() == self.text.limit),
        )

    def of_picture(self, picture: Picture, steps: Preprocessing) -> Sample:
        x = images.preprocessed(picture, steps, self.max_pixels, self.image_input.dtype)
        geometry = images.Geometry.of(steps, *picture.upright_size)
        return Sample(arrays=(x[None],), note=picture.note, geometry=geometry)

    def _of_sound(self, sound: sounds.Sound) -> Sample:
        if self.takes_images:
            raise FormatError("this is a recording, and the model takes images")
        if self.usual_rate not in (None, sound.rate):
            raise FormatError(
                f"this has {sound.rate} samples a second, and the first recording "
                f"{self.usual_rate}; state the model's, as in --audio '{{\"rate\": 16000}}'"
            )
        x = sounds.preprocessed(sound, self.audio or Audio(), self.ports[0].shape)
        return Sample(arrays=(x[None],))

    def _of_numbers(self, values: list[float]) -> tuple[Array, ...]:
        """The inputs take them in turn."""
        needed = self.number_count
        if needed not in (None, len(values)) or (needed is None and self.ports[1:]):
            takes = counted(needed, "number") if needed else "inputs whose lengths are free"
            raise FormatError(f"the model takes {takes} for a sample, got {len(values)}")
        arrays, start = [], 0
        for port in self.ports:
            lengths: Any = (1, len(values)) if port.shape is None else port.shape
            shape = tuple(
                -1 if isinstance(n, str) else n for n in (1, *lengths[1:])[: len(lengths)]
            )
            own = values[start : start + prod(shape)] if needed else values
            start += len(own)
            try:
                arrays.append(self._typed(own, port).reshape(shape))
            except ValueError:
                raise FormatError(
                    f"{len(own)} numbers do not fill the shape {port.shape}"
                ) from None
        return tuple(arrays)

    def _typed(self, values: list[float], port: Port) -> Array:
        is_whole = port.exact_type is not None
        dtype = self._float if port.exact_type is None else port.exact_type
        least, most = limits(dtype) if is_whole else (-_LARGEST[dtype], _LARGEST[dtype])
        for value in values:
            if not least <= value <= most or (is_whole and value % 1):
                raise FormatError(f"{port.name} takes {dtype}, which cannot hold {value!s:.40}")
        return np.array(values, dtype)


_LARGEST = {dtype: float(np.finfo(dtype).max) for dtype in (FLOAT, DOUBLE)}


def _by_file(inputs: Iterable[Input]) -> Iterable[list[Input]]:
    """The samples of one .npy file are read together, and all other inputs alone."""
    for path, group in groupby(inputs, lambda item: item.is_array and item.path):
        yield from chunks(group, sys.maxsize if path else 1)


def _ports(model: Layer) -> tuple[Port, ...]:
    """With whatever the model states of them, which may be only their number."""
    stated = model.input_ports() or (model.signature.inputs if model.signature else ())
    names = model.input_names(max(model.input_counts().start, 1))
    return stated or tuple(Port(name=name) for name in names) or (Port(name="input"),)


def _tokenizer(own: Tokenizer | None, settings: Settings) -> Tokenizer | None:
    if name := settings.tokenizer:
        path = hub.Address.parse(name).fetch() if hub.is_address(name) else Path(name).expanduser()
        definition = read_text(path / "tokenizer.json" if path.is_dir() else path, "the tokenizer")
        own = own.replace(definition=definition) if own else Tokenizer(definition=definition)
    if settings.max_tokens and not own:
        raise LayerbookError("max_tokens is for a model that has a tokenizer")
    return own.replace(max_tokens=settings.max_tokens) if own and settings.max_tokens else own
