"""Which layers make what a layer takes, however many networks' borders lie between them."""

from collections.abc import Sequence

from layerbook.layers import DAGNetwork, PipelineNetwork
from layerbook.layers.networks import split_source
from layerbook.summary.rows import Row

Origin = Row | str  # of a value: the layer that makes it, or the name of the model's input


def origins(root: Row) -> tuple[dict[Row, list[Origin]], list[tuple[str, Origin]]]:
    """What each layer takes, and each of the model's outputs by name. It needs no shapes.

    A network only passes values on, so it takes nothing and is the origin of nothing.
    """
    takes: dict[Row, list[Origin]] = {}

    def follow(row: Row, values: Sequence[Origin]) -> Sequence[Origin]:
        """The origin of each of a layer's outputs, from that of each of its inputs."""
        layer = row.layer
        if isinstance(layer, PipelineNetwork) and row.inside:
            for inner in row.inside:
                values = follow(inner, values)
            return values
        if isinstance(layer, DAGNetwork) and row.inside:
            if len(values) != len(layer.inputs):  # without shapes, outputs cannot be counted
                takes[row], values = list(dict.fromkeys(values)), [row] * len(layer.inputs)
            made: dict[str, Sequence[Origin]] = {n: [x] for n, x in zip(layer.inputs, values)}
            for inner, sources in zip(row.inside, layer.sources().values()):
                made[inner.name] = follow(inner, _gathered(sources, made))
            return _gathered(layer.output_sources(), made)
        takes[row] = list(dict.fromkeys(values))
        for inner in row.inside:  # whose inputs this layer makes, and whose outputs it takes
            results = follow(inner, [row] * len(inner.inputs or [None]))
            takes[row] += dict.fromkeys(origin for origin in results if origin is not row)
        return [row] * len(row.outputs or [None])

    model = root.layer
    many = len(root.inputs) if root.inputs is not None else model.input_counts()[0]
    results = follow(root, model.input_names(many))
    return takes, list(zip(model.output_names(len(results)), results))


def _gathered(sources: Sequence[str], made: dict[str, Sequence[Origin]]) -> list[Origin]:
    values: list[Origin] = []
    for source in sources:
        name, position = split_source(source, made)
        outputs = made[name]
        values += outputs if position is None else outputs[position : position + 1] or outputs[-1:]
    return values
