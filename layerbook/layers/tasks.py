"""A model's task: what its outputs mean. The package `inference.tasks` turns them into rows."""

from typing import Annotated, Any, Literal, Self, TypeAlias

from pydantic import Field, GetJsonSchemaHandler, PlainValidator, ValidationError, model_validator

from layerbook.errors import suggestion
from layerbook.layers import records
from layerbook.layers.fields import Count, Record
from layerbook.layers.problems import problems

Fraction: TypeAlias = Annotated[float, Field(ge=0, le=1)]


class Task(Record):
    """In JSON, a name such as "Detect", or an object with that as its "class"."""

    def document(self, defaults: bool = False) -> str | dict[str, Any]:
        fields, name = records.as_data(self, defaults), type(self).__name__
        return {"class": name} | fields if fields else name


class OnOneOutput(Task):
    output: str | None = None
    """The output's name in the signature, or a layer's. By default, the first output."""


class Classify(OnOneOutput):
    """One class is right. Rows have the likeliest."""

    threshold: Fraction | None = None
    """Classes that score less are left out."""


class MultiLabel(OnOneOutput):
    """Any number of classes is right, so each logit has a sigmoid of its own."""

    threshold: Fraction = 0.5
    """Classes that score less are left out."""


class Embed(OnOneOutput):
    """One vector stands for the input."""

    pooling: Literal["Mean", "Max", "First", "Last"] = "Mean"
    """Over the tokens of (tokens, features), less any padding, or over the pixels of a map."""
    unit_length: bool = True


class Values(Task):
    """The outputs as they are."""

    outputs: Annotated[tuple[str, ...], Field(min_length=1)] | None = None
    """Names of outputs or layers. By default, all of the model's outputs."""


class Detect(Task):
    """Boxes around objects. What is left out follows from the mode."""

    mode: Literal["DETR", "Separate", "YOLO", "YOLOv5", "Rows"] | None = None
    """DETR: logits and boxes for each query. Separate: probabilities and boxes. YOLO: one output
    of (4 + classes, boxes). YOLOv5: (boxes, 5 + classes), with objectness. Rows: (boxes, 6), of
    corners, score and class. By default, as the outputs show."""
    scores: str | None = None
    """The name of the output that has the scores, or of the only one."""
    boxes: str | None = None
    """The name of the output that has the boxes."""
    activation: Literal["Softmax", "Sigmoid", "Identity"] | None = None
    """What makes probabilities of the scores."""
    background: Literal["First", "Last", "Absent"] | None = None
    """Which class stands for no object."""
    box: Literal["Centre", "Corners", "CornersYX"] | None = None
    """Centre is x, y, width and height. Corners is left, top, right and bottom."""
    units: Literal["Fractions", "Pixels"] | None = None
    """Of the model's input."""
    threshold: Fraction | None = None
    """Boxes that score less are left out."""
    overlap: Fraction | None = None
    """A box goes if its intersection over union with a better one of its class is above this."""
    clip: bool | None = None
    """Whether boxes are cut off at the photo's edges."""
    most: Count = 300
    """The most boxes for one photo."""


class OnMap(OnOneOutput):
    layout: Literal["NCHW", "NHWC"] | None = None
    """Of the output. By default, that of the input."""


class Segment(OnMap):
    """A class for each pixel: from scores for each class, one score, or class indices."""

    threshold: Fraction = 0.5
    """With one score for a pixel, the probability above which its class is 1."""


class Image(OnMap):
    """A picture of one band or three, as from style transfer, super-resolution or depth."""

    levels: tuple[float, float] | Literal["Input", "Stretch"] | None = None
    """The values of black and white. Input undoes the preprocessing, and Stretch takes each
    picture's least and greatest. By default Input, or Stretch for one band from three."""
    bits: Literal[8, 16] = 8
    """16 is for one band."""
    size: Literal["Output", "Original"] = "Output"

    @model_validator(mode="after")
    def _check_levels(self) -> Self:
        if isinstance(self.levels, tuple) and self.levels[0] == self.levels[1]:
            raise ValueError("levels needs different values for black and white")
        return self


TASKS: dict[str, type[Task]] = {
    kind.__name__: kind for kind in (Classify, MultiLabel, Embed, Values, Detect, Segment, Image)
}


def _read(value: Any) -> Task:
    if isinstance(value, Task):
        return value
    fields = dict(value) if isinstance(value, dict) else {"class": value}
    name = fields.pop("class", None)
    kinds = (kind for known, kind in TASKS.items() if known.lower() == str(name).lower())
    if (kind := next(kinds, None)) is None:
        raise ValueError(
            f'needs one of {", ".join(TASKS)}, or an object with that as its "class", '
            f"got {value if name is None else name!r:.60}{suggestion(name, TASKS)}"
        )
    try:
        return kind.model_validate(fields)
    except ValidationError as error:
        raise ValueError("\n".join(problems(error, fields, kind, {}))) from None


class _Schema:
    @staticmethod
    def __get_pydantic_json_schema__(_: Any, handler: GetJsonSchemaHandler) -> dict[str, Any]:
        def form(name: str, kind: type[Task]) -> dict[str, Any]:
            kind.model_rebuild()
            schema = handler.resolve_ref_schema(handler(kind.__pydantic_core_schema__))
            properties = {"class": {"const": name}} | schema["properties"]
            return schema | {"properties": properties, "required": ["class"]}

        return {"anyOf": [{"enum": list(TASKS)}, *(form(*each) for each in TASKS.items())]}


AnyTask: TypeAlias = Annotated[Task, PlainValidator(_read), _Schema]
