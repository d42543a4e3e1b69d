"""What from_torch keeps of a module, which sizes it takes, and what it refuses."""

import subprocess
import sys
from collections import namedtuple

import numpy as np
import pytest

pytest.importorskip("torch")

import torch
from torch import nn
from torch.export import Dim

import layerbook as lb
from layerbook import layers as L
from layerbook.layers.tree import Tree
from tests.helpers.torch_modules import Steps, assert_same_gradients, assert_same_outputs

Result = namedtuple("Result", "logits pooled")


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.bn = nn.Conv2d(4, 4, 3, padding=1), nn.BatchNorm2d(4, momentum=0.3)
        self.gamma, self.drop = nn.Parameter(torch.randn(1, 4, 1, 1)), nn.Dropout(0.25)

    def forward(self, x):
        return x + self.drop(self.bn(self.conv(x)).relu_() * self.gamma)


class Tagger(nn.Module):
    """Has tied weights, equal weights that are not tied, frozen ones, and a module used twice."""

    def __init__(self):
        super().__init__()
        self.blocks = nn.Sequential(Block(), Block())
        self.blocks[1].load_state_dict(self.blocks[0].state_dict())
        self.words, self.head = nn.Embedding(7, 4), nn.Linear(4, 7, bias=False)
        self.head.weight = self.words.weight
        self.twice, self.half_frozen, self.unused = (nn.Linear(4, 4) for _ in range(3))
        self.half_frozen.weight.requires_grad_(False)
        self.blocks[0].conv.requires_grad_(False)
        self.token = nn.Parameter(torch.randn(1, 1, 4))
        self.stored_across = nn.Parameter(torch.randn(4, 4))
        self.register_buffer("offsets", torch.randn(4))

    def forward(self, image, ids, scale=1.0):
        pooled = self.blocks(image).mean((2, 3))
        tokens = torch.cat([self.token.expand(len(ids), -1, -1), self.words(ids)], 1)
        with torch.no_grad():
            unlearnt = self.twice(pooled)
        y = self.twice(self.twice(tokens)) @ self.stored_across + self.offsets
        y = self.half_frozen(y * y.detach()) + (pooled + unlearnt)[:, None]
        return Result(self.head(y) * scale, pooled)


def example(batch):
    return torch.randn(batch, 4, 5, 5), torch.randint(7, (batch, 3))


@pytest.fixture(scope="module")
def tagger():
    module = Tagger()
    module.blocks[1].eval()
    modes, statistics = [m.training for m in module.modules()], module.blocks[0].bn.running_mean
    image, ids = example(1)
    with torch.no_grad():
        model = lb.from_torch(module, image, ids=ids, scale=1.0)
    assert [m.training for m in module.modules()] == modes and not statistics.any()
    return module.eval(), model


def test_it_computes_the_same_at_any_batch_also_after_a_save(tagger, tmp_path):
    module, model = tagger
    lb.save(model, tmp_path / "model.json")
    for batch in 1, 3:
        assert_same_outputs(lb.load(tmp_path / "model.json"), module, *example(batch))
    assert_same_gradients(model, module, *example(2))
    with pytest.raises(lb.ShapeError, match=r"ids of shape \(N, 3\)"):
        model(example(1)[0].numpy(), np.zeros((1, 4), int))


def test_it_keeps_names_types_keys_and_layers(tagger):
    module, model = tagger
    inputs, outputs = model.signature.inputs, model.signature.outputs
    assert [(x.name, x.dtype) for x in inputs] == [("image", "float32"), ("ids", "int64")]
    assert [y.name for y in outputs] == ["logits", "pooled"]
    state = module.state_dict()
    others = "unused", "head", "offsets", "tracked"
    expected = {key: x.shape for key, x in state.items() if not any(w in key for w in others)}
    assert {key: x.shape for key, x in model.parameters().items()} == expected
    layers = Tree(model).layers
    assert layers["blocks.0.conv"].frozen and layers["blocks.0.bn"].momentum == 0.3
    assert layers["blocks.0.drop"].ratio == 0.25 and layers["blocks"].layers
    assert isinstance(layers["offsets"], L.ConstantLayer)


def test_a_weight_that_is_used_only_away_from_its_owner_keeps_its_key():
    shared = nn.Linear(2, 2)
    inner = Steps(lambda m, x, w: m.own(m.borrowed(x.sin()).cos() * w), own=nn.Linear(2, 2))
    module = Steps(lambda m, x: m.inner(x, m.scale) + x, shared=shared, inner=inner)
    inner.borrowed, module.scale = shared, nn.Parameter(torch.randn(2))
    model = lb.from_torch(module, x := torch.randn(3, 2))
    assert model.parameters().keys() == dict(module.named_parameters()).keys()
    assert_same_gradients(model, module, x)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_it_copies_weights_of_any_float_type(dtype):
    module = nn.Sequential(nn.Embedding(5, 4), nn.Linear(4, 3), nn.LayerNorm(3)).to(dtype)
    model, expected = lb.from_torch(module, ids := torch.tensor([[1, 4]])), module(ids)
    nn.init.zeros_(module[1].weight)
    y = model.compile("reference")(ids.numpy())
    assert y.dtype == {torch.float16: "float16", torch.bfloat16: "float32"}.get(dtype, "float64")
    np.testing.assert_allclose(y, expected.detach().double(), atol=8 * torch.finfo(dtype).eps)


def test_named_and_derived_lengths_are_checked():
    module = Steps(
        lambda m, x, y: m.rnn(x + m.table[: x.shape[1]])[0].sum(1) + y.sum(1),
        rnn=nn.GRU(2, 2, batch_first=True),
        table=nn.Parameter(torch.randn(9, 2)),
    )
    batch, steps = Dim("batch", max=4), Dim("steps")
    shapes = (({0: batch, 1: steps}, {0: batch, 1: 2 * steps}),)
    model = lb.from_torch(module, torch.randn(1, 3, 2), torch.randn(1, 6, 2), dynamic_shapes=shapes)
    assert model.signature.inputs[0].shape == ("batch", "steps", 2)
    for n, t in (1, 1), (4, 9):
        assert_same_outputs(model, module, torch.randn(n, t, 2), torch.randn(n, 2 * t, 2))
    for n, t, other in (5, 3, 6), (2, 10, 20), (2, 3, 7):
        with pytest.raises(lb.ShapeError, match="needs"):
            model(np.zeros((n, t, 2), "f"), np.zeros((n, other, 2), "f"))


@pytest.mark.parametrize(
    ("function", "taken"),
    [
        (lambda _, x: x * 2 if x.shape[0] == 1 else x + 1, [2, 3, 4, 5]),
        (lambda _, x: x * 2 if x.shape[0] > 3 else x + 1, [1, 2, 3]),
        (lambda _, x: x.squeeze().softmax(0), [2, 3, 4, 5]),
        (lambda _, x: x * 2 if x.shape[0] % 2 else x + 1, [1, 3, 5]),
        (lambda _, x: torch.stack([row * i for i, row in enumerate(x)]), [3]),
        (lambda _, x: x.chunk(2)[1], [2, 3, 4, 5]),
        (lambda m, x: x.sin() if x.shape[0] > 1 and m.training else x.cos(), [1, 2, 3, 4, 5]),
    ],
)
def test_a_batch_that_takes_another_branch_is_refused(function, taken):
    module = Steps(function).eval()
    model = lb.from_torch(module, torch.randn(3, 2))
    for batch in range(1, 6):
        if batch in taken:
            assert_same_outputs(model, module, torch.randn(batch, 2))
        else:
            with pytest.raises(lb.ShapeError, match="needs"):
                model(np.zeros((batch, 2), "f"))


def test_a_branch_that_the_example_of_one_takes_fixes_the_batch():
    module = Steps(lambda _, x: x * 2 if len(x) == 1 else x + 1)
    model = lb.from_torch(module, x := torch.randn(1, 2))
    assert model.signature.inputs[0].shape == (1, 2)
    assert_same_outputs(model, module, x)


@pytest.mark.parametrize("decomposed", [False, True])
def test_an_exported_program_keeps_its_ranges(decomposed, tmp_path):
    module, shapes = Block().eval(), [{0: Dim("batch", min=3, max=6), 3: Dim.AUTO}]
    program = torch.export.export(module, (torch.randn(4, 4, 3, 5),), dynamic_shapes=shapes)
    torch.export.save(program.run_decompositions() if decomposed else program, tmp_path / "m.pt2")
    model = lb.from_torch(torch.export.load(tmp_path / "m.pt2"))
    assert_same_outputs(model, module, torch.randn(3, 4, 3, 8))
    assert_same_gradients(model, module, torch.randn(6, 4, 3, 2))
    for batch in 2, 7:
        with pytest.raises(lb.ShapeError, match=f"got N = {batch}"):
            model(np.zeros((batch, 4, 3, 5), "f"))


def test_a_loaded_program_keeps_its_guards(tmp_path):
    module = Steps(lambda _, x: x * 2 if x.shape[0] % 2 else x + 1)
    program = torch.export.export(module, (torch.randn(3),), dynamic_shapes=[({0: Dim.AUTO},)])
    torch.export.save(program, tmp_path / "m.pt2")
    model = lb.from_torch(torch.export.load(tmp_path / "m.pt2"))
    assert_same_outputs(model, module, torch.randn(5))
    with pytest.raises(lb.ShapeError, match="got N = 4"):
        model(np.zeros(4, "f"))


def test_nested_and_extra_keyword_arguments_are_named():
    class Adder(nn.Module):
        def forward(self, parts, **others):
            return {"total": parts["first"] + parts["rest"][0] + others["extra"], "none": None}

    x, shapes = torch.ones(1), {"extra": {0: Dim("count")}}
    parts = {"first": x, "rest": [x]}
    model = lb.from_torch(Adder(), parts, extra=x, unused=True, dynamic_shapes=shapes)
    inputs = {"parts_first": [1.0], "parts_rest_0": [2.0], "extra": [3.0, 4.0]}
    assert model.compile("reference")(inputs).tolist() == [6, 7]
    assert [y.name for y in model.signature.outputs] == ["total"]


def test_each_refused_operator_is_reported_once():
    def function(m, x):
        m.calls.add_(1)
        return m.inner(x) + m.inner(x + 1), x.nonzero().sum(), torch.rand_like(x)

    module = Steps(function, inner=Steps(lambda _, x: x.lgamma()))
    module.register_buffer("calls", torch.zeros(()))
    with pytest.raises(lb.FormatError) as caught:
        lb.from_torch(module, torch.randn(2, 3), dynamic_shapes=[(None,)])
    state, unknown, by_data, random = caught.value.problems
    assert "changes the module's own state" in state
    assert unknown.startswith("aten.lgamma (2 uses, the first in inner): this operator is not")
    assert "depends on the data" in by_data and "random numbers" in random


def test_a_failure_to_export_keeps_its_cause():
    with pytest.raises(lb.LayerbookError, match=r"torch\.export cannot trace Steps") as caught:
        lb.from_torch(Steps(lambda _, x: x if x.sum() > 0 else -x), torch.randn(2))
    assert "DataDependent" in type(caught.value.__cause__).__name__


@pytest.mark.parametrize(
    ("arguments", "shapes", "message"),
    [
        ((torch.relu, torch.ones(1)), None, "needs a torch.nn.Module"),
        ((nn.ReLU(),), None, "example inputs"),
        ((nn.ReLU(), torch.ones(2), torch.ones(2)), None, "do not fit ReLU"),
        ((nn.Bilinear(2, 2, 2), (torch.ones(2),) * 2), None, r"from_torch\(module, \*inputs\)"),
        ((nn.ReLU(), torch.ones(2)), {"x": {0: Dim.AUTO}}, "dynamic_shapes do not fit"),
        ((nn.ReLU(), torch.ones(2)), [{3: Dim.AUTO}], "no axis 3"),
        ((nn.Identity(), torch.ones((), dtype=torch.complex64)), None, "complex64"),
    ],
)
def test_bad_arguments_are_refused(arguments, shapes, message):
    with pytest.raises(lb.LayerbookError, match=message):
        lb.from_torch(*arguments, dynamic_shapes=shapes)


def test_pytorch_is_imported_only_when_needed():
    code = "import sys; sys.modules['torch'] = None; import layerbook; layerbook.from_torch(0)"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "LayerbookError: from_torch needs PyTorch" in result.stderr


def test_a_write_that_reaches_the_original_only_at_a_batch_of_one_is_refused():
    class Doubling(nn.Module):
        reads_again = True

        def forward(self, x):
            y = x + 1
            z = y.t().contiguous().mul_(2)  # a copy, unless there is one row
            return z + y.t() if self.reads_again else z

    module, x = Doubling(), torch.randn(3, 4)
    with pytest.raises(lb.FormatError, match="a view at some sizes and a copy at others"):
        lb.from_torch(module, x, dynamic_shapes=[{0: Dim("N")}])
    module.reads_again = False
    model = lb.from_torch(module, x, dynamic_shapes=[{0: Dim("N")}])
    np.testing.assert_allclose(model(x[:1].numpy()), module(x[:1]))
