"""ATen's operators against PyTorch. An export is slow, so each module holds a whole group."""

import math

import pytest

pytest.importorskip("torch")

import torch
from torch import nn
from torch.nn import functional as F

import layerbook as lb
from tests.helpers.torch_modules import Steps, assert_same_gradients, assert_same_outputs

UNARY = """abs neg sign exp expm1 sin cos tan sinh cosh atan asinh erf erfc sigmoid tanh floor ceil
round trunc frac square relu selu isnan isinf isfinite logical_not nan_to_num"""
ON_SHARES = "sqrt rsqrt reciprocal log log2 log10 log1p asin acos atanh logit"
ACTIVATIONS = """silu mish gelu hardswish hardsigmoid hardtanh relu6 elu celu leaky_relu softplus
softsign logsigmoid tanhshrink softshrink hardshrink glu normalize"""
BINARY = "add sub mul div maximum minimum fmod remainder atan2 eq ne lt le gt ge logical_xor"


def elementwise(_, x, y, n):
    return {
        **{name: getattr(torch, name)(x) for name in UNARY.split()},
        **{name: getattr(torch, name)(x.sigmoid()) for name in ON_SHARES.split()},
        **{name: getattr(F, name)(x) for name in ACTIVATIONS.split()},
        **{name: getattr(torch, name)(x, y) for name in BINARY.split()},
        "tiny": torch.log1p(x * 1e-9) * 1e9 + torch.expm1(x * 1e-9) * 1e9,
        "settings": F.gelu(x, approximate="tanh") + F.softplus(x, 2, 1) + F.celu(x, 0.5),
        "alpha": torch.add(x, y, alpha=2) + torch.rsub(x, y, alpha=3) + (1 - x),
        "powers": 2**x + x**3 + x.abs() ** y,
        "clamped": x.clamp(-0.5, 0.3) + x.clamp(min=y) + x.clamp_max(0.1) + F.threshold(x, 0.1, 2),
        "rarer": [x.hypot(y), x.exp2(), x.round(decimals=1), F.rrelu(x), n << 2, -n >> 1],
        "lerp": torch.lerp(x, y, 0.3) + torch.addcmul(x, x, y, value=2),
        "masked": x.masked_fill(y > 0, -torch.inf),
        "promoted": [
            n / 2,
            n * 0.5,
            n + x,
            n.sqrt(),
            n > 1.5,
            x.double() + y,
            x * y.double().sum(),
        ],
        "whole": [n // -2, n % -3, torch.div(n, -2, rounding_mode="trunc"), n**2, n & 6, ~n, -n],
        "narrow": [n.to(torch.uint8) + 254, n.int() + n, (n > 1) + n, n.clamp(1, 2), x.long()],
        "logic": [(x > 0) & (n > 1) | ~(y > 0), (x > 0) * (n > 1), torch.where(n > 1, 1, 2.5)],
    }


def reductions(_, x, y, n):
    return {
        "sums": [x.sum(), x.sum((1, 2), True), x.mean(-1), x.prod(1), (n > 1).sum(), n.sum(0)],
        "extremes": [x.amax((0, 2)), x.min(), *x.max(1), *x.min(2, True), x.argmax(), n.argmin(1)],
        "spread": [x.var(1), x.std((1, 2), keepdim=True), *torch.var_mean(x, 2, correction=0)],
        "norms": [x.norm(), x.norm(1, 2), x.norm(3, 1, True), x.norm(torch.inf, 1), x.logsumexp(1)],
        "truth": [(x > 1).any(1), (n > 0).all(), n.any(-1, True)],
        "order": [*x.topk(2), *x.topk(1, 1, False), *x.sort(1), x.argsort(descending=True)],
        "running": [x.cumsum(1), (n > 1).cumsum(-1), x.cumprod(2)],
        "numbers": x * (y.max().item() + 1),
        "ranks": [*x.median(1), *x.kthvalue(2), *x.aminmax(dim=1), x.std()],
        "softmax": [x.softmax(1), x.log_softmax(-1)],
        "products": [x @ y.mT, x @ y[0, 0], torch.baddbmm(x[..., :3], x, y.mT, beta=2, alpha=3)],
        "einsum": [torch.einsum("bij,bkj->bik", x, y), torch.einsum("...i,...i", x, y)],
        "distances": [F.cosine_similarity(x, y), torch.cdist(x, y), torch.outer(x[0, 0], y[0, 1])],
    }


def movement(_, x, y, n):
    batch, places = x.shape[0], n[:, :2] % 3
    return {
        "shapes": [x.view(-1, 6), x.flatten(1), x.unflatten(2, (2, -1)), x[:, :1].squeeze(1)],
        "axes": [x.permute(2, 0, 1), x.movedim(0, -1), x[0].T, x[:, None].expand(-1, 2, -1, -1)],
        "parts": [*x.chunk(3, 2), *x.split([1, 2], 1), *x.unbind(1)],
        "slices": [x[:, -1, ::3], x.narrow(2, 1, 2), x[:, 1:-1]],
        "joined": [torch.cat([x, n], 1), torch.stack([x, y], -1), x.repeat(2, 1, 2)],
        "moved": [x.flip(1, 2), x.roll((1, -1), (1, 2)), x.roll(5), x.repeat_interleave(2, 1)],
        "padded": [F.pad(x, (2, 1), mode) for mode in ("reflect", "replicate", "circular")],
        "filled": [F.pad(x, (1, -1, 0, 2), value=3), F.pad(n, (1, 0)), x.tril(), x.triu(1)],
        "made": [
            x.new_ones(batch, 2),
            torch.full_like(n, 7),
            torch.arange(1, 2 * batch, 2) / batch,
        ],
        "spaced": [torch.linspace(0, 1, 4) * x, torch.eye(3) @ x, x * batch**-0.5, F.one_hot(n, 4)],
        "picked": [x[:, [2, 0]], x[torch.arange(batch), n[:, 0, 0] % 3], x[:, places, places]],
        "gathered": [
            x.gather(1, places),
            x.index_select(2, n[0, 0]),
            x[n[:, 0, 0] * 0, :, n[:, 1, 1]],
        ],
        "by_batch": [torch.linspace(-1, 1, batch) / math.sqrt(batch), torch.eye(batch, 2)],
        "along": x.take_along_dim(n[:, :, :1], 2),
        "windows": [x.unfold(2, 2, 2), x.diagonal(1, 1, 2), (x * 2).as_strided((2, 2), (1, 3), 1)],
        "scattered": [
            x.scatter_add(1, places, y[:, :2]),
            x.scatter(1, places, 2.0),
            x.index_add(2, n[0, 0], y),
        ],
        "reduced": [
            x.scatter_reduce(1, places, y[:, :2], how, include_self=False)
            for how in ("amax", "mean")
        ],
    }


def in_place(_, x, y, n):
    z = x * 2
    earlier, row, copy = z + 0, z[:, 1], z.mT.contiguous()
    z[:, :2] += y[:, 1:]
    z[..., ::2] = z[..., 1::2].sin()
    z.mT[:, 0].mul_(3)
    z.flatten(1)[:, 5] = 1
    z.chunk(2, 2)[1].sigmoid_()
    z.diagonal(0, 1, 2).zero_()
    z[n > 2] = 0.5
    z[:, torch.tensor([2, 0]), torch.tensor([1, 3])] = y[:, 0, :2]
    F.dropout(z, 0.5, training=False).sub_(1)
    z.lerp_(y, 0.25)
    grown = (x + 1).unsqueeze_(1).relu_()
    return {"z": z, "earlier": earlier, "row": row, "copy": copy, "grown": grown}


def windows(_, x, y, n):
    image, volume = torch.cat([x, y], 1).view(-1, 2, 3, 4).repeat(1, 2, 2, 1), x[:, None, None]
    image = image + torch.arange(24.0).view(6, 4).sin()  # so that no window has equal maxima
    pooled, maxima = F.max_pool2d(image, 2, return_indices=True)
    resized = [
        F.interpolate(image, mode=mode, **size)
        for mode in ("nearest", "nearest-exact", "bilinear", "bicubic", "area")
        for size in ({"size": (9, 3)}, {"scale_factor": 1.7})
    ]
    return {
        "max": [
            F.max_pool1d(x, 2),
            F.max_pool2d(image, 3, 2, 1, ceil_mode=True),
            F.max_pool2d(x, 2),
        ],
        "average": [
            F.avg_pool2d(image, 3, 2, 1, ceil_mode=True),
            F.avg_pool2d(image, 2, divisor_override=3),
            F.avg_pool3d(volume, (1, 2, 2)),
            F.avg_pool1d(x, 3, 1, 1, count_include_pad=False),
        ],
        "adaptive": [
            F.adaptive_avg_pool2d(image, (4, 3)),
            F.adaptive_max_pool2d(image, 1),
            F.adaptive_avg_pool1d(x, 3),
            F.lp_pool2d(image, 2, 2),
        ],
        "unpooled": F.max_unpool2d(pooled, maxima, 2),
        "resized": resized,
        "in_float32": [
            F.interpolate(image.flatten(2)[..., :14], 46),  # 23 * (14 / 46) comes to just under 7
            F.interpolate(image, scale_factor=1.1, mode="bilinear"),  # which copies
        ],
        "aligned": [
            F.interpolate(image, scale_factor=2, mode="bilinear", align_corners=True),
            F.interpolate(image, (3, 3), mode="bicubic", antialias=True),
            F.interpolate(volume, (2, 5, 3), mode="trilinear"),
        ],
        "shuffled": [
            F.pixel_shuffle(image, 2),
            F.pixel_unshuffle(image, 2),
            F.channel_shuffle(image, 2),
        ],
        "patches": F.fold(F.unfold(image, 2, padding=1), (6, 4), 2, padding=1),
        "computed": [
            F.conv2d(image, image[:1, :, :2, :2]),
            F.conv1d(x, torch.ones(2, 3, 2), padding=1),
        ],
        "normalized": [
            F.local_response_norm(image, 2),
            F.instance_norm(image),
            F.group_norm(image, 2),
            F.layer_norm(x, (3, 4)),
            F.rms_norm(x, (4,)),
            F.batch_norm(x, None, None, training=True),
        ],
        "attended": [
            F.scaled_dot_product_attention(x, y, y, is_causal=True),
            F.scaled_dot_product_attention(x, y, x, n[..., :3] >= n[..., :1], scale=2),
            F.scaled_dot_product_attention(image, image[:, :2], image[:, 2:], enable_gqa=True),
        ],
        "sampled": [
            F.grid_sample(image, F.affine_grid(x[:, :2, :3], (x.shape[0], 4, 3, 2), True), *how)
            for how in (("bilinear", "zeros", True), ("bicubic", "reflection", False))
        ],
    }


def inputs(batch):
    torch.manual_seed(batch)
    return torch.randn(batch, 3, 4), torch.randn(batch, 3, 4), torch.randint(4, (batch, 3, 4))


@pytest.mark.parametrize("group", [elementwise, reductions, movement, in_place, windows])
def test_operators_agree_with_pytorch(group):
    module = Steps(group)
    model = lb.from_torch(module, *inputs(2))
    for batch in 1, 3:
        assert_same_outputs(model, module, *inputs(batch))
    if group is not in_place:  # it overwrites what PyTorch's gradients need
        assert_same_gradients(model, module, *inputs(3))


def test_modules_with_weights_agree_with_pytorch():
    def function(m, x, y, n):
        image = m.up(m.norm(m.same(m.reflect(x[:, None]))))
        sequence, (hidden, cell) = m.lstm(
            x, (m.first.expand(-1, x.shape[0], -1), y[:, :1].expand(-1, 4, -1).transpose(0, 1))
        )
        return {
            "image": [
                m.prelu(m.group(image)),
                m.instance(image),
                m.standard(x),
                m.volume(image[:, None]),
            ],
            "recurrent": [sequence, hidden, cell, *m.gru(x), m.rnn(x)[0], *m.cell(x[:, 0])],
            "attention": [
                *m.attention(x, y, y, key_padding_mask=n[..., 0] > n[:, :1, 0]),
                m.block(x),
            ],
            "words": [m.words(n), m.bags(n[:, 0]), m.rms(x), m.bilinear(x, y)],
        }

    module = Steps(
        function,
        reflect=nn.Conv2d(1, 4, 3, padding=1, padding_mode="reflect"),
        same=nn.Conv2d(4, 4, (2, 3), padding="same", dilation=(1, 2), groups=2, bias=False),
        norm=nn.BatchNorm2d(4, affine=False),
        up=nn.ConvTranspose2d(4, 4, 3, 2, 1, output_padding=1, groups=2),
        group=nn.GroupNorm(2, 4),
        prelu=nn.PReLU(4),
        instance=nn.InstanceNorm2d(4, affine=True, track_running_stats=True),
        standard=nn.utils.parametrizations.weight_norm(nn.Conv1d(3, 2, 2)),
        volume=nn.Conv3d(1, 2, 2),
        lstm=nn.LSTM(4, 4, 2, batch_first=True, bidirectional=True, proj_size=2),
        first=nn.Parameter(torch.randn(4, 1, 2)),
        gru=nn.GRU(4, 3, bias=False, batch_first=True),
        cell=nn.LSTMCell(4, 2),
        rnn=nn.RNN(4, 2, nonlinearity="relu"),
        attention=nn.MultiheadAttention(4, 2, batch_first=True),
        block=nn.TransformerEncoderLayer(4, 2, 6, batch_first=True),
        words=nn.Embedding(4, 2, padding_idx=1),
        bags=nn.EmbeddingBag(4, 2, padding_idx=0),
        rms=nn.RMSNorm(4),
        bilinear=nn.Bilinear(4, 4, 2),
    ).eval()
    model = lb.from_torch(module, *inputs(1))
    for batch in 1, 3:
        assert_same_outputs(model, module, *inputs(batch))
    assert_same_gradients(model, module, *inputs(3))
    state = {key: x.shape for key, x in module.state_dict().items() if "tracked" not in key}
    assert {key: x.shape for key, x in model.parameters().items()} == state


def test_a_condition_on_the_data_chooses_a_branch():
    module = Steps(lambda _, x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)))
    model = lb.from_torch(module, x := torch.rand(2, 3))
    for sign in 1, -1:
        assert_same_outputs(model, module, sign * x)
