"""The options that `run` and `eval` share, each of which is a field of a run config."""

from collections.abc import Collection, Mapping
from typing import Annotated, Any

from typer import Option

from layerbook import jsontext
from layerbook.errors import FormatError
from layerbook.layers.tasks import TASKS

_INPUTS, _MACHINE = "Reading inputs", "Where it runs"

Task = Annotated[str | None, Option(help=f"{', '.join(TASKS)}, or a JSON object.")]
Labels = Annotated[str | None, Option(metavar="FILE", help="The classes' names, one on each line.")]
Column = Annotated[
    list[str] | None,
    Option(
        metavar="NAME",
        help="A table's column to read. It may be repeated.",
        rich_help_panel=_INPUTS,
    ),
]
Header = Annotated[
    bool | None,
    Option(
        "--header/--no-header",
        help="Whether a table's first row has names.",
        rich_help_panel=_INPUTS,
    ),
]
Decimal = Annotated[
    str | None, Option(help="A table's decimal mark: . or ,", rich_help_panel=_INPUTS)
]
Encoding = Annotated[
    str | None, Option(help="Of text that is not UTF-8, such as cp1252.", rich_help_panel=_INPUTS)
]
Preprocessing = Annotated[
    str | None,
    Option(
        help="Changes to the model's own, such as '{\"resize\": 256}'.", rich_help_panel=_INPUTS
    ),
]
Audio = Annotated[
    str | None,
    Option(help="The same for sound, such as '{\"rate\": 16000}'.", rich_help_panel=_INPUTS),
]
Tokenizer = Annotated[
    str | None,
    Option(metavar="FILE", help="A tokenizer.json, or its hf:// path.", rich_help_panel=_INPUTS),
]
MaxTokens = Annotated[int | None, Option(help="Longer texts are cut.", rich_help_panel=_INPUTS)]
MaxPixels = Annotated[
    int | None, Option(help="Larger images get an error row.", rich_help_panel=_INPUTS)
]
Device = Annotated[
    str | None,
    Option(help="auto, cpu, cuda, cuda:1, opencl or reference.", rich_help_panel=_MACHINE),
]
Threads = Annotated[
    int | None,
    Option(help="All cores by default; on Ray, each worker's.", rich_help_panel=_MACHINE),
]
Precision = Annotated[
    str | None, Option(help="Double, Float, Half or Int8.", rich_help_panel=_MACHINE)
]
BatchSize = Annotated[
    int | None, Option(help="The most inputs to run at once.", rich_help_panel=_MACHINE)
]
Executor = Annotated[
    str | None, Option(help="local (the default) or ray.", rich_help_panel=_MACHINE)
]
Workers = Annotated[
    int | None, Option(help="The most Ray workers to use.", rich_help_panel=_MACHINE)
]


def settings(flags: Mapping[str, Any], but: Collection[str]) -> dict[str, Any]:
    """Those that were given, as a run config has them. Only `header` can be given as false."""
    given = {
        name: value
        for name, value in flags.items()
        if name not in but and value is not None and (value is not False or name == "header")
    }
    for name in given.keys() & {"preprocessing", "audio", "task"}:
        if name != "task" or given[name].lstrip().startswith("{"):
            try:
                given[name] = jsontext.parse_unique(given[name])
            except FormatError as error:
                raise FormatError(f"--{name}: {error}") from None
    return given
