"""Editing a model by the paths of its layers. Each edit gives a new model."""

from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any

from layerbook.errors import LayerbookError, ShapeError, UnknownNameError, WeightsError
from layerbook.layers import shapes
from layerbook.layers.base import Layer
from layerbook.layers.ending import class_count, labels_of, own_scores
from layerbook.layers.fields import Shared
from layerbook.layers.needs import feeding
from layerbook.layers.networks import (
    DAGNetwork,
    Network,
    PipelineNetwork,
    SharedLayer,
    implied_links,
)
from layerbook.layers.records import misshapen_weights
from layerbook.layers.tree import AnyLayer, Tree, join, transformed, with_weights
from layerbook.tensor import Tensor

_ABOUT_OUTPUTS = "labels", "task"  # of a network's fields, those that say what its outputs mean


def part(model: Layer, path: str | int) -> Any:
    """The layer at a path or a position, or the weight with a key."""
    if isinstance(path, int):
        inside = [child for _, child in model.children()]
        if not -len(inside) <= path < len(inside):
            raise UnknownNameError(f"there is no layer {path} among {len(inside)}")
        return inside[path]
    tree = Tree(model)
    if str(path) in tree.weights and path not in tree.layers:
        weight = tree.weights[path]
        if isinstance(weight, Shared):
            weight = tree.weights[tree.find(tree.holders[path], weight.key, tree.weights, path)]
        if not isinstance(weight, Tensor):
            raise WeightsError(f"{path} has no values yet; ask for some with initialized()")
        return weight
    return tree.layers[tree.path_of(path)]


def with_parameters(model: AnyLayer, parameters: Mapping[str, Any]) -> AnyLayer:
    tensors = {}
    for key, values in parameters.items():
        try:
            tensors[key] = Tensor.read_weight(values)
        except ValueError as error:
            raise WeightsError(f"{key}: {error}") from None
    changed, old = with_weights(model, tensors), model.parameters()
    novel = {key: x for key, x in tensors.items() if key not in old or old[key].shape != x.shape}
    if not novel:
        return changed
    tree = Tree(changed)
    if changed.input_shape is not None or (changed.signature and changed.input_ports()):
        shapes.check_shapes(tree, on_load=True)
        return changed
    # With no input to work shapes out from, only the layers' fields and the old weights can tell.
    faults = {
        tree.key(path, field): fault
        for path in dict.fromkeys(tree.holders[key] for key in novel)
        for field, fault in misshapen_weights(tree.layers[path]).items()
    }
    faults |= {
        k: f"has shape {x.shape}, but {old[k].shape} is needed"
        for k, x in novel.items()
        if k in old
    }
    if lines := [f"{key} {fault}" for key, fault in faults.items() if key in novel]:
        raise ShapeError("\n".join(lines))
    return changed


def with_layers(model: AnyLayer, layers: Mapping[str, Layer]) -> AnyLayer:
    if not isinstance(layers, Mapping) or not all(isinstance(x, Layer) for x in layers.values()):
        raise LayerbookError(f'needs a layer for each path, {{"fc": layer}}; got {layers!r:.60}')
    tree = Tree(model)
    new = {tree.path_of(name): layer for name, layer in layers.items()}
    around = {outer for path in new for outer in [*tree.lineage(path)][1:]}
    if nested := sorted(around & new.keys()):
        raise LayerbookError(f"cannot replace both {nested[0]} and a layer inside it")

    def visit(layer: Any, path: str) -> Any:
        if path in new:  # under the old name, which links and weights' keys go by
            return new[path].replace(name=layer.name)
        if path not in around:
            return layer
        return layer.replace(**layer.mapped_children(lambda step, x: visit(x, join(path, step))))

    edited: AnyLayer = visit(model, model.root_path)
    return _without_stale_labels(edited.check(on_load=True), around)


def _without_stale_labels(model: AnyLayer, edited: set[str]) -> AnyLayer:
    """Labels go if the output now has another number of classes."""
    outputs = shapes.inferred_signature(model).outputs if (labels := labels_of(model)) else ()
    shape: Any = outputs[0].shape if len(outputs) == 1 else None
    if not shape or not all(isinstance(n, int) for n in shape[1:]):
        return model
    if class_count(shape[1:]) in (0, len(labels or ())):
        return model

    def forget(path: str, layer: Layer) -> dict[str, Any]:
        is_stale = path in edited and isinstance(layer, Network) and layer.labels == labels
        return {"labels": None} if is_stale else {}

    return transformed(model, forget)


def with_frozen(model: AnyLayer, names: Sequence[str], frozen: bool) -> AnyLayer:
    tree = Tree(model)
    chosen = {path for name in names for path in _matching(tree, name)} or {model.root_path}
    # A shared layer has no weights of its own, so it stands for the layer that it runs.
    for path in [*chosen]:
        if isinstance(layer := tree.layers[path], SharedLayer):
            chosen = chosen - {path} | {layer.target(tree, path)}
    if frozen:
        return transformed(model, lambda path, _: {"frozen": True} if path in chosen else {})
    around = {outer for path in chosen for outer in tree.lineage(path)}
    weighted = {outer for path in tree.holders.values() for outer in tree.lineage(path)}

    def changes(path: str, layer: Layer) -> dict[str, Any]:
        if not chosen.isdisjoint(tree.lineage(path)):
            return {"frozen": False} if layer.frozen else {}
        if path not in tree.frozen:
            return {}
        if path not in around:  # a frozen network around it may be about to thaw
            return {"frozen": True} if tree.parents[path] in around and path in weighted else {}
        if layer.weight_fields():
            raise LayerbookError(
                f"{path or 'the layer'} is frozen and has weights of its own, so a layer inside it "
                "cannot thaw alone; unfreeze it whole"
            )
        return {"frozen": False}

    return transformed(model, changes)


def _matching(tree: Tree, name: str) -> list[str]:
    if isinstance(name, str) and name not in tree.layers and any(c in name for c in "*?["):
        if found := [path for path in tree.layers if path and fnmatchcase(path, name)]:
            return found
        raise UnknownNameError(f"no layer's path matches {name}")
    return [tree.path_of(name)]


def cut(model: AnyLayer, after: str | None, before: str | None) -> AnyLayer:
    if (after is None) == (before is None):
        raise LayerbookError("cut needs one layer: the last to keep, or before= the first to drop")
    tree = Tree(model)
    path = tree.path_of(str(before if after is None else after))
    if path == model.root_path and after is None:
        raise LayerbookError("nothing comes before the whole model")
    last: Any = None if after is None else tree.layers[path]
    inner = path
    for outer in [*tree.lineage(path)][1:]:
        network = tree.layers[outer]
        if not isinstance(network, PipelineNetwork | DAGNetwork):
            raise LayerbookError(
                f"cannot cut inside {outer or 'the layer'}, which is a {type(network).__name__} "
                f"and no network; compile(outputs=[{path!r}]) gives that layer's output"
            )
        last, inner = _ending_in(network, inner.removeprefix(join(outer, "")), last), outer
    shorter: AnyLayer = last
    return model if shorter is model else _with_what_it_shares(tree, shorter)


def _ending_in(network: Network, step: str, last: Layer | None) -> Layer:
    """A network that ends with `last` in the place of one layer, or else with that one's inputs."""
    inside = dict(network.children())
    is_plain = network.alpha == 1
    if isinstance(network, DAGNetwork):
        sources = network.sources()
        outputs = (step,) if last else sources[step]
        if is_plain and last is inside[step] and outputs == network.output_sources():
            return network
        needed = feeding(network, outputs)
        kept = {
            name: layer
            for name, layer in (inside | {step: last or inside[step]}).items()
            if name in needed
        }
        # A layer without a name goes by its position, which must not change its path.
        layers = [
            x if x.name or name == str(i) else x.replace(name=name)
            for i, (name, x) in enumerate(kept.items())
        ]
        implied = implied_links(network.inputs, kept.items())
        fields: dict[str, Any] = {
            "links": {name: sources[name] for name in kept if sources[name] != implied[name]},
            "outputs": None if outputs == (*kept,)[-1:] else outputs,
        }
    else:
        layers, fields = [*network.layers[: list(inside).index(step)], *filter(None, [last])], {}
        if is_plain and last is inside[step] and len(layers) == len(inside):
            return network
    # All of this was said of outputs that the network no longer gives.
    fields |= {name: None for name in _ABOUT_OUTPUTS if name in type(network).model_fields}
    fields |= {"alpha": 1.0} | ({"scores": None} if own_scores(network) else {})
    if network.signature:
        fields |= {
            "signature": network.signature.replace(outputs=()),
            "input_shape": network.input_shape,
        }
    return network.replace(layers=layers, **fields)


def _with_what_it_shares(old: Tree, model: AnyLayer) -> AnyLayer:
    """The cut model, in which the first to share a weight that was cut away is its owner."""
    tree, heirs = Tree(model), dict[str, str]()

    def changes(path: str, layer: Layer) -> dict[str, Any]:
        if (
            isinstance(layer, SharedLayer)
            and (target := layer.target(old, path)) not in tree.layers
        ):
            raise LayerbookError(f"{path} runs {target}, which this cut would take away")
        if isinstance(layer, SharedLayer) and tree.layers[target] != old.layers[target]:
            raise LayerbookError(f"{path} runs the whole of {target}, so that cannot be cut")
        fields = {}
        for field in layer.weight_fields():
            if (owner := old.owner(path, field)) not in tree.weights:
                heir = heirs.setdefault(owner, key := tree.key(path, field))
                fields[field] = old.weights[owner] if heir == key else Shared(heir)
        return fields

    return transformed(model, changes)
