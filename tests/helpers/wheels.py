"""Optional packages that the GPU tests need."""

from importlib.metadata import distributions

import pytest


def wheel(*names):
    for name in names:
        for found in distributions(name=name):
            return found
    pytest.skip(f"needs {names[0]}, which .ci/gpu-packages installs")
