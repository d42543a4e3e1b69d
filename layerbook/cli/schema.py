"""`layerbook schema`."""

from enum import StrEnum
from typing import Annotated

import orjson
import typer

from layerbook.cli.app import app, say
from layerbook.serialization.schema import config_schema, either_schema, model_schema


class Kind(StrEnum):
    MODEL = "model"
    RUN = "run"
    TRAIN = "train"


@app.command()
def schema(
    kind: Annotated[
        Kind | None, typer.Argument(help="By default, one for models and run configs.")
    ] = None,
) -> None:
    """Print the JSON Schema of model files, run configs or train configs, for an editor."""
    from layerbook.inference import RunConfig  # which brings Pillow
    from layerbook.tuning import TrainConfig

    match kind:
        case Kind.MODEL:
            chosen = model_schema()
        case Kind.RUN:
            chosen = config_schema(RunConfig)
        case Kind.TRAIN:
            chosen = config_schema(TrainConfig)
        case _:
            chosen = either_schema(RunConfig)
    say(orjson.dumps(chosen, option=orjson.OPT_INDENT_2).decode())
