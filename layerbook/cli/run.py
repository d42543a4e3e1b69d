"""`layerbook run`."""

import os
from typing import Annotated

import typer
from typer import Argument, Option

from layerbook import models
from layerbook.cli import jobs
from layerbook.cli.app import app
from layerbook.cli.options import Overwrite
from layerbook.errors import LayerbookError
from layerbook.serialization import hub


@app.command()
def run(
    model: Annotated[
        str, Argument(metavar="MODEL", help="A zoo name or a model file; or, alone, a run config.")
    ],
    inputs: Annotated[
        list[str] | None,
        Argument(metavar="INPUT", help="Images, sounds, text, tables, arrays, folders and globs."),
    ] = None,
    output: Annotated[
        str | None,
        Option("--output", "-o", help="A .csv, .jsonl or .npy file, or a folder for pictures."),
    ] = None,
    task: jobs.Task = None,
    labels: jobs.Labels = None,
    top_k: Annotated[int | None, Option(help="The most classes or boxes for each input.")] = None,
    threshold: Annotated[float | None, Option(help="The least score of a class or a box.")] = None,
    draw: Annotated[
        str | None, Option(metavar="FOLDER", help="Draw the boxes on copies of the photos.")
    ] = None,
    raw: Annotated[bool, Option("--raw", help="Give the model's outputs as they are.")] = False,
    features: Annotated[str | None, Option(help="Give the output of this layer.")] = None,
    column: jobs.Column = None,
    header: jobs.Header = None,
    decimal: jobs.Decimal = None,
    encoding: jobs.Encoding = None,
    preprocessing: jobs.Preprocessing = None,
    audio: jobs.Audio = None,
    tokenizer: jobs.Tokenizer = None,
    max_tokens: jobs.MaxTokens = None,
    max_pixels: jobs.MaxPixels = None,
    device: jobs.Device = None,
    threads: jobs.Threads = None,
    precision: jobs.Precision = None,
    batch_size: jobs.BatchSize = None,
    executor: jobs.Executor = None,
    workers: jobs.Workers = None,
    overwrite: Overwrite = False,
    resume: Annotated[bool, Option("--resume", help="Bring the output up to date.")] = False,
) -> None:
    """Run a model on files, with a row of results for each input."""
    given = jobs.settings(locals(), but=("model", "inputs"))
    # Pillow and the progress bar are for this command alone to wait for.
    from layerbook.cli.progress import follow
    from layerbook.inference import Job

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
    from layerbook.inference.inputs.intake import Intake

    is_folder = os.path.isdir(os.path.expanduser(model)) and model not in models.files()
    if is_folder or model.lower().endswith((*Intake.SUFFIXES, ".txt", ".csv")):
        raise LayerbookError(f"the model comes first, as in: layerbook run resnet18 {model}")
    for name in inputs[1:]:
        if (
            name.lower().endswith((".csv", ".jsonl"))
            and not os.path.exists(name)
            and "*" not in name
        ):
            raise LayerbookError(f"{name}: there is no such input; to write it, use -o {name}")
