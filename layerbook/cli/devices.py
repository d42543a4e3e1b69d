"""`layerbook devices`: what can run here, and why the rest cannot."""

from layerbook.cli.app import app, say
from layerbook.devices import NO_OPENCL, chosen
from layerbook.errors import DeviceError


@app.command()
def devices() -> None:
    """Show which devices work here, why the others do not, and what "auto" takes."""
    from layerbook.engines.cpu.target import describe
    from layerbook.engines.gpu.probe import cuda_engine

    rows = {"cpu": describe()}
    try:
        count = cuda_engine().runtime.cupy.cuda.runtime.getDeviceCount()
        auto = "cuda for PoolingLayer and BandReducerLayer, cpu for other networks and gradients"
    except DeviceError as error:
        rows["cuda"] = f"not available: {error}"
        count, auto = 0, "cpu, the compatibility layer"
    for number in range(count):
        try:
            rows[f"cuda:{number}"] = cuda_engine(number).runtime.describe()
        except DeviceError as error:
            rows[f"cuda:{number}"] = f"not available: {error}"
    rows["opencl"] = f"not available: {NO_OPENCL}"
    rows["reference"] = "plain NumPy, slow; it defines what is right"
    rows["auto"] = auto
    if (default := chosen(None)) != "auto":
        rows["default"] = f"{default}, from LAYERBOOK_DEVICE"
    for name, text in rows.items():
        say(f"{name:<11}{text}")
