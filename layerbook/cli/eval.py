"""`layerbook eval`."""

from __future__ import annotations

import json
import os
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from layerbook.cli import jobs
from layerbook.cli.app import app, report, say, table
from layerbook.cli.options import Model, Overwrite, chosen_output
from layerbook.text import counted, printable

if TYPE_CHECKING:
    from layerbook.inference import Evaluation

_MOST_CLASSES, _MOST_MISTAKES = 40, 10  # that are listed


@app.command("eval")
def evaluate(
    model: Model,
    source: Annotated[
        str, Argument(metavar="FOLDER", help="With a subfolder for each class; or a labelled CSV.")
    ],
    output: Annotated[
        str | None, Option("--output", "-o", help="A .png file for the confusion matrix.")
    ] = None,
    label_column: Annotated[str | None, Option(help='In a CSV; "label" by default.')] = None,
    as_json: Annotated[bool, Option("--json", help="Print all the figures as JSON.")] = False,
    task: jobs.Task = None,
    labels: jobs.Labels = None,
    column: jobs.Column = None,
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
) -> None:
    """Score a classifier on inputs whose classes are known."""
    given = jobs.settings(locals(), but=("output", "as_json", "overwrite"))
    # Pillow and the progress bar are for this command alone to wait for.
    from layerbook.cli.progress import follow
    from layerbook.inference import confusion
    from layerbook.inference.evaluating import Scorer

    if output:
        confusion.check_name(chosen_output(model, None, output, overwrite))
    scorer = Scorer(**given)
    if output:
        scorer.job.check_unread(os.path.expanduser(output))
    follow(scorer.job, scorer.add)
    result = scorer.result()
    if unlabelled := len(result.errors) - scorer.job.report.failed:
        report(f"left out, for want of a label: {counted(unlabelled, 'row')}")
    if output:
        result.draw(output)
        report(f"wrote {output}")
    say(_as_json(result) if as_json else _as_text(result))
    if result.errors:
        raise typer.Exit(1)


def _as_text(result: Evaluation) -> str:
    recall, support = result.recall, result.support
    names = [*recall] if len(recall) <= _MOST_CLASSES else sorted(recall, key=recall.__getitem__)
    classes = [(printable(n), f"{recall[n]:.1%}", f"{support[n]:,}") for n in names[:_MOST_CLASSES]]
    totals = [("accuracy", f"{result.accuracy:.1%}")]
    if len(result.classes) > 5:
        totals.append(("top-5", f"{result.top5:.1%}"))
    parts = [
        table([*totals, ("inputs", f"{result.count:,}")]),
        table([("class", "recall", "inputs"), *classes]),
    ]
    if rest := names[_MOST_CLASSES:]:
        parts[-1] += f"\nand {len(rest):,} more that do no worse; --json lists all"
    if mistakes := result.mistakes[:_MOST_MISTAKES]:
        lines = [
            [*map(printable, (m.input, m.expected, m.predicted, f"{m.score:.3f}", m.text or ""))]
            for m in mistakes
        ]
        parts.append(table([("worst mistakes", "expected", "predicted", "score", ""), *lines]))
    return "\n\n".join(parts)


def _as_json(result: Evaluation) -> str:
    figures = "accuracy", "top5", "count", "recall", "support", "errors"
    data = {name: getattr(result, name) for name in figures}
    data["mistakes"] = [mistake._asdict() for mistake in result.mistakes]
    data["confusion"] = [[*pair, count] for pair, count in result.confusion.items()]
    return json.dumps(data, indent=2)  # Its escapes keep any name safe for a terminal.
