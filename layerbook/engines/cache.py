"""The on-disk cache of compiled kernels and autotuning results."""

import os
from pathlib import Path

from platformdirs import user_cache_path


def cache_folder() -> Path:
    return Path(os.environ.get("LAYERBOOK_CACHE") or user_cache_path("layerbook", appauthor=False))
