"""From a flat list of layers with dotted paths to networks inside networks."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import count, groupby
from typing import Any

from layerbook.layers import AttentionLayer, DAGNetwork, Layer, PipelineNetwork
from layerbook.serialization.building.values import Variable, maker
from layerbook.serialization.shorthand import needed_links


@dataclass
class Block:
    """Steps that follow one another within one module, and so become a network."""

    path: str
    items: list["Variable | Block"]

    def steps(self) -> Iterator[Variable]:
        for item in self.items:
            yield from item.steps() if isinstance(item, Block) else [item]


def grouped(paths: Mapping[Variable, str], taken: set[str]) -> Block:
    """The steps, in their order, with those of each module that is large enough in a block."""

    def items(steps: list[Variable], depth: int, is_outermost: bool) -> list[Variable | Block]:
        found: list[Variable | Block] = []
        for parts, members in groupby(steps, lambda step: paths[step].split(".")[:-1][: depth + 1]):
            run, path = list(members), ".".join(parts)
            if len(parts) <= depth:
                found += run
                continue
            is_all = len(run) == len(steps)
            inside = items(run, depth + 1, is_outermost and is_all)
            # Two plain layers in a block, such as an MLP's, read better as `mlp.fc1`, `mlp.fc2`.
            is_part = is_outermost or parts[-1].isdecimal() or len(run) > 2
            if len(inside) > 1 and is_part and path not in taken and not is_all:
                taken.add(path)
                inside = [Block(path, inside)]
            found += inside
        return found

    return Block("", items(list(paths), 0, True))


class Wiring:
    """Makes a network of each block. What crosses its border becomes its inputs and outputs."""

    def __init__(
        self,
        paths: Mapping[Variable, str],
        layers: Mapping[Variable, Layer],
        inputs: Mapping[Variable, str],
        outputs: Sequence[Variable],
    ) -> None:
        self._paths, self._layers, self._inputs = paths, layers, inputs
        self._uses = Counter([*outputs, *(x for step in paths for x in step.inputs)])
        self._given: dict[Variable, list[Variable]] = {}  # those of a step's outputs that are used
        for x in self._uses:
            self._given.setdefault(maker(x), []).append(x)

    def network(
        self,
        block: Block,
        inputs: Mapping[Variable, str],
        outputs: Sequence[Variable],
        fields: dict[str, Any],
    ) -> Layer:
        names, layers, sources = dict(inputs), [], {}
        for item in block.items:
            name = self._name(item, block)
            if isinstance(item, Block):
                taken, given = self._border(item)
                own = dict(zip(taken, self._input_names(item, taken)))
                layers.append(self.network(item, own, given, {"name": name}))
                names |= {y: f"{name}:{i}" if given[1:] else name for i, y in enumerate(given)}
            else:
                taken = list(item.inputs)
                layers.append(self._layers[item].replace(name=name))
                for y in self._given[item]:
                    names[y] = name if y.position is None else f"{name}:{y.position}"
            sources[name] = tuple(names[x] for x in taken)
        links = needed_links([*inputs.values()], layers, sources)
        ends = [names[y] for y in outputs]
        is_usual = ends == ([*sources][-1:] or [*inputs.values()])
        fields = fields | {"layers": layers}
        if inputs and layers and is_usual and not links and all(sources.values()):
            return PipelineNetwork.from_document(fields)
        wires = {"inputs": [*inputs.values()], "links": links}
        return DAGNetwork.from_document(fields | wires | {"outputs": None if is_usual else ends})

    def _name(self, item: Variable | Block, block: Block) -> str:
        path = item.path if isinstance(item, Block) else self._paths[item]
        return path[len(block.path) + 1 :] if block.path else path

    def _border(self, block: Block) -> tuple[list[Variable], list[Variable]]:
        """What a block takes from outside, and what is used outside of all that it makes."""
        steps = dict.fromkeys(block.steps())
        inside = Counter(x for step in steps for x in step.inputs)
        made = (y for step in steps for y in self._given[step])
        taken = [x for x in inside if maker(x) not in steps]
        return taken, [y for y in made if self._uses[y] > inside[y]]

    def _input_names(self, block: Block, taken: Sequence[Variable]) -> list[str]:
        """The model's own inputs keep their names, and others are named after what made them."""
        used, names = {self._name(item, block) for item in block.items}, []
        masks = {
            x
            for step in block.steps()
            if isinstance(step.layer, AttentionLayer) and (step.layer.mask or step.layer.bias)
            for x in step.inputs[-1:]
        }
        for x in taken:
            if not taken[1:]:
                name = "input"
            elif x in self._inputs:
                name = self._inputs[x]
            elif x in masks or x.dtype.kind == "b":
                name = "mask"
            else:
                name = self._paths[maker(x)].rpartition(".")[2] if "input" in used else "input"
                name = name.rstrip("0123456789_") or "input"
            name = next(new for i in count(1) if (new := f"{name}{i if i > 1 else ''}") not in used)
            used.add(name)
            names.append(name)
        return names
