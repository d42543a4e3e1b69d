"""What every command shares: the application, and printing that keeps users' text as text."""

import sys
from collections.abc import Sequence
from contextlib import suppress
from typing import Annotated, Any, TextIO

import typer
from rich.cells import cell_len, set_cell_size

from layerbook.cli import plugins
from layerbook.errors import LayerbookError
from layerbook.text import printable

app = typer.Typer(
    help="Neural networks as readable JSON.",
    no_args_is_help=True,
    context_settings={"help_option_names": ["--help", "-h"]},
    add_completion=False,
    pretty_exceptions_enable=False,
)


def _say_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version  # which is slow to import

        say(f"layerbook {version('layerbook')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_say_version, help="Print the version.")
    ] = False,
    modules: Annotated[
        list[str] | None,
        typer.Option(
            "--import",
            metavar="MODULE",
            callback=plugins.import_named,
            help="A module or a .py file that registers layers of your own.",
        ),
    ] = None,
) -> None:
    plugins.import_installed(report)


def command_line() -> Any:
    """The application, in which --import may also come after the name of any command."""
    group: Any = typer.main.get_command(app)
    (option,) = (each for each in group.params if each.name == "modules")
    option.expose_value = False
    for command in group.commands.values():
        command.params.append(option)
    return group


def table(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(cell_len, column)) for column in zip(*rows)]
    return "\n".join("  ".join(map(set_cell_size, row, widths)).rstrip() for row in rows)


def say(text: str) -> None:
    try:
        _print(text, sys.stdout)
        sys.stdout.flush()
    except BrokenPipeError:  # The pipe's reader has closed it, and Typer exits quietly.
        raise
    except OSError as error:
        with suppress(OSError):
            sys.stdout.close()  # Or Python would try to flush it again as it exits.
        raise LayerbookError(f"cannot write standard output: {error.strerror}") from None


def report(text: str) -> None:
    """Like `say`, on standard error."""
    _print(text, sys.stderr)


def _print(text: str, stream: TextIO) -> None:
    lines, encoding = map(printable, text.split("\n")), stream.encoding or "utf-8"
    print("\n".join(lines).encode(encoding, "backslashreplace").decode(encoding), file=stream)
