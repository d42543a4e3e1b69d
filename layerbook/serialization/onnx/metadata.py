"""What layerbook records in an ONNX file beside the graph."""

# A network's fields in a file's metadata. The licence has the key that ONNX suggests.
TEXT_METADATA = {
    "name": "layerbook.name",
    "licence": "model_license",
    "source": "layerbook.source",
    "scores": "layerbook.scores",
}
JSON_METADATA = {
    field: f"layerbook.{field}"
    for field in ("task", "preprocessing", "tokenizer", "audio", "columns", "labels")
}
# The doc_string of each initializer of floats, which says whether training may change it.
WEIGHT_NOTE, FIXED_NOTE = "layerbook: weight", "layerbook: fixed"
