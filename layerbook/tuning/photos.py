"""Labelled photos as batches: read when they are needed, split, and flipped and cropped."""

from collections import deque
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from itertools import groupby, islice
from pathlib import Path
from threading import Lock
from typing import Any, NamedTuple, TypeVar

import numpy as np
import xxhash

from layerbook.errors import FormatError, LayerbookError, listing
from layerbook.inference import files, images
from layerbook.inference.files import Input
from layerbook.inference.images.picture import DeepPixels, Picture
from layerbook.layers.image_input import ImageInput
from layerbook.ops.graph import Array
from layerbook.training.batches import Batch, digest_of

Item = TypeVar("Item")
Made = TypeVar("Made")

_LEAST_SIDE = 0.71  # of a crop, as a share of the photo's: half the area if both sides have it
_KEPT_BYTES = 96 << 20  # of small copies of large photos, which are slow to decode


class Photo(NamedTuple):
    file: Input
    label: int
    digest: int
    """Of what the model sees of it. Copies of a photo have the same."""


@dataclass
class Reader:
    """Makes samples of files as a job does, on several threads."""

    form: ImageInput
    max_pixels: int
    threads: int
    _kept: dict[tuple[str, bool], Any] = field(default_factory=dict)
    _room: int = _KEPT_BYTES
    _lock: Lock = field(default_factory=Lock)

    def each(
        self, make: Callable[[Item], Made], items: Iterable[Item], ahead: int
    ) -> Iterator[Made]:
        """In order, with a few made ahead."""
        pool = ThreadPoolExecutor(self.threads, "layerbook-decode")
        try:
            tasks = (pool.submit(make, item) for item in items)
            pending = deque(islice(tasks, max(ahead, 2 * self.threads)))
            while pending:
                yield pending.popleft().result()
                pending.extend(islice(tasks, 1))
        finally:
            pool.shutdown(cancel_futures=True)

    def checked(self, file: Input) -> int | str:
        """A digest of the file's sample, or why it cannot be read."""
        try:
            return file.problem or xxhash.xxh3_64_intdigest(
                self._sample(self._decoded(file)).tobytes()
            )
        except FormatError as error:
            return str(error)

    def plain(self, file: Input) -> Array:
        """Exactly what `run` would give the model."""
        if (sample := self._kept.get((file.path, False))) is None:
            sample = self._sample(picture := self._decoded(file))
            if self._shrinkage(picture) > 1:
                self._keep((file.path, False), sample, sample.nbytes)
        return sample

    def varied(self, file: Input, draws: Array, flips: bool, crops: bool) -> Array:
        """Cropped and mirrored as six numbers from 0 to 1 decide."""
        picture = self._shrunk(file)
        # Only half are cropped. With all, things look larger than they will in `run`, which cost
        # mobilenetv2 17 points of accuracy on 60 pictures of digits.
        sample = self._sample(_cropped(picture, draws[:4]) if crops and draws[5] < 0.5 else picture)
        across = (self.form.steps.layout or "NCHW").index("W") - 1
        return np.flip(sample, across) if flips and draws[4] < 0.5 else sample

    def _decoded(self, file: Input) -> Picture:
        return images.decode(file.path, self.max_pixels)

    def _sample(self, picture: Picture) -> Array:
        return images.preprocessed(picture, self.form.steps, self.max_pixels, self.form.dtype)

    def _shrinkage(self, picture: Picture) -> int:
        """How many times smaller the photo could be, and its least crop still fill a sample."""
        size = picture.upright_size
        needed = self.form.steps.resized(*size)
        return int(_LEAST_SIDE * min(own / max(n, 1) for own, n in zip(size, needed)))

    def _shrunk(self, file: Input) -> Picture:
        if (picture := self._kept.get((file.path, True))) is None:
            picture = self._decoded(file)
            pixels, factor = picture.pixels, self._shrinkage(picture)
            if factor > 1 and not isinstance(pixels, DeepPixels) and pixels.mode in ("L", "RGB"):
                picture = replace(picture, pixels=(small := pixels.reduce(factor)))
                self._keep((file.path, True), picture, 4 * small.width * small.height)
        return picture

    def _keep(self, key: tuple[str, bool], made: Any, size: int) -> None:
        with self._lock:
            if size <= self._room:
                self._kept[key], self._room = made, self._room - size


def _cropped(picture: Picture, draws: Array) -> Picture:
    pixels = picture.pixels
    size = np.array(pixels.samples.shape[1::-1] if isinstance(pixels, DeepPixels) else pixels.size)
    sides = np.ceil(size * (_LEAST_SIDE + (1 - _LEAST_SIDE) * draws[:2])).astype(int)
    start = ((size - sides + 1) * draws[2:]).astype(int)
    left, top, right, bottom = map(int, (*start, *(start + sides)))  # Pillow refuses NumPy's ints
    if isinstance(pixels, DeepPixels):
        part = pixels.samples[top:bottom, left:right]
        return replace(picture, pixels=replace(pixels, samples=part))
    return replace(picture, pixels=pixels.crop((left, top, right, bottom)))


def passed_over(folder: str, classes: Container[str]) -> Iterator[str]:
    """Notes on what a folder has beside its photos, so that no class goes missing unseen."""
    root = Path(folder).expanduser()
    found = files.search([str(root)], Path())
    if others := files.chosen(found, [("images", images.SUFFIXES)])[1]:
        yield f"passed over, as hidden or of another kind: {listing(others, 5)}"
    names = sorted(files.shown(each.name) for each in root.iterdir() if each.is_dir())
    if empty := [name for name in names if name not in classes and not name.startswith(".")]:
        yield f"{folder} has no photos in {listing(empty)}"


def readable(
    reader: Reader, classes: Mapping[int, Sequence[Input]], skip: Callable[[Input, str], None]
) -> Iterator[Photo | None]:
    """Each file as a photo; or None, once `skip` has been told why not."""
    pairs = [(file, label) for label, some in classes.items() for file in some]
    for (file, label), found in zip(pairs, reader.each(reader.checked, (f for f, _ in pairs), 0)):
        if isinstance(found, str):
            skip(file, found)
        yield None if isinstance(found, str) else Photo(file, label, found)


def in_several_classes(photos: Iterable[Photo]) -> list[list[Photo]]:
    """For each photo that is, one of its copies from each class."""
    copies: dict[int, dict[int, Photo]] = {}
    for photo in photos:
        copies.setdefault(photo.digest, {}).setdefault(photo.label, photo)
    return [[*same.values()] for same in copies.values() if len(same) > 1]


def split(photos: Sequence[Photo], share: float, seed: int) -> tuple[list[Photo], list[Photo]]:
    """Those to learn from, and a share of each class to hold out. Copies stay on one side.

    Photos go by their content, so renaming them changes nothing, and adding some changes little.
    """
    kept, held = list[Photo](), list[Photo]()
    for _, members in groupby(photos, lambda photo: photo.label):
        ranked = sorted(
            members, key=lambda p: xxhash.xxh3_64_intdigest(f"{seed} {p.digest}".encode())
        )
        copies = [[*same] for _, same in groupby(ranked, lambda photo: photo.digest)]
        count = min(max(round(share * len(copies)), bool(share)), len(copies) - 1)
        held += (photo for same in copies[:count] for photo in same)
        kept += (photo for same in copies[count:] for photo in same)
    return kept, held


class Batches:
    """A `Source` of photos. With a `seed` they are shuffled and varied, anew in each epoch."""

    def __init__(
        self,
        reader: Reader,
        photos: Sequence[Photo],
        size: int,
        seed: int | None = None,
        flips: bool = False,
        crops: bool = False,
    ) -> None:
        self.reader, self.photos, self.size, self.seed = reader, photos, size, seed
        self.steps: int | None = -(-len(photos) // size)
        self.flips, self.crops = flips, crops
        self._settings = size, flips, crops, repr(reader.form.steps)

    def epoch(self, number: int, skip: int = 0) -> Iterator[Batch]:
        rng, count = np.random.default_rng([self.seed or 0, number]), len(self.photos)
        order = np.arange(count) if self.seed is None else rng.permutation(count)
        draws, batches = rng.random((count, 6)), np.array_split(order, self.steps or 1)[skip:]

        def sample(i: int) -> Array:
            file = self.photos[i].file
            try:
                if self.seed is None:
                    return self.reader.plain(file)
                return self.reader.varied(file, draws[i], self.flips, self.crops)
            except FormatError as error:
                raise LayerbookError(f"{file.name} changed during training: {error}") from None

        samples = self.reader.each(sample, (i for batch in batches for i in batch), 2 * self.size)
        for batch in batches:
            labels = np.array([self.photos[i].label for i in batch])
            yield Batch((np.stack([*islice(samples, len(batch))]),), (labels,))

    def digest(self) -> str:
        photos = np.array([(photo.label, photo.digest) for photo in self.photos], np.uint64)
        return digest_of([photos, np.frombuffer(repr(self._settings).encode(), np.uint8)])
