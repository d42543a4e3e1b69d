"""`layerbook run`."""

import os
from typing import Annotated

import typer
from typer import Argument, Option

from layerbook import jsontext, models
from layerbook.cli.app import app
from layerbook.cli.options import Overwrite
from layerbook.errors import FormatError, LayerbookError
from layerbook.serialization import hub


@app.command()
def run(
    model: Annotated[
        str, Argument(metavar="MODEL", help="A zoo name or a model file; or, alone, a run config.")
    ],
    inputs: Annotated[
        list[str] | None,
        Argument(metavar="INPUT", help="Images, .npy arrays, folders and globs."),
    ] = None,
    output: Annotated[
        str | None, Option("--output", "-o", help="A .csv, .jsonl or .npy file to write.")
    ] = None,
    top_k: Annotated[int | None, Option(help="Classes for each input; 5 by default.")] = None,
    raw: Annotated[bool, Option("--raw", help="Give the model's output as it is.")] = False,
    features: Annotated[str | None, Option(help="Give the output of this layer.")] = None,
    preprocessing: Annotated[
        str | None, Option(help="Changes to the model's own, such as '{\"resize\": 256}'.")
    ] = None,
    device: Annotated[
        str | None, Option(help="auto, cpu, cuda, cuda:1, opencl or reference.")
    ] = None,
    threads: Annotated[
        int | None, Option(help="All cores by default; on Ray, each worker's.")
    ] = None,
    precision: Annotated[str | None, Option(help="Double, Float, Half or Int8.")] = None,
    batch_size: Annotated[int | None, Option(help="The most inputs to run at once.")] = None,
    executor: Annotated[str | None, Option(help="local (the default) or ray.")] = None,
    workers: Annotated[int | None, Option(help="The most Ray workers to use.")] = None,
    max_pixels: Annotated[int | None, Option(help="Larger images get an error row.")] = None,
    overwrite: Overwrite = False,
    resume: Annotated[bool, Option("--resume", help="Bring the output up to date.")] = False,
) -> None:
    """Run a model on images or arrays, with a row of results for each."""
    # Pillow and the progress bar are for this command alone to wait for.
    from layerbook.cli.progress import follow
    from layerbook.inference import Job

    flags = {
        "output": output,
        "top_k": top_k,
        "raw": raw or None,
        "features": features,
        "preprocessing": None if preprocessing is None else _parsed(preprocessing),
        "device": device,
        "threads": threads,
        "precision": precision,
        "batch_size": batch_size,
        "executor": executor,
        "workers": workers,
        "max_pixels": max_pixels,
        "overwrite": overwrite or None,
        "resume": resume or None,
    }
    given = {name: value for name, value in flags.items() if value is not None}
    _check_order(model, inputs or [])
    if inputs:
        job = Job(None, model=model, inputs=inputs, **given)
    elif model.lower().endswith(".json") and not hub.is_address(model):
        job = Job(model, **given)
    else:
        raise LayerbookError(f"name the inputs after {model}, or give a run config (.json) alone")
    follow(job)
    if job.report.failed:
        raise typer.Exit(2 if job.report.failed == job.report.done else 1)


def _check_order(model: str, inputs: list[str]) -> None:
    """A job would only say that it cannot find or read what is in the wrong place."""
    from layerbook.inference.images import SUFFIXES

    is_folder = os.path.isdir(os.path.expanduser(model)) and model not in models.files()
    if is_folder or model.lower().endswith((*SUFFIXES, ".npy")):
        raise LayerbookError(f"the model comes first, as in: layerbook run resnet18 {model}")
    for name in inputs:
        if name.lower().endswith((".csv", ".jsonl")) and not os.path.exists(name):
            raise LayerbookError(f"{name} is not an image or an array; to write it, use -o {name}")


def _parsed(text: str) -> object:
    try:
        return jsontext.parse_unique(text)
    except FormatError as error:
        raise FormatError(f"--preprocessing: {error}") from None
