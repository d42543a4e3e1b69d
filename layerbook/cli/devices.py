"""`layerbook devices`."""

from layerbook.cli.app import app, say
from layerbook.devices import NAMES


@app.command()
def devices() -> None:
    """List the devices."""
    say("\n".join(NAMES))
