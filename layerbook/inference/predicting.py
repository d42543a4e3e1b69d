"""`predict` and `preprocess`: a job's steps, for inputs that a program has at hand."""

import io
import os
import weakref
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import chain
from typing import Any, cast
from weakref import WeakKeyDictionary

import numpy as np
from PIL import Image

from layerbook.arrays import numeric, to_host
from layerbook.compiled import CompiledLayer, on_default_device
from layerbook.errors import FormatError, LayerbookError, ShapeError, listing
from layerbook.inference import images, reading
from layerbook.inference.batches import stacked
from layerbook.inference.config import Settings, validated
from layerbook.inference.images.picture import Picture
from layerbook.inference.inputs import sounds, tables
from layerbook.inference.inputs.intake import Intake
from layerbook.inference.predictor import Predictor
from layerbook.inference.rows import log_note
from layerbook.inference.samples import Kind, Sample, chunks, kind_of
from layerbook.layers import Layer
from layerbook.layers.batching import stated_batch, with_free_batch
from layerbook.naming import in_order
from layerbook.ops.graph import FLOAT

_MOST_KEPT = 64  # ways to predict with one model


class _Kept:
    """Setting a model up can take longer than running it, so that lasts as long as its plans."""

    def __init__(self, run: CompiledLayer, settings: Settings) -> None:
        self.predictor = predictor = Predictor(run.layer, settings)
        if predictor.taps or stated_batch(run.layer):
            predictor.attach(run.like(with_free_batch(run.layer), predictor.taps))
        else:  # A plain reference to the key would keep both alive for ever.
            predictor.attach(cast(CompiledLayer, weakref.proxy(run)))
        self._settled: dict[tuple[Kind, int, bool], Predictor] = {}
        self._told: set[str] = set()

    def settled(self, first: Sample, count: int) -> Predictor:
        predictor, is_photo = self.predictor, first.geometry is not None
        kind = kind_of(first.arrays) if first.text is None else predictor.text_kind()
        if (found := self._settled.get(key := (kind, count, is_photo))) is None:
            is_free = is_photo and not predictor.intake.steps.size
            found = predictor.settled(kind, count, is_free, prefers_classes=is_photo)
            self._settled = {
                **(self._settled if len(self._settled) < _MOST_KEPT else {}),
                key: found,
            }
            doubts = predictor.intake.image_input.notes() if is_photo else []
            for note in doubts + ([] if found.layout.top_k else found.decoder.notes):
                if note not in self._told:
                    self._told.add(note)
                    log_note("predict", note)
        return found


_KEPT: WeakKeyDictionary[CompiledLayer, dict[Settings, _Kept]] = WeakKeyDictionary()


def predict(
    model: Layer | CompiledLayer, inputs: Any, top_k: int | None = None, **settings: Any
) -> Any:
    """What a job's row would hold for one input, or a list of that for a list of inputs.

    An input is a path, a file's bytes, a Pillow image, pixels, a text, numbers or a dict of
    arrays. The settings are a run config's, such as `task` and `threshold`.
    """
    if top_k is not None:
        if isinstance(top_k, bool) or not isinstance(top_k, int | np.integer) or top_k < 1:
            raise LayerbookError(f"top_k must be a whole number from 1, got {top_k!r:.40}")
        settings["top_k"] = int(top_k)
    kept = _kept(model, settings)
    items, is_list = _items(inputs, kept.predictor.intake)
    samples = _samples(items, is_list, kept.predictor.intake)
    if (first := next(samples, None)) is None:
        return []
    with _naming(first.name):
        # Texts are batched as their lengths allow, so only whether there are several matters.
        count = len(items) if first.text is None or len(items) == 1 else 2**31
        predictor = kept.settled(first, count)
    results = []
    for batch in chunks(chain([first], samples), predictor.window):
        for row in predictor.rows(batch):
            if row.error is not None:
                raise LayerbookError(f"{row.input}: {row.error}" if is_list else row.error)
            field = predictor.layout.fields[0]
            results.append(row.picture if field == "output" else getattr(row, field))
    return results if is_list else results[0]


def preprocess(model: Layer | CompiledLayer, inputs: Any, **settings: Any) -> Any:
    """What `predict` takes, as a batch to call the model with: an array, or several by name."""
    intake = _kept(model, settings).predictor.intake
    samples = [sample.arrays for sample in _samples(*_items(inputs, intake), intake)]
    if not samples:
        raise LayerbookError("preprocess needs at least one input")
    if len(kinds := {kind_of(arrays) for arrays in samples}) == 1:
        batch = stacked(samples)
    elif intake.text and intake.text.may_pad:
        batch = intake.text.padded(samples, max(kind[0][0][1] for kind in kinds))
    else:
        shapes = " and ".join(str(shape[1:]) for shape in sorted({k[0][0] for k in kinds})[:2])
        raise ShapeError(f"inputs of shapes {shapes} cannot share a batch; give them one at a time")
    return dict(zip(intake.names, batch)) if batch[1:] else batch[0]


def _kept(model: Layer | CompiledLayer, fields: dict[str, Any]) -> _Kept:
    if not isinstance(model, Layer | CompiledLayer):
        raise LayerbookError(f"needs a model, such as lb.load gives, got {model!r:.60}")
    run = model if isinstance(model, CompiledLayer) else on_default_device(model)
    settings, known = validated(Settings, fields), _KEPT.get(run, {})
    if (kept := known.get(settings)) is None:
        kept = _Kept(run, settings)
        if not settings.names_files:  # which may have changed by the next call
            _KEPT[run] = {**(known if len(known) < _MOST_KEPT else {}), settings: kept}
    return kept


def _items(inputs: Any, intake: Intake) -> tuple[Sequence[Any], bool]:
    """The inputs, and whether they came as several."""
    if hasattr(inputs, "columns"):
        return _rows_of_frame(inputs, intake), True
    if hasattr(inputs, "to_numpy"):  # a column of a data frame, or a row by its columns' names
        keys = getattr(inputs, "index", [0])
        is_row = intake.columns and not intake.text and all(isinstance(key, str) for key in keys)
        inputs = dict(inputs) if is_row else inputs.to_numpy().tolist()
    if isinstance(inputs, np.ndarray):
        shape = intake.ports[0].shape
        has_rows = inputs.ndim == 2 and len(shape or ()) == 2 and not intake.takes_media
        is_list = has_rows or (inputs.dtype.kind in "OU" and inputs.ndim == 1)
    elif isinstance(inputs, tuple) and intake.text and [*map(type, inputs)] == [str, str]:
        raise LayerbookError("give two texts as [a, b], or one pair of texts as [(a, b)]")
    elif isinstance(inputs, list | tuple):
        is_list = not any(isinstance(x, int | float | np.number) for x in inputs)
        is_list = is_list or bool(intake.text) or intake.takes_images
    else:
        is_list = isinstance(inputs, Iterator) and not hasattr(inputs, "read")
    return (list(inputs) if is_list else [inputs]), is_list


def _rows_of_frame(frame: Any, intake: Intake) -> list[Any]:
    """Of a pandas or Polars frame: by name if the model has names, and otherwise in order."""
    names, rows = [*map(str, frame.columns)], np.asarray(frame, object).tolist()
    if intake.columns:
        return [dict(zip(names, row)) for row in rows]
    if (intake.text or intake.takes_images) and names[1:]:
        raise LayerbookError(f"give one of the frame's columns, which are {listing(names, 12)}")
    if intake.names[1:] and not intake.text:
        return [dict(zip(names, row)) for row in rows]
    return [row[0] if intake.text or isinstance(row[0], str) else row for row in rows]


def _samples(items: Sequence[Any], is_list: bool, intake: Intake) -> Iterator[Sample]:
    for i, item in enumerate(items):
        is_path = isinstance(item, str | os.PathLike) and not intake.text
        name = os.fspath(item) if is_path else f"input {i}" if is_list else ""
        with _naming(name):
            content = _content(item, intake)
            if isinstance(content, Picture):
                intake.image_input.check()
            sample = intake.of_content(content)
        if sample.note:
            log_note(name or str(item), sample.note)
        yield sample._replace(name=name)


@contextmanager
def _naming(name: str) -> Iterator[None]:
    try:
        yield
    except (FormatError, ShapeError) as error:
        raise type(error)(f"{name}: {error}" if name else str(error)) from None


def _content(item: Any, intake: Intake) -> Any:
    """In one of the forms that `Intake.of_content` takes."""
    if isinstance(item, Mapping):
        return _named(item, intake)
    item = item.read() if hasattr(item, "read") else item
    if intake.text:
        return _text(item)
    if isinstance(item, bytes | bytearray | memoryview):
        return intake.decode(io.BytesIO(item))
    if isinstance(item, str | os.PathLike):
        if "\0" in os.fspath(item):
            raise FormatError("this is no path, and the model has no tokenizer")
        with reading.opened(path := os.path.expanduser(item)) as file:
            decoded = intake.decode(file, os.path.splitext(path)[1].lower())
        return decoded
    if isinstance(item, Image.Image) or (
        isinstance(item, np.ndarray) and _are_pixels(item, intake)
    ):
        return images.opened(item, intake.max_pixels)
    if not isinstance(item, np.ndarray | list | tuple):
        raise FormatError(
            f"needs a path, bytes, a Pillow image, pixels or numbers, got a {type(item).__name__}"
        )
    if not isinstance(item, np.ndarray) and any(x is None for x in item):
        raise FormatError("needs numbers, and one of them is None")
    values = numeric(item, "the input")
    if intake.audio:
        if values.dtype.kind != "f" or values.ndim != 1:
            raise FormatError(f"a sound is one row of floats, got {values.dtype} {values.shape}")
        return sounds.Sound(values[:, None], None)
    return {intake.names[0]: values[None]} if values.ndim > 1 else values.reshape(-1).tolist()


def _are_pixels(array: np.ndarray, intake: Intake) -> bool:
    shape = intake.ports[0].shape
    may_be_plane = array.ndim > 1 and (
        shape is None or (len(shape) == 3 and array.dtype == np.uint8)
    )
    return intake.takes_images or may_be_plane


def _text(item: Any) -> str | tuple[str, ...]:
    if isinstance(item, bytes):
        try:
            return item.decode("utf-8-sig")
        except UnicodeError:
            raise FormatError("the model takes text, and these bytes are not UTF-8") from None
    if isinstance(item, list | tuple) and len(item) == 2 and all(isinstance(x, str) for x in item):
        return tuple(item)
    if not isinstance(item, str):
        raise FormatError(f"the model takes a text or a pair, got a {type(item).__name__}")
    return str(item)


def _named(item: Mapping[str, Any], intake: Intake) -> Any:
    """A row of a table by its columns, or one sample's arrays by the model's inputs."""
    if intake.columns and set(item) != set(intake.names):
        given = {tables.plain(str(key)): value for key, value in item.items()}
        if missing := [name for name in intake.columns if tables.plain(name) not in given]:
            raise FormatError(f"needs the columns {listing(missing)}")
        values = [given[tables.plain(name)] for name in intake.columns]
        return _content(values if values[1:] or not intake.text else values[0], intake)
    arrays = {}
    for port, value in zip(intake.ports, in_order(item, intake.names, "input")):
        x = to_host(numeric(value, port.name))
        x = x.astype(FLOAT) if x.dtype.kind == "f" and not hasattr(value, "dtype") else x
        arrays[port.name] = x[(None,) * (1 if port.shape is None else len(port.shape) - x.ndim)]
    return arrays
