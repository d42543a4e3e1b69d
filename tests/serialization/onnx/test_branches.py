"""If, and sequences of tensors."""

import numpy as np
import pytest

import layerbook as lb
from tests.helpers.onnx_files import (
    assert_as_runtime,
    assert_same,
    graph,
    kinds,
    loaded,
    noise,
    onnx,
    runtime,
)

NUMBERS = {"zero": 0, "one": 1, "two": 2, "four": 4, "first": [0], "second": [1], "half": [2]}
LENGTH = "s = Shape(x) t = Gather(s, one)"


def branching(before, then, otherwise, after="y = Identity(z)", inputs="", **weights):
    """Each branch gives `a`, and takes the condition `c` that comes before."""
    choice = (
        f"If<then_branch = p () => (a) {{ {then} }}, else_branch = q () => (a) {{ {otherwise} }}>"
    )
    text = f"(float[n, length] x{inputs}) => (y) {{ {before} z = {choice}(c) {after} }}"
    return graph(text, **NUMBERS, **weights)


def assert_at_every_length(model, folder, *more, lengths=range(1, 7)):
    lb.save(loaded(model, folder), folder / "model.json")
    network, run = lb.load(folder / "model.json"), runtime(folder / "model.onnx")
    for length in lengths:
        assert_same(network, run, noise(2, length), *more)
    return network


@pytest.mark.parametrize("condition", ["c = Less(zero, one)", f"{LENGTH} c = Greater(t, zero)"])
def test_a_condition_that_is_proved_leaves_one_branch(condition, tmp_path):
    model = branching(condition, "a = Relu(x)", "b = NonZero(x) a = Cast<to=1>(b)")
    assert kinds(assert_at_every_length(model, tmp_path)) == ["Activation"]


@pytest.mark.parametrize(
    "condition",
    [
        "c = Equal(t, four)",
        "c = Less(t, four)",
        "c = GreaterOrEqual(t, two)",
        "e = Equal(t, one) c = Not(e)",
        "r = Mod(t, two) c = Cast<to=9>(r)",
        "n = Gather(s, zero) c = Equal(n, t)",
        "l = Less(t, four) g = Greater(t, one) c = And(l, g)",
    ],
)
def test_a_condition_on_lengths_holds_at_every_size(condition, tmp_path):
    after = "e2 = Shape(z) flat = Flatten<axis=0>(z) y = Reshape(flat, e2)"
    model = branching(f"{LENGTH} {condition}", "a = Concat<axis=1>(x, x)", "a = Exp(x)", after)
    assert "Switch" in kinds(assert_at_every_length(model, tmp_path))


def test_branches_may_give_lengths(tmp_path):
    before, pads = f"{LENGTH} c = Less(t, four)", {"p1": [0, 1, 0, 2], "p2": [0, 0, 0, 1]}
    model = branching(before, "a = Identity(p1)", "a = Identity(p2)", "y = Pad(x, z)", **pads)
    assert "Switch" not in kinds(assert_at_every_length(model, tmp_path))


def test_branches_of_different_ranks_share_the_weights_of_what_follows(tmp_path):
    before = f"{LENGTH} c = Equal(t, one)"
    after = "u = Unsqueeze(z, last) y = MatMul(u, w)"
    weights = {"w": noise(1, 3), "last": [-1]}
    model = branching(before, "a = Squeeze(x, second)", "a = Identity(x)", after, **weights)
    network = assert_at_every_length(model, tmp_path)
    assert [each.shape for each in network.parameters().values()] == [(3, 1)]


def test_a_branch_that_nothing_after_it_fits_is_a_requirement(tmp_path):
    before, after = f"{LENGTH} c = Equal(t, one)", "y = Transpose<perm=[0]>(z)"
    model = branching(before, "b = Exp(x) a = Squeeze(b, second)", "a = Identity(x)", after)
    network = assert_at_every_length(model, tmp_path, lengths=[1])
    with pytest.raises(lb.ShapeError, match="needs length <= 1, got length = 3"):
        network.compile("reference")(noise(2, 3))


def test_an_unsupported_branch_that_a_call_could_take_is_refused(tmp_path):
    model = branching(f"{LENGTH} c = Less(t, four)", "a = Relu(x)", "a = Unique(x)")
    with pytest.raises(lb.FormatError, match=r"\(Unique\): this operator is not supported"):
        loaded(model, tmp_path)


def test_branches_have_initializers_and_branches_of_their_own(tmp_path):
    inner = "d = Equal(t, one) a = If<then_branch = r () => (b) { b = Mul(x, w) }, "
    inner += "else_branch = u () => (b) { b = Neg(x) }>(d)"
    model = branching(f"{LENGTH} c = Less(t, four)", inner, "a = Mul(x, w)")
    for value, branch in enumerate(model.graph.node[3].attribute, 2):
        branch.g.initializer.append(onnx.numpy_helper.from_array(np.float32([value]), "w"))
    assert_at_every_length(model, tmp_path)


def test_a_scalar_input_selects_and_the_other_branch_does_no_harm(tmp_path):
    then = "b = Gather<axis=1>(x, i) u = Unsqueeze(b, second) a = Mul(x, u)"
    model = branching("c = Less(i, four)", then, "a = Sqrt(x)", inputs=", int64 i")
    network, run = loaded(model, tmp_path), runtime(tmp_path / "model.onnx")
    for x, i in (noise(2, 4), 3), (abs(noise(2, 4)), 100):
        assert_same(network, run, x, np.array(i))
        y, backward = network.compile("reference").vjp(x, np.array(i))
        assert np.isfinite(backward(np.ones_like(y)).inputs[0]).all()


def test_a_value_that_would_choose_an_impossible_branch_fails_the_call(tmp_path):
    impossible = "a = Transpose<perm=[0, 1, 2]>(x)"
    model = branching("c = Less(i, four)", impossible, "a = Exp(x)", inputs=", int64 i")
    run = loaded(model, tmp_path).compile("reference")
    np.testing.assert_allclose(run(noise(2, 3), np.array(4)), np.exp(noise(2, 3)), rtol=1e-6)
    with pytest.raises(lb.LayerbookError, match="no_branch_fits"):
        run(noise(2, 3), np.array(3))


def test_a_value_chooses_between_networks_for_different_lengths(tmp_path):
    """As a voice detector's sample rate does. Each network works only for its own length."""

    def network(start, function):
        choice = "then_branch = r () => (f) { f = Squeeze(p, second) }, "
        choice += "else_branch = u () => (f) { f = Identity(p) }"
        squeezed = f"s = Shape(p) t = Gather(s, one) e = Equal(t, one) g = If<{choice}>(e)"
        last = f"h = Transpose<perm=[0]>(g) a = {function}(h)"
        return f"p = Slice(x, {start}, end, second) {squeezed} {last}"

    branches = network("first", "Exp"), network("half", "Neg")
    model = branching("c = Less(i, four)", *branches, inputs=", int64 i", end=[99])
    assert_at_every_length(model, tmp_path, np.array(3), lengths=[1])
    run = assert_at_every_length(model, tmp_path, np.array(4), lengths=[3]).compile("reference")
    for length, i in (1, 4), (3, 3), (2, 3), (5, 4):
        with pytest.raises(lb.LayerbookError, match=r"no_branch_fits|needs"):
            run(noise(2, length), np.array(i))


def test_a_file_for_one_batch_that_branches_on_it_keeps_that_batch(tmp_path):
    model = branching(
        "s = Shape(x) t = Gather(s, zero) c = Equal(t, one)", "a = Exp(x)", "a = Neg(x)"
    )
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_value = 1
    assert not assert_as_runtime(model, tmp_path, noise(1, 3)).signature.any_batch


def test_a_size_that_a_value_chooses_is_refused(tmp_path):
    then = "a = Concat<axis=1>(x, x)"
    model = branching("c = Less(i, four)", then, "a = Exp(x)", inputs=", int64 i")
    with pytest.raises(lb.FormatError, match="a size that depends on the data"):
        loaded(model, tmp_path)


@pytest.mark.parametrize(
    "nodes",
    [
        "q = SplitToSequence<axis=1, keepdims=0>(x) y = ConcatFromSequence<axis=0, new_axis=1>(q)",
        "q = SplitToSequence<axis=1>(x, two) y = SequenceAt(q, last)",
        "q = SplitToSequence(x, two) y = SequenceAt(q, last)",  # along a free length
        "q = SplitToSequence<keepdims=0>(x) y = SequenceAt(q, one)",
        "q = SplitToSequence(x, two) n = SequenceLength(q) y = Cast<to=1>(n)",
        "q = SplitToSequence<axis=1>(x, sizes) r = SequenceErase(q, zero) i = Identity(r) "
        "y = ConcatFromSequence<axis=-1>(i)",
        "e = Exp(x) g = Neg(x) q = SequenceConstruct(x, e) r = SequenceInsert(q, g, last) "
        "y = ConcatFromSequence<axis=1>(r)",
        "q = SequenceEmpty() r = SequenceInsert(q, x) y = ConcatFromSequence<axis=0>(r)",
    ],
)
def test_sequences(nodes, tmp_path):
    model = graph(f"(float[n, 5] x) => (y) {{ {nodes} }}", **NUMBERS, last=-1, sizes=[1, 3, 1])
    for batch in 2, 5:
        assert_as_runtime(model, tmp_path, noise(batch, 5))


def test_a_sequence_is_no_tensor(tmp_path):
    for last in "y = Relu(q)", "y = Identity(q)":
        with pytest.raises(lb.FormatError, match="is a sequence"):
            loaded(graph(f"(float[n] x) => (y) {{ q = SequenceConstruct(x) {last} }}"), tmp_path)
