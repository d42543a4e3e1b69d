"""MindsEye's one kind of network, a graph of UUIDs, as named layers in the order that they run."""

from collections import Counter
from dataclasses import replace
from typing import Any

from layerbook import layers as L
from layerbook.serialization.mindseye import names
from layerbook.serialization.mindseye.composing import rank_after
from layerbook.serialization.mindseye.source import Source
from layerbook.serialization.shorthand import needed_links


def _is_id(value: Any) -> bool:
    return isinstance(value, str)


def _ids(source: Source, key: str) -> list[str]:
    ids = source.get(key, "a list of ids", lambda v: isinstance(v, list) and all(map(_is_id, v)))
    return list(ids)


def network(source: Source) -> L.Layer:
    inputs, head = _ids(source, "inputs"), source.get("head", "an id", _is_id)
    if len(set(inputs)) < len(inputs):
        source.refuse("inputs", "names one id more than once")
    links = _needed(source, inputs, head)
    nodes, layers = source.part("nodes"), source.part("layers")
    layer_ids = {node: nodes.get(node, "a layer's id", _is_id) for node in links}
    parts = {node: layers.part(layer_id) for node, layer_id in layer_ids.items()}
    name_of = _names(source, inputs, parts)
    input_names = tuple(name_of[node] for node in inputs)

    ranks = dict(zip(inputs, source.ranks or ()))
    uses = Counter(layer_ids.values())
    owners: dict[str, L.Layer] = {}
    made: list[L.Layer] = []
    for node, layer_id in layer_ids.items():
        taken = tuple(map(ranks.get, links[node]))
        if layer_id in owners:
            made.append(L.SharedLayer(name=name_of[node], layer=str(owners[layer_id].name)))
        else:  # a shared layer must suit every use, so it is told nothing of this one
            part = replace(parts[node], ranks=taken if uses[layer_id] == 1 else None)
            made.append(owners.setdefault(layer_id, source.translate(part, name_of[node])))
        ranks[node] = rank_after(owners[layer_id], taken)

    if not made:  # Auto could narrow what passes through
        return L.DAGNetwork(
            inputs=input_names, outputs=(name_of[head],), layers=(), precision="Double"
        )
    sources = {name_of[node]: tuple(name_of[x] for x in taken) for node, taken in links.items()}
    needed = needed_links(input_names, made, sources)
    if len(inputs) == 1 and not needed and all(links.values()):
        return L.PipelineNetwork(layers=tuple(made))
    return L.DAGNetwork(inputs=input_names, layers=tuple(made), links=needed)


def _needed(source: Source, inputs: list[str], head: str) -> dict[str, list[str]]:
    """The links of the nodes that `head` depends on, each after those that feed it."""
    nodes, links = source.part("nodes"), source.part("links")
    done: dict[str, list[str]] = {node: [] for node in inputs}
    entered: dict[str, list[str]] = {}
    stack = [(head, False)]
    while stack:  # not recursive: networks are deeper than Python's stack
        node, ready = stack.pop()
        if ready:
            done[node] = entered[node]
        elif node not in done:
            if node in entered:
                links.refuse(node, "this node depends on itself")
            if not nodes.has(node):
                source.refuse("head" if node == head else "links", f"there is no node {node!r:.60}")
            entered[node] = _ids(links, node)
            stack += [(node, True), *((x, False) for x in reversed(entered[node]))]
    return {node: taken for node, taken in done.items() if node in entered}


def _names(source: Source, inputs: list[str], parts: dict[str, Source]) -> dict[str, str]:
    """A node takes its label, or else its layer's name, or else a name from its class."""
    labels = source.part("labels")
    label_of = {
        labels.get(label, "a node's id", _is_id): names.usable(label)
        for label in sorted(labels.fields, reverse=True)
    }
    only = "input" if len(inputs) == 1 else None
    wishes = [(label_of.get(node) or only, "input") for node in inputs]
    wishes += [(label_of.get(n) or names.given_name(p), names.stem(p)) for n, p in parts.items()]
    return dict(zip([*inputs, *parts], names.distinct(wishes)))
