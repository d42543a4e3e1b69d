"""`layerbook devices`: what can run here, and why the rest cannot."""

from collections.abc import Callable

from layerbook.cli.app import app, say
from layerbook.devices import chosen
from layerbook.errors import DeviceError


@app.command()
def devices() -> None:
    """Show which devices work here, why the others do not, and what "auto" takes."""
    from layerbook.engines.cpu.target import describe
    from layerbook.engines.gpu import probe

    def cuda(number: int) -> str:
        library = probe.cuda_library(number)
        failed = ", ".join(sorted(library.failed_checks))
        return library.runtime.describe() + (failed and f"; our kernels replace cuDNN for {failed}")

    cudas = _rows(
        "cuda", lambda: probe.cuda_library().runtime.cupy.cuda.runtime.getDeviceCount(), cuda
    )
    rows = {
        "cpu": describe(),
        **cudas,
        **_rows(
            "opencl",
            lambda: len(probe.opencl_devices()),
            lambda number: probe.opencl_engine(number).runtime.describe(),
        ),
        "reference": "plain NumPy, slow; it defines what is right",
        "auto": "cpu, the compatibility layer" if "cuda" in cudas else "cuda",
    }
    if (default := chosen(None)) != "auto":
        rows["default"] = f"{default}, from LAYERBOOK_DEVICE"
    for name, text in rows.items():
        say(f"{name:<11}{text}")


def _rows(kind: str, count: Callable[[], int], describe: Callable[[int], str]) -> dict[str, str]:
    """One for each device of a kind, or one that says why there are none."""
    try:
        numbers = range(count())
    except DeviceError as error:
        return {kind: f"not available: {error}"}
    rows = {}
    for number in numbers:
        try:
            rows[f"{kind}:{number}"] = describe(number)
        except DeviceError as error:
            rows[f"{kind}:{number}"] = f"not available: {error}"
    return rows
