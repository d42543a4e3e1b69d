"""Summary: a model's rows and totals, for the input that the model is likeliest to be given."""

from dataclasses import dataclass

from layerbook.errors import LayerbookError
from layerbook.jsontext import MOST_LAYERS
from layerbook.layers import Layer, PipelineNetwork
from layerbook.layers.fields import SampleShape, per_axis
from layerbook.layers.networks import Network, stated_preprocessing
from layerbook.layers.shapes import FREE_LENGTH
from layerbook.layers.tree import Tree
from layerbook.ops.graph import Shape
from layerbook.summary import page, tables
from layerbook.summary.measuring import Measures, measure
from layerbook.summary.rows import Role, Row, outline, shape_text, size
from layerbook.text import counted, rounded

_MOST_RUNS_UNASKED = 5000  # about half a second of lowering
_HOW = "without the batch, as in --input-shape 3,224,224 or summary(input_shape=(3, 224, 224))"


@dataclass(frozen=True, repr=False)
class Summary:
    """A model's layers and totals, for a batch of one. A count that cannot be known is None."""

    root: Row
    note: str
    """What was assumed of the input, or why there are no shapes."""

    @property
    def rows(self) -> list[Row]:
        """Every layer, each network before the layers in it."""
        return list(self.root.walk())[isinstance(self.root.layer, Network) :]

    @property
    def parameters(self) -> int | None:
        """Values in weights, frozen ones too. A shared weight counts once, statistics never."""
        return self.root.parameters

    @property
    def trainable(self) -> int | None:
        return self._values("trainable")

    @property
    def statistics(self) -> int | None:
        """Values in running means and variances."""
        return self._values("statistics")

    @property
    def multiply_adds(self) -> int | None:
        """Of convolutions and matrix products, as direct sums."""
        return self.root.multiply_adds

    def text(self, width: int = 80) -> str:
        """The table, which fits this many columns if it can do so with nothing cut."""
        return tables.as_text(self._heading(), self.rows, self._totals(), width)

    def page(self) -> str:
        """A self-contained HTML page that draws the graph."""
        return page.render(self.root, self._totals())

    def __repr__(self) -> str:
        return self.text()

    def _repr_html_(self) -> str:
        return tables.as_html(self._heading(), self.rows, self._totals())

    def _values(self, role: Role) -> int | None:
        return size([held for row in self.root.walk() for held in row.weights if held.role == role])

    def _heading(self) -> str:
        root = self.root
        kind = type(root.layer).__name__
        heading = f"{root.name} ({kind})" if root.layer.name else kind
        if not root.inputs:
            return heading
        takes, gives = (" and ".join(map(shape_text, s or ())) for s in (root.inputs, root.outputs))
        return f"{heading}: {takes} -> {gives}"

    def _totals(self) -> list[str]:
        """Sentences, which also say what is counted."""
        if self.parameters is None:
            lines = ["The parameters cannot all be counted: some have no values, and no shape yet."]
        else:
            trainable = f"{self.trainable:,}" if self.trainable != self.parameters else "all"
            share = f", {trainable} trainable" if self.parameters else ""
            if statistics := self.statistics:
                share += f", not counting {statistics:,} running statistics"
            lines = [f"{counted(self.parameters, 'parameter')}{share}."]
        if (work := self.multiply_adds) is not None:
            about = f" ({rounded(work)})" if work >= 1000 else ""
            lines.append(
                f"{counted(work, 'multiply-add')}{about} for one sample. Only the operations of "
                "convolutions and matrix products are counted; each is two FLOPs."
            )
        return [*lines, self.note] if self.note else lines


def summarize(model: Layer, most_runs: int = MOST_LAYERS) -> Summary:
    """A model that cannot be lowered still has its layers listed, with a note of the reason."""
    tree, measures = Tree(model), Measures()
    shapes, guessed = _input_shapes(model)
    if not shapes and 0 not in model.input_counts():
        note = f"Shapes and operations need the input's shape. Give it {_HOW}."
        return Summary(outline(tree, measures), note)
    note = f"Free lengths are taken as {FREE_LENGTH}. Give others {_HOW}." if guessed else ""
    try:
        measures = measure(tree, shapes, most_runs)
    except LayerbookError as error:
        given = " and ".join(map(shape_text, shapes))
        reason = str(error).replace("\n", "; ")
        note = f"There are no shapes for an input of {given}: {reason}. {note}".strip()
    return Summary(outline(tree, measures), note)


def at_a_glance(model: Layer) -> str | None:
    """The summary for a notebook, which asks of its own accord, and without it shows the repr."""
    try:
        return summarize(model, _MOST_RUNS_UNASKED)._repr_html_()
    except Exception:  # a user's `lower` may raise anything, and will again when it is called
        return None


def _input_shapes(model: Layer) -> tuple[list[Shape], bool]:
    """A batch of one for each input, and whether any length had to be guessed."""
    samples, steps = list(_declared(model)), stated_preprocessing(model)
    side = steps and (steps.size or steps.resize)
    if steps and side:
        image = (steps.band_count, *per_axis(side, 2, "resize"))
        if not samples:
            samples = [image]
        elif len(samples[0]) == len(image):
            samples[0] = tuple(n or m for n, m in zip(samples[0], image))
    shapes = [(1, *(n or FREE_LENGTH for n in sample)) for sample in samples]
    return shapes, any(None in sample for sample in samples)


def _declared(model: Layer) -> tuple[SampleShape, ...]:
    """The model's own input shapes, or those of the layer that it begins with."""
    if isinstance(model, PipelineNetwork) and model.layers and not model.input_shapes():
        return _declared(model.layers[0])
    return model.input_shapes()
