"""`layerbook devices`: what can run here, and why the rest cannot."""

from collections.abc import Callable
from typing import Annotated

import typer

from layerbook.cli.app import app, say
from layerbook.devices import chosen, parsed
from layerbook.errors import DeviceError

_ABSENT = "not available: "


@app.command()
def devices(
    check: Annotated[
        bool,
        typer.Option(
            "--check", help="Run a self-test on each device, and print a report for a bug."
        ),
    ] = False,
    device: Annotated[
        str | None, typer.Option(help="With --check, test only this device.", show_default=False)
    ] = None,
) -> None:
    """Show which devices work here, why the others do not, and what "auto" takes."""
    from layerbook.engines.cpu.target import describe
    from layerbook.engines.gpu import probe

    def cuda(number: int) -> str:
        runtime = probe.cuda_runtime(number)
        driver = runtime.cupy.cuda.runtime.driverGetVersion()
        text = f"{runtime.describe()}, driver for CUDA {driver // 1000}.{driver % 1000 // 10}"
        try:
            return f"{text}, {probe.cudnn_handles(runtime).cudnn}"
        except DeviceError as error:
            return f"{text}; only our own kernels, since {error}"

    if device is not None and not check:
        raise typer.BadParameter("it chooses what --check tests", param_hint="--device")
    cudas = _rows("cuda", lambda: probe.cuda_runtime().cupy.cuda.runtime.getDeviceCount(), cuda)
    rows = {
        "cpu": describe(),
        **cudas,
        **_rows(
            "opencl",
            lambda: len(probe.opencl_devices()),
            lambda number: probe.opencl_engine(number).runtime.describe(),
        ),
        "reference": "plain NumPy, slow; it defines what is right",
        "auto": "cpu, since cuda is not available" if "cuda" in cudas else "cuda",
    }
    if (default := chosen(None)) != "auto":
        rows["default"] = f"{default}, from LAYERBOOK_DEVICE"
    for name, text in rows.items():
        say(f"{name:<11}{text}")
    if check:
        working = [name for name, text in rows.items() if not text.startswith(_ABSENT)]
        others = "reference", "auto", "default"
        _check([parsed(device).name] if device else [x for x in working if x not in others])


def _check(names: list[str]) -> None:
    from layerbook.cli import self_test

    say(f"\n{self_test.environment()}")
    passed = []
    for device in names:
        say(f"\n{device}")
        for name, outcome in self_test.outcomes(device):
            say(f"  {name:<23}{'ok' if outcome.passed else 'FAILED':<8}{outcome.text}")
            for note in outcome.notes:
                say(f"    {note}")
            passed.append(outcome.passed)
    say(f"\n{sum(passed)} of {len(passed)} checks passed")
    if not all(passed):
        raise typer.Exit(1)


def _rows(kind: str, count: Callable[[], int], describe: Callable[[int], str]) -> dict[str, str]:
    """One for each device of a kind, or one that says why there are none."""
    try:
        numbers = range(count())
    except DeviceError as error:
        return {kind: f"{_ABSENT}{error}"}
    rows = {}
    for number in numbers:
        try:
            rows[f"{kind}:{number}"] = describe(number)
        except DeviceError as error:
            rows[f"{kind}:{number}"] = f"{_ABSENT}{error}"
    return rows
