"""An imported model is nested as its modules were, and what was spelt out is one layer."""

import io
import warnings

import numpy as np
import pytest

import layerbook as lb
from layerbook import layers as L
from layerbook.layers.tree import Tree
from tests.helpers.onnx_files import assert_same, graph, loaded, noise, runtime

torch = pytest.importorskip("torch", reason="needs PyTorch to export from")
nn, F = torch.nn, torch.nn.functional


class Calling(nn.Module):
    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, *inputs):
        return self.function(self, *inputs)


def imported(module, folder, *shapes, opset=17, free=(0, 1)):
    """Also checks it against the module, at the example's size and at another."""
    names, file = [f"x{i}" for i in range(len(shapes))], io.BytesIO()
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            module.eval(),
            tuple(torch.randn(shape) for shape in shapes),
            file,
            dynamo=False,
            opset_version=opset,
            input_names=names,
            dynamic_axes={name: {axis: f"n{axis}" for axis in free} for name in names},
        )
    (folder / "model.onnx").write_bytes(file.getvalue())
    lb.save(lb.load(folder / "model.onnx"), folder / "model.json")
    model = lb.load(folder / "model.json")
    for more in 0, 2:
        sizes = ([n + more * (axis in free) for axis, n in enumerate(each)] for each in shapes)
        inputs = [noise(*size, seed=i) for i, size in enumerate(sizes)]
        assert_same(model, lambda *x: [module(*map(torch.tensor, x)).detach().numpy()], *inputs)
    return model


def leaves(model):
    if model.is_container:
        return [leaf for layer in model.layers for leaf in leaves(layer)]
    return [model]


def kinds(model):
    return [type(layer).__name__.removesuffix("Layer") for layer in leaves(model)]


def packed(self, x):
    q, k, v = self.qkv(x).reshape(*x.shape[:2], 3, 3, 4).permute(2, 0, 3, 1, 4)
    return self.proj(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))


def block():
    attention = Calling(packed, qkv=nn.Linear(12, 36), proj=nn.Linear(12, 12))
    mlp = Calling(lambda m, x: m.fc2(F.gelu(m.fc1(x))), fc1=nn.Linear(12, 8), fc2=nn.Linear(8, 12))
    parts = {"norm1": nn.LayerNorm(12), "attn": attention, "norm2": nn.LayerNorm(12), "mlp": mlp}
    return Calling(lambda m, x: (y := x + m.attn(m.norm1(x))) + m.mlp(m.norm2(y)), **parts)


def test_a_vision_transformer_fits_130_lines(tmp_path):
    def forward(self, x):
        x = self.embed(x).flatten(2).transpose(1, 2)
        x = torch.cat([self.token.expand(x.shape[0], -1, -1), x], 1) + self.position
        return self.head(self.norm(self.blocks(x))[:, 0])

    module = Calling(
        forward,
        embed=nn.Conv2d(3, 12, 4, 4),
        token=nn.Parameter(torch.randn(1, 1, 12)),
        position=nn.Parameter(torch.randn(1, 5, 12)),
        blocks=nn.Sequential(*(block() for _ in range(12))),
        norm=nn.LayerNorm(12),
        head=nn.Linear(12, 5),
    )
    for weight in module.parameters():
        nn.init.normal_(weight, std=0.3)
    model = imported(module, tmp_path, (2, 3, 8, 8), opset=14, free=[0])
    assert len((tmp_path / "model.json").read_text().splitlines()) <= 130
    names = [layer.name for layer in Tree(model).layers["blocks.11"].layers]
    assert names == ["norm1", "attn", "add1", "norm2", "mlp.fc1", "mlp.fc2", "add2"]
    assert set(module.state_dict()) - set(model.parameters()) == {"position"}


def projections():
    return {name: nn.Linear(12, 12) for name in "qkvo"}


def eager(finish):
    def forward(self, x, memory):
        q, k, v = (
            layer(each).view(*each.shape[:2], 3, 4).transpose(1, 2)
            for layer, each in ((self.q, x), (self.k, memory), (self.v, memory))
        )
        shares = finish(q @ k.transpose(2, 3), memory[:, None, None, :, 0]).softmax(-1)
        return self.o((shares @ v).transpose(1, 2).reshape(x.shape))

    return Calling(forward, **projections())


def multihead(**options):
    attention = nn.MultiheadAttention(12, 3, **options)
    return Calling(lambda m, x, y: m.attention(x, x, x)[0] + y, attention=attention)


LEAST = torch.finfo().min


def later(scores):
    return torch.ones(scores.shape[-2:]).triu(1).bool()


@pytest.mark.parametrize(
    ("module", "fields"),
    [
        (eager(lambda s, _: s / 2), {"mode": "Cross", "scale": None, "mask": None}),
        (eager(lambda s, m: s + m), {"scale": 1.0, "bias": True}),
        (eager(lambda s, _: torch.tanh(s * 0.1) * 3), {"cap": 3.0}),
        (eager(lambda s, m: s.masked_fill(m > 0, -2.0)), {"mask": "Pairs", "masked_score": -2.0}),
        (eager(lambda s, m: s.masked_fill(m > -1, LEAST) + m), {"mask": None, "bias": True}),
        (eager(lambda s, m: s + torch.where(m > 1, 0, LEAST)), {"mask": "Pairs", "bias": False}),
        (eager(lambda s, _: s.masked_fill(torch.ones_like(s).tril() == 0, LEAST)), {}),
        (eager(lambda s, m: s.masked_fill(m > 0, -1e9) / 2), {"scale": None, "masked_score": -5e8}),
        (eager(lambda s, m: s.masked_fill(m > 0, -9).masked_fill(later(s), -9)), {"bias": False}),
        (eager(lambda s, _: s.masked_fill(later(s), -np.inf)), {"causal": True, "mask": None}),
        # These leave some queries no key, and such a query attends to all keys alike.
        (
            eager(lambda s, m: (s + (m > -1) * LEAST).masked_fill(later(s), LEAST)),
            {"causal": False},
        ),
        (
            eager(lambda s, m: (s + (m > -1) * LEAST).masked_fill(later(s), LEAST) + m),
            {"bias": True},
        ),
        (multihead(batch_first=True), {"mode": "Self"}),
        (multihead(), {"mode": "Self"}),
    ],
)
def test_an_attention_is_one_layer(module, fields, tmp_path):
    free = [] if hasattr(module, "attention") else [0, 1]  # its exporter fixes the sizes
    model = imported(module, tmp_path, (2, 5, 12), (2, 5, 12), free=free)
    (layer,) = (each for each in leaves(model) if isinstance(each, L.AttentionLayer))
    assert {field: getattr(layer, field) for field in fields} == fields
    assert layer.heads == 3 and layer.output and (layer.qkv or layer.query)
    assert not {"MatMul", "Softmax", "FullyConnected"} & set(kinds(model))
    assert hasattr(module, "attention") or set(model.parameters()) == set(module.state_dict())


@pytest.mark.parametrize(
    "finish",
    [lambda s, m: (s + m) * 3, lambda s, m: s * m, lambda s, m: s.masked_fill(m > 0, -2.0) + m],
)
def test_what_is_not_quite_an_attention_is_left(finish, tmp_path):
    assert "Softmax" in kinds(imported(eager(finish), tmp_path, (2, 5, 12), (2, 5, 12)))


def root_mean_square(self, x):
    return self.weight * (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6))


def on_bands(self, x):
    mean = x.mean(1, keepdim=True)
    y = (x - mean) / torch.sqrt((x - mean).pow(2).mean(1, keepdim=True) + 1e-6)
    return self.weight[:, None, None] * y + self.bias[:, None, None]


def new_gelu(_, x):
    return 0.5 * x * (1 + torch.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3)))


def weights(size, *names):
    return {name: nn.Parameter(torch.randn(size)) for name in names}


@pytest.mark.parametrize(
    ("module", "kind"),
    [
        (nn.LayerNorm(6), "LayerNormalization"),
        (Calling(on_bands, **weights(8, "weight", "bias")), "LayerNormalization"),
        (Calling(root_mean_square, **weights(6, "weight")), "RMSNormalization"),
        (nn.GroupNorm(2, 8), "GroupNormalization"),
        (nn.InstanceNorm2d(8, affine=True), "InstanceNormalization"),
        (nn.PixelShuffle(2), "PixelShuffle"),
        (nn.PixelUnshuffle(2), "PixelShuffle"),
        (Calling(new_gelu), "Activation"),
        (Calling(lambda _, x: x[:, :, -1]), "Slice"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_a_module_is_one_layer_with_its_weights(module, kind, tmp_path):
    module = Calling(lambda m, x: m.part(x), part=module)
    for weight in module.parameters():
        nn.init.normal_(weight)
    model = imported(module, tmp_path, (2, 8, 4, 6), opset=14, free=[0])
    assert kinds(model) == [kind] and set(model.parameters()) == set(module.state_dict())


@pytest.mark.parametrize("seed", range(40))
def test_shortening_reshapes_and_transposes_changes_nothing(seed, tmp_path):
    rng, nodes, shapes = np.random.default_rng(seed), [], {}
    factors, shape = [2, 3, 2, 4, 1, 2], (2, 6, 8)
    for i in range(rng.integers(2, 7)):
        if rng.random() < 0.5:
            order = rng.permutation(len(shape)).tolist()
            nodes.append(f"t{i + 1} = Transpose<perm={order}>(t{i})")
            shape = tuple(shape[axis] for axis in order)
        else:
            cuts = sorted(rng.choice(range(1, 6), rng.integers(0, 5), replace=False))
            shape = tuple(int(part.prod()) for part in np.split(rng.permutation(factors), cuts))
            nodes.append(f"t{i + 1} = Reshape(t{i}, shape{i})")
            shapes[f"shape{i}"] = np.array(shape)
    text = f"(float[2, 6, 8] t0) => (t{len(nodes)}) {{ {' '.join(nodes)} }}"
    model = loaded(graph(text, **shapes), tmp_path)
    assert_same(model, runtime(tmp_path / "model.onnx"), noise(2, 6, 8))


def test_values_that_broadcast_the_scores_are_no_regrouping(tmp_path):
    text = """(float[2, 1, 3, 4] q, float[2, 1, 4, 3] k, float[1, 2, 3, 4] v, float[3] b) => (y) {
        s = MatMul(q, k)  t = Add(s, b)  p = Softmax<axis=-1>(t)  y = MatMul(p, v)
    }"""
    inputs = noise(2, 1, 3, 4), noise(2, 1, 4, 3), noise(1, 2, 3, 4), noise(3)
    assert_same(loaded(graph(text), tmp_path), runtime(tmp_path / "model.onnx"), *inputs)


def test_a_frozen_bias_stays_out_of_a_trained_product():
    parts = {"w": nn.Parameter(torch.randn(3, 4)), "b": nn.Parameter(torch.randn(4), False)}
    model = lb.from_torch(Calling(lambda m, x: x @ m.w + m.b, **parts), torch.randn(2, 3))
    y, backward = model.compile("reference").vjp(noise(2, 3))
    assert set(backward(y).parameters) == {"w"}


@pytest.mark.parametrize("is_free", [False, True])
def test_the_default_exporter_gives_plain_lengths_and_a_trained_token(is_free, tmp_path):
    def forward(self, x, mask):
        rows, columns = (torch.arange(n) for n in x.shape[:2])
        kept = mask[rows[:, None], columns] if is_free else mask
        return torch.cat([self.token.expand(x.shape[0], -1, -1), x * kept[..., None]], 1)

    module = Calling(forward, token=nn.Parameter(torch.randn(1, 1, 4))).eval()
    axes = {0: torch.export.Dim.DYNAMIC, 1: torch.export.Dim.DYNAMIC} if is_free else {}
    with warnings.catch_warnings(action="ignore"):
        inputs = torch.randn(2, 3, 4), torch.randn(2, 3)
        options = {"dynamic_shapes": [(axes, axes)], "verbose": False}
        torch.onnx.export(module, inputs, tmp_path / "model.onnx", **options)
    model = lb.load(tmp_path / "model.onnx")
    assert {key: x.shape for key, x in model.parameters().items()} == {"token": (1, 1, 4)}
    x, mask = (port.shape for port in model.signature.inputs)
    assert (x, mask[0]) == ((("N", "T", 4), "N") if is_free else ((2, 3, 4), 2))
    inputs = noise(5, 3, 4), noise(5, 3)
    assert_same(model, lambda *x: [module(*map(torch.tensor, x)).detach().numpy()], *inputs)


def test_an_index_for_each_sample_needs_no_list_of_samples():
    module = Calling(lambda _, x: x[torch.arange(x.shape[0]), x[..., 0].argmax(1)])
    model = lb.from_torch(module, torch.randn(2, 5, 4))
    assert "Range" not in kinds(model)
    assert_same(model, lambda x: [module(torch.tensor(x)).numpy()], noise(3, 5, 4))


def test_a_key_padding_mask_is_a_mask_of_keys():
    def forward(self, x):
        return self.part(x, x, x, key_padding_mask=x[..., 0] > 1, need_weights=False)[0]

    module = Calling(forward, part=nn.MultiheadAttention(4, 2, batch_first=True)).eval()
    model = lb.from_torch(module, torch.randn(2, 5, 4))
    (layer,) = (each for each in leaves(model) if isinstance(each, L.AttentionLayer))
    assert (layer.mask, layer.bias) == ("Keys", False)
    assert_same(model, lambda x: [module(torch.tensor(x)).detach().numpy()], noise(3, 5, 4))


def test_two_parts_of_one_parameter_get_a_key_each(tmp_path):
    def forward(self, x):
        return torch.cat([self.table[:, :1], x, self.table[:, 1:]], 1)

    module = Calling(forward, table=nn.Parameter(torch.randn(1, 4, 4)))
    module = Calling(lambda self, x: self.inner(x), inner=module).eval()
    with warnings.catch_warnings(action="ignore"):
        options = {"dynamic_shapes": [({1: torch.export.Dim.DYNAMIC},)], "verbose": False}
        torch.onnx.export(module, (torch.randn(1, 6, 4),), tmp_path / "model.onnx", **options)
    model = lb.load(tmp_path / "model.onnx")
    assert sum(np.size(x) for x in model.parameters().values()) == 16
    assert_same(model, lambda x: [module(torch.tensor(x)).detach().numpy()], noise(1, 7, 4))
