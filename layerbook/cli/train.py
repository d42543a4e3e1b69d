"""`layerbook train`."""

import warnings
from contextlib import suppress
from typing import Annotated

from typer import Argument, Option

from layerbook.cli import jobs
from layerbook.cli.app import app, report
from layerbook.cli.options import Overwrite
from layerbook.errors import LayerbookError
from layerbook.serialization import hub


@app.command()
def train(
    model: Annotated[
        str,
        Argument(metavar="MODEL", help="A zoo name or a model file; or, alone, a train config."),
    ],
    folder: Annotated[
        str | None, Argument(metavar="FOLDER", help="With a subfolder of photos for each class.")
    ] = None,
    output: Annotated[
        str | None, Option("--output", "-o", metavar="FILE", help="The .json or .onnx to write.")
    ] = None,
    epochs: Annotated[int | None, Option(help="For the new head alone; 10 by default.")] = None,
    whole_epochs: Annotated[
        int | None, Option(help="For the whole model afterwards; none by default.")
    ] = None,
    learning_rate: Annotated[float | None, Option(help="The head's; 0.003 by default.")] = None,
    whole_learning_rate: Annotated[
        float | None, Option(help="By default, it follows the size of the weights.")
    ] = None,
    batch_size: Annotated[int | None, Option(help="16 by default.")] = None,
    validation: Annotated[
        str | None,
        Option(metavar="SHARE|FOLDER", help="What is held out; 0.2 of each class by default."),
    ] = None,
    patience: Annotated[
        int | None, Option(help="End a stage after so many epochs with no gain.")
    ] = None,
    flip: Annotated[bool | None, Option(help="Mirror photos at random, as by default.")] = None,
    crop: Annotated[bool | None, Option(help="Take random parts, as by default.")] = None,
    features: Annotated[
        str | None, Option(metavar="LAYER", help="The layer whose output the new head takes.")
    ] = None,
    curves: Annotated[
        str | None, Option(metavar="FILE", help="A .png or .svg for the loss and the accuracy.")
    ] = None,
    checkpoint: Annotated[
        str | None, Option(metavar="FOLDER", help="Keep the state here, to go on after a stop.")
    ] = None,
    seed: Annotated[int | None, Option(help="Decides the split, the order and the crops.")] = None,
    preprocessing: jobs.Preprocessing = None,
    max_pixels: jobs.MaxPixels = None,
    device: jobs.Device = None,
    threads: jobs.Threads = None,
    overwrite: Overwrite = False,
) -> None:
    """Give a model a new head, and train it on your own photos."""
    given = jobs.settings(locals(), but=())
    given |= {name: False for name, flag in (("flip", flip), ("crop", crop)) if flag is False}
    with suppress(ValueError):  # or else it is a folder
        given |= {"validation": float(validation)} if validation else {}
    from layerbook.tuning import Tuning  # only now, because it brings Pillow

    if folder is None and (not model.lower().endswith(".json") or hub.is_address(model)):
        raise LayerbookError(f"name the folder after {model}, or give a train config (.json) alone")
    job = Tuning(None if folder else given.pop("model"), **given)
    if not job.config.output:
        raise LayerbookError("name the file to write, as in -o model.json")
    warnings.filterwarnings("ignore", module="PIL")  # of odd tags, which do not stop a photo's use
    try:
        job.run(report, shows_bar=True)
    except KeyboardInterrupt:
        if job.config.checkpoint:
            report("stopped; the same command goes on from the checkpoint")
        raise
    report(f"wrote {' and '.join(filter(None, (job.config.output, job.config.curves)))}")
