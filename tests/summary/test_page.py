"""What the page holds. What its script does with that is in checks/test_page.py."""

import base64
import hashlib
import random

import numpy as np
import pytest

import layerbook as lb
from layerbook import layers as L
from layerbook.summary.layout import arrange
from layerbook.summary.origins import origins
from tests.helpers.pages import Page, conv, stages, twins


def test_the_page_is_named_after_the_model_or_else_its_file(command, tmp_path):
    lb.save(stages(1, 1), tmp_path / "unnamed.v2.json")
    lb.save(twins(), tmp_path / "named.json")
    cases = {tmp_path / "unnamed.v2.json": "unnamed.v2", tmp_path / "named.json": "twins"}
    for source, name in (cases | {"resnet18": "resnet18"}).items():
        assert command("show", source, "-o", tmp_path / "m.html")[0] == 0
        page = Page((tmp_path / "m.html").read_text("utf-8"))
        assert [page.having("tag", tag)[0]["text"] for tag in ("title", "h1")] == [name] * 2


def test_the_drawing_ends_in_the_names_of_the_signature():
    ports = {"inputs": [{"name": "photo"}], "outputs": [{"name": "map"}]}
    for model in conv(signature=ports), L.DAGNetwork(layers=[conv()], signature=ports):
        grid = Page(model.summary().page()).model()["grid"]
        assert [end["name"] for end in grid["inputs"] + grid["outputs"]] == ["photo", "map"]


def test_the_page_has_the_real_edges_with_or_without_shapes():
    for model in twins(), twins(input_shape=None):
        data = Page(model.summary().page()).model()
        outer, inner = (
            [sources for *_, sources in each["grid"]["cells"]] for each in (data, data["layers"][1])
        )
        assert outer == [[], [], [0], [1], [2, 3], [4], [3]]
        assert inner == [[], [0], [1], [2, 0], [3]]


def links(model):
    takes, gives = origins(model.summary().root)

    def paths(found):
        return [getattr(origin, "path", origin) for origin in found]

    return {row.path: paths(found) for row, found in takes.items()}, paths(x for _, x in gives)


def test_values_are_followed_through_the_borders_of_blocks():
    swap = L.DAGNetwork(name="swap", inputs=["a", "b"], layers=[conv("c")], links={"c": "a"})
    model = L.DAGNetwork(
        inputs=["x", "mask"],
        layers=[
            L.PipelineNetwork(name="outer", layers=[swap.replace(outputs=["b", "c"])]),
            conv("first"),
            conv("second"),
        ],
        links={"first": "outer:0", "second": "outer:1"},
        outputs=["second", "outer"],
    )
    for each in model, model.replace(input_shape=[(4, 8, 8)] * 2):
        takes, gives = links(each)
        assert takes == {"outer.swap.c": ["x"], "first": ["mask"], "second": ["outer.swap.c"]}
        assert gives == ["second", "mask", "outer.swap.c"]


def test_a_layer_with_layers_of_its_own_stands_between_them_and_the_rest():
    switch = L.SwitchLayer(name="switch", mode="Fit", layers=[conv("a"), conv("b")])
    takes, _ = links(L.PipelineNetwork(layers=[conv("before"), switch, conv("after")]))
    assert takes["switch"] == ["before", "switch.a", "switch.b"]
    assert takes["switch.a"] == takes["switch.b"] == takes["after"] == ["switch"]


def test_the_page_stands_alone_and_holds_no_values():
    constant = L.ConstantLayer(value=np.full(4, 0.8125))
    text = L.PipelineNetwork(layers=[constant]).summary().page()
    assert "float64 4" in text and "8125" not in text
    assert twins().initialized(1).summary().page() == twins().initialized(2).summary().page()
    page = Page(text)
    policy = page.having("http-equiv", "Content-Security-Policy")[0]["content"]
    assert policy.startswith("default-src 'none';") and "unsafe" not in policy
    for element in page.having("tag", "style")[0], page.having("tag", "script")[-1]:
        assert (
            base64.b64encode(hashlib.sha256(element["text"].encode()).digest()).decode() in policy
        )
    assert not any({"src", "href", "style"} & set(element) for element in page.elements)


def test_the_page_grows_as_the_model_does():
    def size(count):
        names = [f"layer{i:04}" for i in range(count)]
        layers = [*(L.ActivationLayer(name=name) for name in names), L.SumLayer(name="all")]
        return len(L.DAGNetwork(layers=layers, links={"all": names}).summary((4,)).page())

    assert size(1000) < 4.2 * size(250)


@pytest.mark.parametrize("seed", range(40))
def test_no_box_meets_another_or_an_edge(seed):
    rng, boxes = random.Random(seed), [[], []]
    for i in range(2, 32):
        boxes.append(rng.choices(range(min(i, 30))[-rng.choice([3, 30]) :], k=rng.randrange(4)))
    cells = arrange(boxes, 2, 2)
    owners = {(rank, column, None): i for i, (rank, column, _) in enumerate(cells)}
    assert len(owners) == len(boxes)
    for target, sources in zip(cells, boxes):
        for source in sources:
            rank, column, lane = cells[source]
            assert rank < target.rank
            for passed in range(rank + 1, target.rank):
                assert owners.setdefault((passed, column, lane), source) == source
