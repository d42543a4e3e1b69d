"""Files that live on the Hugging Face hub. Its client is slow to import, so that is put off."""

import errno
import re
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path, PurePosixPath
from typing import NamedTuple, Self
from urllib.parse import unquote

from layerbook.errors import FormatError, WeightsError

_DISK_ERRORS = errno.ENOSPC, errno.EDQUOT, errno.EACCES, errno.EROFS, errno.ENOTDIR
_ADDRESS = re.compile(
    r"hf://?(?:(?P<kind>model|dataset|space)s/)?(?P<repository>[^/@]+/[^/@]+)"
    r"(?:@(?P<revision>refs/(?:pr|convert)/[^/]+|[^/]+))?(?:/(?P<file>.*))?"
)


def is_address(source: str) -> bool:
    return source.startswith("hf:/")  # a Path drops the second slash


class Address(NamedTuple):
    """A file in a repository, as in hf://owner/name@revision/folder/file."""

    repository: str
    revision: str | None
    file: str
    kind: str | None = None

    @classmethod
    def parse(cls, text: str) -> Self:
        found = _ADDRESS.fullmatch(text)
        if not found or not found["file"] or found["file"].endswith("/"):
            raise FormatError(
                "needs a repository and a file in it, as in hf://owner/name/model.onnx or "
                "hf://owner/name@revision/model.json; `layerbook convert transformers:owner/name` "
                "and `timm:owner/name` take whole repositories"
            )
        revision = found["revision"] and _inside(unquote(found["revision"]), "revision")
        return cls(found["repository"], revision, _inside(found["file"], "file"), found["kind"])

    def fetch(self) -> Path:
        return download(*self)


def _inside(path: str, what: str) -> str:
    """The client makes paths in the cache from these, so none may lead up or start afresh."""
    if re.search(r"[\\:\0]", path) or {"", ".", ".."} & set(path.split("/")):
        raise FormatError(f"the {what} needs a plain path inside the repository, got {path!r:.80}")
    return path


# The model file that is being read from the hub, at the commit that it came from.
_reading: ContextVar[Address | None] = ContextVar("reading", default=None)


@contextmanager
def reading(address: Address, path: Path) -> Iterator[None]:
    """While the file that was fetched to `path` is read, those beside it are fetched as needed.

    They come from the same commit, even if the branch has moved on.
    """
    commit = path.parents[address.file.count("/")].name
    token = _reading.set(address._replace(revision=commit))
    try:
        yield
    finally:
        _reading.reset(token)


def is_reading() -> bool:
    return _reading.get() is not None


def fetch_beside(name: str) -> None:
    """Fetch the file that a model names, if the model is being read from the hub."""
    if address := _reading.get():
        file = PurePosixPath(address.file).parent / name
        address._replace(file=_inside(str(file), "file")).fetch()


def cache() -> Path:
    from huggingface_hub import constants

    return Path(constants.HF_HUB_CACHE)


def holds(real: Path) -> bool:
    return real.is_relative_to(cache().resolve())


def cached(repository: str, revision: str | None, file: str, sha256: str) -> Path | None:
    """The file, if it has been downloaded. This never uses the network."""
    # The cache names a large file by its SHA-256, except where the system has no links.
    blob = cache() / f"models--{repository.replace('/', '--')}" / "blobs" / sha256
    if blob.is_file():
        return blob
    if not blob.parents[1].is_dir():
        return None
    from huggingface_hub import try_to_load_from_cache

    found = try_to_load_from_cache(repository, file, cache(), revision)
    return Path(found) if isinstance(found, str) else None


def download(repository: str, revision: str | None, file: str, kind: str | None = None) -> Path:
    """Fetch the file into the cache, with a progress bar."""
    from huggingface_hub import hf_hub_download

    try:
        return Path(
            hf_hub_download(repository, file, repo_type=kind, revision=revision, cache_dir=cache())
        )
    except Exception as error:  # the client passes on those of whichever transport it uses
        raise WeightsError(
            f"{file} is not in the cache, and could not be downloaded from "
            f"{repository} on the Hugging Face hub: {_explained(error, repository, revision)}"
        ) from error


def _explained(error: BaseException, repository: str, revision: str | None) -> str:
    """Why a download failed, and on a second line what to do about it."""
    from huggingface_hub import errors

    # The client reports some of the hub's answers, and any failure to connect, as a missing file.
    if isinstance(error, errors.LocalEntryNotFoundError):
        error = error.__cause__ or error
    said = str(error).strip().partition("\n")[0] or type(error).__name__
    log_in = "log in with `hf auth login`, or set HF_TOKEN"
    match error:
        case errors.GatedRepoError():
            return (
                "the repository is gated\n"
                f"ask for access at https://huggingface.co/{repository}, and {log_in}"
            )
        case errors.RepositoryNotFoundError():
            return (
                "the repository does not exist, or is private\n"
                f"check the spelling of its name; for a private one, {log_in}"
            )
        case errors.DisabledRepoError():
            return "the repository has been disabled\nget the model from another one"
        case errors.RevisionNotFoundError():
            return (
                f"the revision {revision or 'main'} does not exist\n"
                "check the spelling of that branch, tag or commit"
            )
        case errors.RemoteEntryNotFoundError():
            return (
                f"the file does not exist at revision {revision or 'main'}\n"
                "check the spelling of its path"
            )
        case errors.HFValidationError():
            return f"{said}\ncheck the spelling of the repository's name"
        case errors.HfHubHTTPError() if error.response.status_code in (401, 403):
            return (
                f"access was refused, as it is to a private, gated or misspelt repository ({said})"
                f"\ncheck its name, and {log_in}, with a valid token that may read it"
            )
        case errors.HfHubHTTPError() if error.response.status_code == 404:
            return f"{said}\ncheck the spelling of the repository, the revision and the file"
        case errors.HfHubHTTPError():
            return f"the hub answered with an error ({said})\ntry again later"
        case OSError() if error.errno in _DISK_ERRORS:
            return f"{said}\nmake room in {cache()}, or set HF_HUB_CACHE to a writable folder"
    return (
        f"{said}\nconnect to the network (with HF_HUB_OFFLINE unset) and try again; or load the "
        f"model on a machine that is online, and copy its hub cache to {cache()}"
    )
