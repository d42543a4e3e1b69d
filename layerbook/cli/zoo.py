"""`layerbook zoo`."""

import orjson

from layerbook import models
from layerbook.cli.app import app, say, table
from layerbook.serialization.weights import WeightsFile


@app.command()
def zoo() -> None:
    """List the pretrained models. Those not cached are downloaded when first used."""
    rows = [("name", "size", "cached", "licence", "task", "source")]
    for name, path in models.files().items():
        model = orjson.loads(path.read_bytes())
        weights = WeightsFile.model_validate(model["weights"])
        count = weights.size or path.with_name(weights.file).stat().st_size
        size = f"{count / 1e6:3.0f} MB" if count >= 1e6 else f"{count / 1e3:3.0f} kB"
        cached = "yes" if weights.is_at_hand() else "no"
        task = model.get("task", "Classify")
        task = task["class"] if isinstance(task, dict) else task
        rows.append((name, size, cached, model["licence"], task, model["source"]))
    say(table(rows))
