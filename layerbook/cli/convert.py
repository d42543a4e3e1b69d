"""`layerbook convert`."""

import importlib
import importlib.util
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

from layerbook.cli.app import app, report, say
from layerbook.cli.options import (
    InputShapes,
    Model,
    Output,
    OutputFlag,
    Overwrite,
    chosen_output,
    example_shapes,
    require_input_shape,
    with_input_shapes,
)
from layerbook.errors import LayerbookError
from layerbook.layers.base import Layer
from layerbook.ops.graph import Array
from layerbook.serialization import load, save


@app.command()
def convert(
    model: Model,
    output: Output = None,
    flag: OutputFlag = None,
    input_shape: InputShapes = None,
    compare: Annotated[
        bool, typer.Option("--compare", help="Run both models on one random input.")
    ] = False,
    tolerance: Annotated[
        float, typer.Option(min=0, help="The share of the largest output that they may differ by.")
    ] = 1e-4,
    overwrite: Overwrite = False,
) -> None:
    """Read our JSON, MindsEye's JSON or zip, or ONNX, and write our JSON or ONNX."""
    output = chosen_output(model, output, flag, overwrite)
    layer = with_input_shapes(load(model), input_shape)
    if compare:  # first, for the output may take the original's place
        require_input_shape(layer, "--compare")
        original = _Runner(model, layer)
        inputs = original.random_inputs()
        expected = original(inputs)
    save(layer, output)
    say(f"wrote {output}")
    if compare:
        converted = _Runner(output, load(output))
        gap = difference(converted(inputs), expected)
        say(f"{converted} differs from {original} by {gap:.2g} of the largest output")
        if any(runner.is_onnx and not runner.session for runner in (original, converted)):
            report("layerbook ran both; install onnxruntime for an independent check")
        if not gap <= tolerance:
            report(f"error: that is more than the tolerance, {tolerance:g}")
            raise typer.Exit(1)


def difference(actual: Sequence[Array], expected: Sequence[Array]) -> float:
    """The largest error as a share of the largest value. Infinite if shapes or NaNs differ."""
    if [y.shape for y in actual] != [y.shape for y in expected]:
        return np.inf
    worst = 0.0
    for got, wanted in zip(actual, expected):
        finite = np.isfinite(wanted) & np.isfinite(got)
        if not np.array_equal(got[~finite], wanted[~finite], equal_nan=True):
            return np.inf
        if error := np.abs(got[finite].astype(float) - wanted[finite]).max(initial=0):
            scale = float(np.abs(wanted[finite]).max())
            worst = max(worst, float(error) / scale if scale else np.inf)
    return worst


class _Runner:
    """Runs a model file: ONNX in ONNX Runtime if that is installed, as an independent check."""

    def __init__(self, path: str, layer: Layer) -> None:
        self.path, self.layer = path, layer
        self.session: Any = None
        self.is_onnx = path.lower().endswith(".onnx")
        if self.is_onnx and importlib.util.find_spec("onnxruntime"):
            start = importlib.import_module("onnxruntime").InferenceSession
            file = Path(path).expanduser()
            self.session = self._in_runtime(start, file, providers=["CPUExecutionProvider"])

    def __str__(self) -> str:
        return f"{self.path} in {'ONNX Runtime' if self.session else 'layerbook'}"

    def random_inputs(self) -> list[Array]:
        shapes = example_shapes(self.layer)
        for shape, declared in zip(shapes, self.session.get_inputs() if self.session else ()):
            if declared.shape and isinstance(declared.shape[0], int):
                shape[0] = declared.shape[0]  # an import frees the batch, but the file fixes it
        generator = np.random.default_rng(0)
        return [generator.standard_normal(shape, np.float32) for shape in shapes]

    def __call__(self, inputs: Sequence[Array]) -> Sequence[Array]:
        if self.session is None:
            y = self.layer(*inputs)
            return y if isinstance(y, tuple) else (y,)
        types = {"tensor(double)": np.float64, "tensor(float16)": np.float16}
        declared = zip(self.session.get_inputs(), inputs)
        feed = {each.name: x.astype(types.get(each.type, x.dtype)) for each, x in declared}
        return tuple(self._in_runtime(self.session.run, None, feed))

    def _in_runtime(self, call: Any, *arguments: Any, **options: Any) -> Any:
        try:
            return call(*arguments, **options)
        except Exception as error:  # its exceptions have no base of their own
            raise LayerbookError(f"ONNX Runtime cannot run {self.path}: {error}") from error
