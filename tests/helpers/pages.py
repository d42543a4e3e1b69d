"""Models to show, and a reader of the page, for the tests with and without a browser."""

import json
from html.parser import HTMLParser

from layerbook import layers as L

NAMES = [
    "<script>alert(1)</script>",
    "</script><!--<img src=x>",
    "\"' onload='x",
    "[bold red]a[/]",
    "\x1b[2J\x9b\x07",
    "a\nb\r",
    "\u202egnp\u2066",
    "$title ${graph} &amp;",
]


class Page(HTMLParser):
    """Each element's tag, attributes and first text."""

    def __init__(self, text):
        super().__init__()
        self.elements = []
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.elements.append({"tag": tag, **dict(attributes)})

    def handle_data(self, data):
        if self.elements:
            self.elements[-1].setdefault("text", data)

    def having(self, key, value):
        return [element for element in self.elements if element.get(key) == value]

    def model(self):
        """The data that the page's script draws."""
        return json.loads(self.having("id", "model")[0]["text"])

    def drawn(self):
        """Each layer that gets a box."""
        model = self.model()
        return model["layers"][model["top"] != [0] :]


def conv(name=None, **fields):
    return L.ConvolutionLayer(**{"name": name, "bands": 4, "window": 3, "padding": 1} | fields)


def twins(**fields):
    block = L.DAGNetwork(
        name="block",
        layers=[conv("conv"), L.BatchNormalizationLayer(name="norm"), L.SumLayer(name="add")],
        links={"add": ["norm", "input"]},
    )
    return L.DAGNetwork(
        name="twins",
        inputs=["left", "right"],
        layers=[block, L.SharedLayer(name="again", layer="block"), L.ConcatLayer(name="both")],
        links={"block": "left", "again": "right", "both": ["block:0", "again"]},
        outputs=["both", "again"],
        **{"input_shape": [(4, 8, 8)] * 2} | fields,
    )


def stages(count, blocks):
    """A model of 3 * count * blocks + 2 layers, three deep, whose last convolution costs most."""

    def block(window=3):
        layers = [conv("conv", window=window, padding=window // 2), L.ActivationLayer(name="act")]
        return L.DAGNetwork(
            layers=[*layers, L.SumLayer(name="add")], links={"add": ["act", "input"]}
        )

    inner = [[block()] * blocks for _ in range(count)]
    inner[-1][-1] = block(5)
    middle = [L.PipelineNetwork(name=f"stage{i}", layers=each) for i, each in enumerate(inner)]
    layers = [conv("stem"), *middle, L.FullyConnectedLayer(name="head", outputs=10)]
    return L.PipelineNetwork(layers=layers, input_shape=(3, 8, 8))
