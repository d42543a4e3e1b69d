"""`layerbook check`."""

from collections.abc import Callable
from typing import Annotated

import numpy as np
import typer

from layerbook import jsontext
from layerbook.cli.app import app, report, say
from layerbook.errors import FormatError, LayerbookError, ShapeError, listing
from layerbook.layers import ActivationLayer, ConvolutionLayer, Layer
from layerbook.layers.ending import check_labels
from layerbook.layers.linear import AffineLayer
from layerbook.layers.other_names import ALPHA_ELSEWHERE
from layerbook.layers.tree import Tree
from layerbook.serialization import disk, hub, load
from layerbook.serialization.files import locate, naming
from layerbook.serialization.limits import MOST_FILE_BYTES
from layerbook.text import counted


@app.command()
def check(
    files: Annotated[list[str], typer.Argument(help="Model files, zoo names and configs.")],
) -> None:
    """Report every mistake in each file, without running anything."""
    failures = 0
    for file in files:
        try:
            summary = _checker(file)(file)
            say(f"{file}: ok, {summary}")
        except (LayerbookError, OSError) as error:
            lines = str(error).split("\n")
            report("\n".join(f"{file}: {line.removeprefix(f'{file}: ')}" for line in lines))
            failures += 1
    raise typer.Exit(2 if failures == len(files) else 1 if failures else 0)


def _checker(file: str) -> Callable[[str], str]:
    if hub.is_address(file) or (path := locate(file)).suffix.lower() != ".json":
        return _check_model
    with naming(file), disk.opened(path, "the file", MOST_FILE_BYTES) as text:
        data, _ = jsontext.parse(text.read())
    keys = set(data) if isinstance(data, dict) else set()
    if keys & {"class", "layers"} or not keys & {"model", "inputs", "folder"}:
        return _check_model
    return _check_training if "folder" in keys and "inputs" not in keys else _check_config


def _check_training(file: str) -> str:
    from layerbook.tuning import Tuning  # which brings Pillow

    job = Tuning(file, overwrite=True)
    photos = counted(sum(map(len, job.classes.values())), "photo")
    return f"training of {job.config.model} on {photos} in {len(job.labels):,} classes"


def _check_config(file: str) -> str:
    from layerbook.inference import Job  # which brings Pillow

    # A job writes nothing until it is run, and an earlier run's output is not a mistake.
    job = Job(file, overwrite=True)
    return f"a run of {job.config.model} on {counted(job.remaining, 'input')}"


def _check_model(file: str) -> str:
    model = load(file)
    tree, mistakes = Tree(model), []
    try:
        check_labels(model.check())
    except ShapeError as error:
        mistakes.append(str(error))
    if not_finite := [key for key, x in tree.tensors().items() if not np.isfinite(x.array).all()]:
        mistakes.append(f"these weights hold NaN or infinity: {listing(not_finite)}")
    if mistakes:
        raise FormatError(*mistakes)
    layers = sum(not layer.is_container for layer in tree.layers.values())
    values = sum(tensor.array.size for tensor in tree.tensors().values())
    parts = [f"{counted(layers, 'layer')} and {counted(values, 'weight')}"]
    if missing := tree.missing():
        parts.append(f"still to be initialized: {listing(missing, 3)}")
    if model.signature:
        from layerbook.summary.ports import described  # which brings rich

        takes, gives = (" and ".join(texts) for texts in described(model))
        parts += [f"{verb} {text}" for verb, text in (("takes", takes), ("gives", gives)) if text]
    if not model.input_ports():
        parts.append("shapes are not checked without an input_shape")
    elif _seems_bands_last(model, tree):
        parts.append(
            "but input_shape is (bands, height, width), and this one seems to end in bands"
        )
    parts += filter(None, (_doubtful_alpha(path, layer) for path, layer in tree.layers.items()))
    return "; ".join(parts)


def _doubtful_alpha(path: str, layer: Layer) -> str | None:
    """A note on an `alpha` that is set while the field that others call alpha is left out."""
    if layer.alpha == 1:
        return None
    function = (isinstance(layer, AffineLayer) and getattr(layer, "activation", None)) or layer
    if isinstance(function, str):
        function = ActivationLayer.model_validate({"mode": function})
    name = function.mode if isinstance(function, ActivationLayer) else type(function).__name__
    field = ALPHA_ELSEWHERE.get(name)
    if name == "ReLU" and function is layer and 0 < layer.alpha <= 0.3:  # Keras 2's relu(alpha=)
        field = "mode LeakyReLU and slope"
    if field is None or _is_stated(function, field):
        return None
    remedy = f"set {field}" + ("" if function is layer else " in an ActivationLayer as activation")
    return (
        f"but alpha multiplies the whole output of {path or 'the layer'} by {layer.alpha:g}: "
        f"for what other libraries call the alpha of {name}, {remedy}"
    )


def _is_stated(layer: Layer, field: str) -> bool:
    return field in layer.model_fields_set and getattr(layer, field) is not None


def _seems_bands_last(model: Layer, tree: Tree) -> bool:
    """A shape such as Keras's (28, 28, 3) passes every check, as 28 bands of 28 x 3."""
    first = next((layer for layer in tree.layers.values() if not layer.is_container), None)
    match model.input_shapes():
        case [(height, width, 1 | 3)] if isinstance(first, ConvolutionLayer):
            return first.weight is None and all(n is None or n > 4 for n in (height, width))
    return False
