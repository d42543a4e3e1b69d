"""The folder of pictures that a job writes, which mirrors the tree of its inputs."""

import io
import os
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import count
from pathlib import Path, PurePath
from unicodedata import normalize

from PIL import Image, PngImagePlugin
from xxhash import xxh3_64_intdigest

from layerbook.errors import FormatError, LayerbookError
from layerbook.inference import files, images
from layerbook.inference.config import RunConfig
from layerbook.inference.files import Input
from layerbook.inference.images import drawing
from layerbook.inference.rows import Row
from layerbook.layers import Preprocessing

# Each picture carries this, so that a later job can tell it from the user's own.
_COMMENT = "written by layerbook run"


def with_file_content(config: RunConfig, steps: Preprocessing, row: Row, path: str) -> Row:
    """The row with its picture as the bytes of a file. This is the slow part, for any thread."""
    content = io.BytesIO()
    if row.error is not None:
        return row
    if isinstance(row.picture, Image.Image):
        text = PngImagePlugin.PngInfo()
        text.add_text("comment", _COMMENT)
        # Above this level, a file hardly shrinks and takes several times as long.
        row.picture.save(content, "PNG", pnginfo=text, compress_level=3)
    else:
        try:
            photo = images.upright(images.decode(path, config.max_pixels), steps)
        except FormatError as error:
            return Row(row.input, error=f"cannot draw on this input: {error}")
        drawing.draw(photo, row.detections)
        photo.save(content, "JPEG", quality=92, comment=_COMMENT)
    return replace(row, picture=content.getvalue())


def is_written(file: Input, folder: Path) -> bool:
    """Whether an earlier job wrote this into the folder, which may lie among the inputs."""
    return PurePath(os.path.abspath(file.path)).is_relative_to(
        os.path.abspath(folder)
    ) and _is_ours(file.path)


def _is_ours(path: str | Path) -> bool:
    with suppress(Exception):  # whatever is wrong with it, it is not ours
        if os.path.isfile(path):
            with Image.open(path, formats=["PNG", "JPEG"]) as picture:
                return picture.info.get("comment") in (_COMMENT, _COMMENT.encode())
    return False


class Pictures:
    """Making one gives each input a file of its own, and refuses any that would destroy data."""

    def __init__(
        self,
        folder: Path,
        sources: Sequence[tuple[Input, int | None]],
        roots: Sequence[str],
        config: RunConfig,
    ) -> None:
        self.folder, self._suffix = folder, (suffix := ".jpg" if config.draw else ".png")
        paths = [os.path.abspath(file.path) for file, _ in sources]
        root = os.path.commonpath([*roots, *map(os.path.dirname, paths)])
        inside = [os.path.relpath(path, root) for path in paths]
        unique = _unique_names(sorted(set(inside)), suffix)
        # An array's samples are numbered in a folder that has the array's name.
        self._names = {
            file.name: (name if samples else unique[name], samples)
            for (file, samples), name in zip(sources, inside)
        }
        self._check({os.path.realpath(path) for path in paths}, config)

    def path(self, row_name: str) -> Path:
        name, samples = self._names.get(row_name) or self._names[files.file_name(row_name)]
        position = row_name.rpartition("[")[2][:-1]
        return self.folder / (os.path.join(name, position + self._suffix) if samples else name)

    def checksum(self, row_name: str, of_input: int) -> int:
        """A row is out of date once its picture belongs elsewhere."""
        inside = self.path(row_name).relative_to(self.folder)
        return of_input and xxh3_64_intdigest(os.fsencode(inside), of_input)

    def write(self, row: Row) -> Row:
        """The row with the path of its picture, which is there whole or not at all."""
        if not isinstance(row.picture, bytes):
            return row
        path = self.path(row.input)
        draft = path.with_name(f".{xxh3_64_intdigest(os.fsencode(path.name)):x}.partial")
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            draft.unlink(missing_ok=True)
            draft.write_bytes(row.picture)
            os.replace(draft, path)
        except OSError as error:
            raise LayerbookError(f"cannot write {path}: {error.strerror or error}") from error
        return replace(row, picture=None, output=files.shown(str(path)))

    def _check(self, inputs: set[str], config: RunConfig) -> None:
        nearest = next(
            p for p in (self.folder, *self.folder.absolute().parents) if os.path.lexists(p)
        )
        if not nearest.is_dir() or not os.access(nearest, os.W_OK):
            raise LayerbookError(
                f"cannot write in {self.folder}: {nearest} is read-only, or not a folder"
            )
        for name, (_, samples) in self._names.items() if self.folder.exists() else ():
            for row_name in (f"{name}[{i}]" for i in range(samples)) if samples else [name]:
                if not os.path.lexists(path := self.path(row_name)):
                    continue
                if os.path.realpath(path) in inputs:
                    raise LayerbookError(
                        f"{path} is an input, and would be overwritten; choose another folder"
                    )
                if not (config.overwrite or (config.resume and _is_ours(path))):
                    may_resume = config.output and not config.resume
                    finish = ", or --resume to finish the job" if may_resume else ""
                    raise LayerbookError(f"{path} exists; use --overwrite to replace it{finish}")


def _unique_names(names: Sequence[str], suffix: str) -> dict[str, str]:
    """Each with this suffix in place of its own, or after it if two would otherwise be alike.

    Some file systems ignore letter case and the spelling of accents, so those tell none apart.
    """

    def key(name: str) -> str:
        return normalize("NFC", name).casefold()

    short = {name: os.path.splitext(name)[0] + suffix for name in names}
    uses = Counter(map(key, short.values()))
    taken = {key(str(parent)) for name in names for parent in PurePath(name).parents}
    unique = {n: s for n, s in short.items() if uses[key(s)] == 1 and key(s) not in taken}
    taken.update(map(key, unique.values()))
    for name in (name for name in names if name not in unique):
        options = (f"{name}{f'~{i}' if i > 1 else ''}{suffix}" for i in count(1))
        unique[name] = next(option for option in options if key(option) not in taken)
        taken.add(key(unique[name]))
    return unique
