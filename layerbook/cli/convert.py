"""`layerbook convert`."""

import importlib
import importlib.util
from collections.abc import Sequence
from typing import Annotated, Any

import numpy as np
import typer

from layerbook import pretrained
from layerbook.cli.app import app, report, say
from layerbook.cli.options import (
    InputShapes,
    Output,
    OutputFlag,
    Overwrite,
    chosen_output,
    parsed_shape,
    random_inputs,
    require_input_shape,
    with_input_shapes,
)
from layerbook.errors import LayerbookError
from layerbook.layers.base import Layer
from layerbook.layers.batching import stated_batch
from layerbook.layers.shapes import FREE_LENGTH, example_shapes
from layerbook.layers.tree import Tree
from layerbook.ops.graph import Array
from layerbook.ops.types import is_float
from layerbook.serialization import load, save
from layerbook.serialization.files import check_destination, locate, naming

# The batches and free lengths that --compare aims for: even and odd, small and large, not square.
_SIZES = (2, [FREE_LENGTH]), (3, [5, 7]), (5, [17, 12]), (1, [33, 46]), (1, [301, 257])


@app.command()
def convert(
    model: Annotated[
        str,
        typer.Argument(
            help="A zoo name, a model file, hf://owner/name/file, timm:NAME or transformers:NAME."
        ),
    ],
    output: Output = None,
    flag: OutputFlag = None,
    input_shape: InputShapes = None,
    compare: Annotated[
        bool, typer.Option("--compare", help="Run both models on random inputs of several sizes.")
    ] = False,
    tolerance: Annotated[
        float, typer.Option(min=0, help="The share of the largest output that they may differ by.")
    ] = 1e-4,
    overwrite: Overwrite = False,
) -> None:
    """Read a model file of any format, or a model of timm or transformers; write JSON or ONNX."""
    output = chosen_output(model, output, flag, overwrite)
    checkpoint = None
    if pretrained.is_named(model):
        with naming(output):
            check_destination(output)  # now, for the conversion may take minutes
        checkpoint = pretrained.fetch(model)
        layer = _network(model, checkpoint, input_shape)
    else:
        layer = with_input_shapes(load(model), input_shape)
    if compare:  # first, for the output may take the original's place
        require_input_shape(layer, "--compare")
        original = checkpoint or _Runner(model, layer)
        trials = _trials(layer, original)
    save(layer, output)
    say(f"wrote {output}")
    stated = {each.precision for each in Tree(layer).layers.values()}
    if "Int8" in stated and output.lower().endswith(".onnx"):
        report("note: its Int8 layers are written in floats, so the file is as large as Float's")
    if compare:
        converted = _Runner(output, load(output))
        gaps = [difference(converted(inputs), expected) for inputs, expected in trials]
        for (inputs, _), gap in zip(trials, gaps):
            say(f"  {_described(inputs)}: {gap:.2g}")
        gap = max(gaps)
        say(f"{converted} differs from {original} by {gap:.2g} of the largest output")
        if isinstance(original, _Runner) and any(
            x.is_onnx and not x.session for x in (original, converted)
        ):
            report("layerbook ran both; install onnxruntime for an independent check")
        if not gap <= tolerance:
            report(f"error: that is more than the tolerance, {tolerance:g}")
            if stated & {"Half", "Int8"}:
                report("runtimes round Half and Int8 layers differently; set --tolerance for that")
            raise typer.Exit(1)


def _network(source: str, checkpoint: pretrained.Checkpoint, shapes: list[str] | None) -> Layer:
    with naming(source):
        if shapes:
            checkpoint.resize([parsed_shape(text) for text in shapes])
        network = checkpoint.network()
    for note in checkpoint.notes:
        report(f"note: {note}")
    return network


def _trials(
    model: Layer, original: "_Runner | pretrained.Checkpoint"
) -> list[tuple[list[Array], Sequence[Array]]]:
    """Inputs of each size that the model accepts, with the original's outputs for them."""
    trials, errors = [], []
    # A file that was made for one size of batch can only be given whole batches of that size.
    unit = (isinstance(original, _Runner) and original.fixed_batch) or stated_batch(model) or 1
    sizes = dict.fromkeys(tuple(example_shapes(model, n * unit, lengths)) for n, lengths in _SIZES)
    for shapes in sizes:
        for below in 100, 2:  # the second suits the indices of any table
            inputs = random_inputs(model, shapes, below)
            if isinstance(original, pretrained.Checkpoint):
                inputs = original.plausible(inputs)
            try:
                trials.append((inputs, original(inputs)))
                break
            except LayerbookError as error:
                errors.append(error)
        else:
            report(f"not compared on {_described(inputs)}, which the original cannot run")
    if not trials:
        raise errors[0]
    return trials


def _described(inputs: Sequence[Array]) -> str:
    return " and ".join(f"{x.dtype} {x.shape}" for x in inputs)


def difference(actual: Sequence[Array], expected: Sequence[Array]) -> float:
    """The largest error as a share of the largest value.

    It is infinite if shapes, NaNs or integers differ.
    """
    if [y.shape for y in actual] != [y.shape for y in expected]:
        return np.inf
    worst = 0.0
    for got, wanted in zip(actual, expected):
        finite = np.isfinite(wanted) & np.isfinite(got) & is_float(wanted.dtype)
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
            runtime = importlib.import_module("onnxruntime")
            start, options = runtime.InferenceSession, runtime.SessionOptions()
            options.log_severity_level = 4  # it would print each error as well as raise it
            file = locate(path)
            self.session = self._in_runtime(
                start, file, options, providers=["CPUExecutionProvider"]
            )

    def __str__(self) -> str:
        return f"{self.path} in {'ONNX Runtime' if self.session else 'layerbook'}"

    @property
    def fixed_batch(self) -> int | None:
        """The one batch that ONNX Runtime takes, where layerbook's copy of the file takes any."""
        declared = self.session.get_inputs() if self.session else ()
        for own, port in zip(declared, self.layer.input_ports()):
            if own.shape and port.shape and isinstance(port.shape[0], str):
                return own.shape[0] if isinstance(own.shape[0], int) else None
        return None

    def __call__(self, inputs: Sequence[Array]) -> Sequence[Array]:
        if self.session is None:
            y = self.layer(*inputs)
            return y if isinstance(y, tuple) else (y,)
        if not (size := self.fixed_batch):
            return self._run_session(inputs)
        is_batched = [isinstance((p.shape or (1,))[0], str) for p in self.layer.input_ports()]
        parts = [
            self._run_session([x[i : i + size] if cut else x for x, cut in zip(inputs, is_batched)])
            for i in range(0, len(inputs[is_batched.index(True)]), size)
        ]
        return [ys[0] if len(ys) == 1 else np.concatenate(ys) for ys in zip(*parts)]

    def _run_session(self, inputs: Sequence[Array]) -> Sequence[Array]:
        types = {"tensor(double)": np.float64, "tensor(float16)": np.float16}
        declared = zip(self.session.get_inputs(), inputs)
        feed = {each.name: x.astype(types.get(each.type, x.dtype)) for each, x in declared}
        return tuple(self._in_runtime(self.session.run, None, feed))

    def _in_runtime(self, call: Any, *arguments: Any, **options: Any) -> Any:
        try:
            return call(*arguments, **options)
        except Exception as error:  # its exceptions have no base of their own
            raise LayerbookError(f"ONNX Runtime cannot run {self.path}: {error}") from error
