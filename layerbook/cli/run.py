"""`layerbook run`."""
