"""Saving over a model: what its new weights file is called, and when the old one is removed."""

import hashlib
import logging
import os
import re
import shlex
import subprocess
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from pydantic import ValidationError

from layerbook import jsontext
from layerbook.errors import LayerbookError
from layerbook.serialization import disk
from layerbook.serialization.limits import MOST_FILE_BYTES
from layerbook.serialization.weights import WeightsFile, packed_name
from layerbook.text import printable

_DIGITS = re.compile("[0-9a-f]{16}")


def replace_model(
    path: Path, text: bytes, companions: dict[str, bytes], source: WeightsFile | None
) -> None:
    """Write a model's files, of which `source` describes the weights.

    New weights first get a new name, so that the old model is whole until its JSON is replaced.
    In a git work tree they then move to the old name, which is the one that `git commit -a` takes.
    """
    with disk.saving_in(path.parent):
        outdated, in_git = _named_weights(path), _is_in_git(path)
        name = source.file if source else ""
        if source and _holds_other_weights(path.with_name(name), source, outdated):
            spare = packed_name(path.stem, source.sha256[16:])
            text, companions[spare], name = _renamed(text, name, spare), companions.pop(name), spare
        new = {each for each in companions if not path.with_name(each).exists()}
        is_replaced = path.exists()
        disk.commit(path, text, companions)
        if outdated and outdated.file != name and _is_ours_alone(outdated, path, in_git):
            unwanted = outdated.file
            if in_git and name in new:
                disk.commit(path, _renamed(text, name, unwanted), {unwanted: companions[name]})
                companions[unwanted] = companions.pop(name)
                new, unwanted = new - {name}, name
            with suppress(OSError):  # the save has succeeded
                path.with_name(unwanted).unlink()
    to_add = _untracked(path, companions) if in_git and companions else []
    for each in sorted(new if is_replaced else ()) if to_add is None else to_add:
        logging.getLogger("layerbook").warning(
            "%s needs a file that git does not have; before you commit, run: git add %s",
            printable(path.name),
            printable(shlex.quote(str(path.with_name(each)))),
        )


def _is_in_git(path: Path) -> bool:
    return any(os.path.exists(folder / ".git") for folder in Path(os.path.realpath(path)).parents)


def _untracked(path: Path, companions: Collection[str]) -> list[str] | None:
    """The files that a commit of this model would leave behind. None if git cannot be asked.

    Git is asked because a file may be left from an earlier save, and still not have been added.
    """
    # A repository's fsmonitor is a program of its choice, which a save should not start.
    words = ["git", "--literal-pathspecs", "-c", "core.fsmonitor=false", "ls-files", "-ztco"]
    words += ["--exclude-standard", "--", path.name, *companions]
    try:
        found = subprocess.run(words, cwd=path.parent, capture_output=True, check=True).stdout
    except (OSError, subprocess.CalledProcessError):
        return None
    states = {entry[2:]: entry[0] for entry in os.fsdecode(found).split("\0") if entry}
    is_tracked = states.get(path.name, "?") != "?"
    return [name for name in companions if is_tracked and states.get(name) == "?"]


def _renamed(text: bytes, name: str, other: str) -> bytes:
    """Two of our names for one model's weights differ only in their digits, which are ASCII."""
    ending = len(packed_name("", "0" * 16))
    return text.replace(name[-ending:].encode(), other[-ending:].encode(), 1)


def _holds_other_weights(file: Path, source: WeightsFile, outdated: WeightsFile | None) -> bool:
    """Whether the usual name for these weights has been kept for others, and so is not free."""
    if not file.is_file() or (outdated and outdated.replace(absent=()) == source):
        return False
    with open(file, "rb") as opened:
        return hashlib.file_digest(opened, "sha256").hexdigest() != source.sha256


def _named_weights(path: Path) -> WeightsFile | None:
    """The weights file that the model at this path names, if there is such a model."""
    with suppress(LayerbookError, OSError, ValidationError):
        with disk.opened(path, "the file", MOST_FILE_BYTES) as file:
            data, _ = jsontext.parse(file.read())
        return WeightsFile.model_validate(data.get("weights") if isinstance(data, dict) else None)
    return None


def _is_ours_alone(outdated: WeightsFile, path: Path, in_git: bool) -> bool:
    """Whether a save to this path wrote these weights, and no other file may need them."""
    # Under git a name outlives its contents, so any digits may be in it.
    digits = outdated.file.removesuffix(".safetensors")[-16:] if in_git else outdated.sha256
    is_ours = _DIGITS.match(digits) and outdated.file == packed_name(path.stem, digits)
    if outdated.repository or not is_ours:
        return False
    try:
        return not any(
            _may_need(other, outdated) for other in path.parent.iterdir() if other != path
        )
    except OSError:  # when in doubt, weights are kept
        return False


def _may_need(path: Path, source: WeightsFile) -> bool:
    """Whether a file may be a model with these weights, whatever its name and encoding."""
    if path.name == source.file or not path.is_file():
        return False
    if path.is_symlink() and path.samefile(path.with_name(source.file)):
        return True  # a model may know the weights by this name
    with open(path, "rb") as file:
        if not file.read(4096).lstrip(b"\xef\xbb\xbf\xfe\xff\0 \t\r\n").startswith(b"{"):
            return False
        # Searching spares us from parsing a large file of data. No editor escapes hex digits.
        # Without its zero bytes, UTF-16 or UTF-32 spells them as UTF-8 does.
        mark, text = source.sha256[:16].encode(), b""
        file.seek(0)
        while mark not in text:
            if not (block := file.read(1 << 20)):
                return False
            text = text[-len(mark) :] + block.replace(b"\0", b"")
    named = _named_weights(path)  # None for a model with a mistake, which may yet be mended
    if named is None:
        return True
    theirs = path.parent / named.file  # some file systems know one file by several spellings
    return theirs.exists() and theirs.samefile(path.with_name(source.file))
