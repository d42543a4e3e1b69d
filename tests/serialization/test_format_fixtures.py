"""Files that a released format wrote must load for good, and compute what they computed then.

The fixtures are never edited. `python -m tests.serialization.test_format_fixtures` adds one for
each layer that has none, from its cases: a model, and beside it its inputs and outputs.
"""

from math import prod
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

import layerbook as lb
from layerbook import layers
from layerbook.layers.base import FORMAT, REGISTRY
from tests.cases import CASES
from tests.helpers.checks import assert_close, outputs

FIXTURES = Path(__file__).parents[1] / "fixtures"
CURRENT = FIXTURES / f"format{FORMAT}"


def lacking():
    ours = (name for name, kind in REGISTRY.items() if kind.__module__.startswith("layerbook."))
    return [name for name in ours if not (CURRENT / f"{name}.json").exists()]


def test_every_layer_has_a_fixture():
    assert not lacking(), "add them with: python -m tests.serialization.test_format_fixtures"


@pytest.mark.parametrize("path", sorted(FIXTURES.glob("format*/*.json")), ids=lambda p: p.stem)
def test_a_fixture_computes_what_it_did(path):
    arrays = safetensors.numpy.load_file(path.with_suffix(".answers.safetensors"))
    inputs, expected = ([arrays[key] for key in sorted(arrays) if key[0] == c] for c in "xy")
    results = outputs(lb.load(path).compile("reference")(*inputs))
    for actual, answer in zip(results, expected, strict=True):
        assert_close(actual, answer)


def test_fixtures_of_this_format_are_saved_as_the_same_bytes(tmp_path):
    for path in CURRENT.glob("*.json"):
        lb.save(lb.load(path), tmp_path / path.name)
    for copy in tmp_path.iterdir():
        assert copy.read_bytes() == (CURRENT / copy.name).read_bytes(), copy.name


def add_fixture(name, model, inputs):
    lb.save(model, CURRENT / f"{name}.json")
    results = outputs(model.compile("reference")(*inputs))
    arrays = {
        f"{side}{i:03}": np.array(array, order="C")
        for side, given in (("x", inputs), ("y", results))
        for i, array in enumerate(given)
    }
    (CURRENT / f"{name}.answers.safetensors").write_bytes(safetensors.numpy.save(arrays))


def side_by_side(cases):
    """One network that runs each case on inputs of its own, and those inputs."""
    inputs, links = {}, {}
    for i, case in enumerate(cases):
        own = {f"x{len(inputs) + j}": x for j, x in enumerate(case.inputs(np.float32))}
        links[str(i)] = list(own)
        inputs |= own
    parts = [case.layer.replace(name=None) for case in cases]
    network = layers.DAGNetwork(inputs=[*inputs], outputs=[*links], layers=parts, links=links)
    return network, list(inputs.values())


if __name__ == "__main__":
    for name in lacking():
        cases = [case for case in CASES if type(case.architecture).__name__ == name]
        cases = cases or [case for case in CASES if name in case.architecture.to_json()]
        small = [case for case in cases if sum(map(prod, case.shapes)) < 1000]
        add_fixture(name, *side_by_side(small or cases[:1]))
