"""Weights that live on the Hugging Face hub. Its client is slow to import, so that is put off."""

from pathlib import Path

from layerbook.errors import WeightsError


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


def download(repository: str, revision: str | None, file: str) -> Path:
    """Fetch the file into the cache, with a progress bar."""
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(repository, file, revision=revision, cache_dir=cache()))
    except Exception as error:  # the client passes on those of whichever transport it uses
        root = error.__cause__ or error
        cause = str(root).strip().partition("\n")[0] or type(root).__name__
        raise WeightsError(
            f"the weights are not in the cache, and {file} could not be downloaded from "
            f"{repository} on the Hugging Face hub: {cause}\n"
            "connect to the network (with HF_HUB_OFFLINE unset) and try again; or load the model "
            f"on a machine that is online, and copy its hub cache to {cache()}"
        ) from error
