"""Which layers must run for the outputs of some layers inside a model."""

from collections.abc import Iterable

from layerbook.layers.networks import DAGNetwork, PipelineNetwork, SharedLayer, split_source
from layerbook.layers.tree import Tap, Tree, join


def feeding(network: DAGNetwork, sources: Iterable[str]) -> set[str]:
    """The names of the layers that these links depend on."""
    taken, found, waiting = network.sources(), set[str](), list(sources)
    known = {*taken, *network.inputs}
    while waiting:
        name = split_source(waiting.pop(), known)[0]
        if name in taken and name not in found:
            found.add(name)
            waiting += taken[name]
    return found


def at_its_source(tree: Tree, tap: Tap) -> Tap:
    """One of a DAGNetwork's several outputs as that of the layer which makes it, if it is that."""
    network = tree.layers[tap.path]
    if tap.position is None or type(network) is not DAGNetwork or not network.signature:
        return tap
    sources, inside = network.output_sources(), dict(network.children())
    is_plain = network.alpha == 1 and not network.output_precision
    if not is_plain or len(sources) != len(network.signature.outputs):
        return tap
    name, position = split_source(sources[tap.position], inside)
    return Tap(join(tap.path, name), tap.name, position or 0) if name in inside else tap


def unneeded(tree: Tree, paths: Iterable[str]) -> frozenset[str]:
    """The layers that their networks may leave out, if only these layers' outputs are wanted."""
    run, whole = set[str](), list(paths)
    for path in [*whole]:
        for at in tree.lineage(path):
            run.add(at)
            if (parent := tree.parents[at]) is not None:
                run.update(earlier := _before(tree, parent, at))
                whole += earlier
    seen = set[str]()
    while whole:
        if (path := whole.pop()) not in seen:
            seen.add(path)
            inside = [join(path, step) for step, _ in tree.children[path]]
            run.update(inside)
            whole += inside
            if isinstance(layer := tree.layers[path], SharedLayer):
                whole.append(layer.target(tree, path))
    return frozenset(tree.layers.keys() - run)


def _before(tree: Tree, parent: str, path: str) -> list[str]:
    """The layers that must run whole for the layer at `path` to get its inputs."""
    network, steps = tree.layers[parent], [step for step, _ in tree.children[parent]]
    step = path.removeprefix(join(parent, ""))
    if type(network) is PipelineNetwork:
        return [join(parent, name) for name in steps[: steps.index(step)]]
    if type(network) is DAGNetwork:
        return [join(parent, name) for name in feeding(network, network.sources()[step])]
    return [parent]  # nothing is known of how it uses its layers
