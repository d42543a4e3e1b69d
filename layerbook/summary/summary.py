"""Summary: a model's rows and totals, for the input that the model is likeliest to be given."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from layerbook.errors import LayerbookError, ShapeError
from layerbook.jsontext import MOST_LAYERS
from layerbook.layers import Layer
from layerbook.layers.fields import per_axis
from layerbook.layers.image_input import ImageInput
from layerbook.layers.networks import Network, stated_preprocessing
from layerbook.layers.shapes import FREE_LENGTH, example_shapes
from layerbook.layers.signature import Signature
from layerbook.layers.tree import Tree
from layerbook.ops.graph import Shape
from layerbook.summary import page, ports, tables
from layerbook.summary.measuring import Measures, measure
from layerbook.summary.rows import Role, Row, outline, shape_text, size
from layerbook.text import counted, rounded

_MOST_RUNS_UNASKED = 5000  # about half a second of lowering


@dataclass(frozen=True, repr=False)
class Summary:
    """A model's layers and totals, for its least batch. A count that cannot be known is None."""

    root: Row
    note: str
    """What was assumed of the input, or why there are no shapes."""
    signature: tuple[str, ...] = ()
    """A line for each input and output, with its name, type and lengths."""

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

    def page(self, name: str | None = None) -> str:
        """A self-contained HTML page that draws the graph, under this name or else the model's."""
        return page.render(self.root, name or self.root.name, self._totals())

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
            batch = next((shape[0] for shape in self.root.inputs or () if shape), 1)
            samples = "one sample" if batch == 1 else f"a batch of {batch}"
            lines.append(
                f"{counted(work, 'multiply-add')}{about} for {samples}. Only the operations of "
                "convolutions and matrix products are counted; each is two FLOPs."
            )
        return [*self.signature, *lines, *filter(None, [self.note])]


def summarize(model: Layer, most_runs: int = MOST_LAYERS) -> Summary:
    """A model that cannot be lowered still has its layers listed, with a note of the reason."""
    tree, measures = Tree(model), Measures()
    shapes, free = _input_shapes(model)
    if not shapes and 0 not in model.input_counts():
        note = f"Shapes and operations need the input's shape. Give it {_how([(1, 3, 224, 224)])}."
        return Summary(outline(tree, measures), note, _signature(model, False))
    problem = ""
    try:
        try:
            measures = measure(tree, shapes, most_runs)
        except ShapeError:  # the nearest size that the model accepts takes longer to find
            if not (inputs := model.input_ports()):
                raise
            signature = model.signature or Signature(inputs=inputs)
            shapes = example_shapes(model.replace(signature=signature), 1)
            measures = measure(tree, shapes, most_runs)
    except LayerbookError as error:
        given = " and ".join(map(shape_text, shapes))
        reason = str(error).replace("\n", "; ")
        problem = f"There are no shapes for an input of {given}: {reason}. "
    taken = ", ".join(f"{name} = {shapes[i][axis]}" for name, (i, axis) in free.items())
    note = f"Free lengths are taken as {taken}. Give others {_how(shapes)}." if free else ""
    lines = _signature(model, infer=not problem)
    return Summary(outline(tree, measures), (problem + note).strip(), lines)


def _how(shapes: list[Shape]) -> str:
    """How a user would ask for these shapes."""
    samples = [shape[1:] for shape in shapes]
    options = " ".join(f"--input-shape {','.join(map(str, each)) or '[]'}" for each in samples)
    argument = samples if samples[1:] else samples[0]
    return f"without the batch, as in {options} or summary(input_shape={argument})"


def _signature(model: Layer, infer: bool) -> tuple[str, ...]:
    inputs, outputs = ports.described(model, infer)
    return *(f"Takes {text}." for text in inputs), *(f"Gives {text}." for text in outputs)


def at_a_glance(model: Layer) -> str | None:
    """The summary for a notebook, which asks of its own accord, and without it shows the repr."""
    try:
        return summarize(model, _MOST_RUNS_UNASKED)._repr_html_()
    except Exception:  # a user's `lower` may raise anything, and will again when it is called
        return None


def _input_shapes(model: Layer) -> tuple[list[Shape], dict[str, tuple[int, int]]]:
    """The likeliest shape of each input, and the input and axis of each length left free."""
    stated: list[tuple[Any, ...]] = [port.shape or () for port in model.input_ports()]
    if stated_preprocessing(model):
        with suppress(LayerbookError):
            steps = ImageInput.of(model).steps
            if side := steps.size or steps.resize:
                image = 1, *steps.sample_shape(*per_axis(side, 2, "resize"))
                stated = stated or [image]
                if len(stated[0]) == len(image):
                    stated[0] = tuple(
                        n if isinstance(n, int) else m for n, m in zip(stated[0], image)
                    )
    batch = next((shape[0] for shape in stated if shape), None)
    free = {
        n: (i, axis)
        for i, shape in enumerate(stated)
        for axis, n in enumerate(shape)
        if isinstance(n, str) and axis and n != batch
    }
    return [
        tuple(n if isinstance(n, int) else FREE_LENGTH if n in free else 1 for n in shape)
        for shape in stated
    ], free
