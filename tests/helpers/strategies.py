"""Random layers, networks and awkward arrays. Hypothesis picks a seed, and NumPy does the rest."""

import contextlib

import numpy as np

import layerbook as lb
from layerbook import layers as L


def pick(rng, *options):
    return options[rng.integers(len(options))]


def whole(rng, low, high):
    return int(rng.integers(low, high + 1))


def each_axis(rng, rank, low, high):
    return [whole(rng, low, high) for _ in range(rank)]


def image_shape(rng):
    """Sizes on both sides of every vector width and tile."""
    plane = [pick(rng, 1, 2, 3, 7, 8, 15, 16, 17, 33, whole(rng, 1, 70)) for _ in range(2)]
    bands = pick(rng, 1, 2, 3, 8, 16, 17, 32, 50, 67)
    return (pick(rng, 1, 1, 2, 3), bands, *plane[: pick(rng, 1, 2, 2, 2)])


def window_fields(rng, rank):
    window = each_axis(rng, rank, 1, pick(rng, 3, 3, 6))
    uneven = [each_axis(rng, 2, 0, size - 1) for size in window]
    return {
        "window": window,
        "stride": each_axis(rng, rank, 1, pick(rng, 1, 2, 2, 5)),
        "dilation": each_axis(rng, rank, 1, pick(rng, 1, 1, 3)),
        "padding": pick(rng, 0, uneven, uneven, "SameUpper", "SameLower"),
    }


def pooling(rng, shape):
    rank, mode = len(shape) - 2, pick(rng, "Max", "Max", "Avg", "Avg", "Sum", "MaxAbs", "Lp")
    fields = window_fields(rng, rank)
    flags = {"ceil": pick(rng, True, False), "count_padding": pick(rng, True, False)}
    sizes = each_axis(rng, rank, 1, pick(rng, 4, 40))
    return pick(
        rng,
        *[L.PoolingLayer(mode=mode, **fields, **flags)] * 4,
        L.BandReducerLayer(mode=mode),
        L.AdaptivePoolingLayer(mode=pick(rng, "Max", "Avg"), output_size=sizes),
        L.StochasticPoolingLayer(
            mode=pick(rng, "Positive", "Abs"), window=fields["window"], stride=fields["stride"]
        ),
        L.FractionalMaxPoolingLayer(window=whole(rng, 1, 3), output_ratio=rng.uniform(0.2, 0.9)),
        L.ResizeLayer(mode=pick(rng, "Nearest", "Linear"), size=sizes),
    )


def convolution(rng, shape):
    groups = pick(rng, 1, 1, 1, shape[1], 2)
    bands = groups * (pick(rng, 1, 1, 2) if groups > 2 else pick(rng, 1, 5, 16, 24, 40, 70))
    usual = {"window": 3, "padding": pick(rng, 0, 1, 1, 2)}
    fields = pick(rng, usual, window_fields(rng, len(shape) - 2))
    kind = pick(rng, L.ConvolutionLayer, L.ConvolutionLayer, L.TransposedConvolutionLayer)
    return kind(bands=bands, groups=groups, **fields)


def rearrangement(rng, shape):
    rank, axis = len(shape), whole(rng, 1, len(shape) - 1)
    amounts = [each_axis(rng, 2, -1, 4) for _ in shape[2:]]
    return pick(
        rng,
        L.TransposeLayer(axes=[0, *rng.permutation(range(1, rank))]),
        L.SliceLayer(axis=axis, start=pick(rng, None, 1), step=pick(rng, 1, 2, -1, -3)),
        L.PaddingLayer(mode=pick(rng, "Constant", "Reflect", "Wrap", "Edge"), padding=amounts),
        L.ReshapeLayer(shape=(0, shape[-1], -1)),
        L.ReductionLayer(mode=pick(rng, "Sum", "Avg", "Max"), axis=pick(rng, axis, (1, -1), 0)),
    )


def branching(rng, shape):
    """An input that is used twice, and joined again by a sum, a product or a concatenation."""
    same = L.ConvolutionLayer(bands=shape[1], window=pick(rng, 1, 3), padding="SameUpper")
    branch = pick(rng, same, same, L.PoolingLayer(window=3, stride=1, padding=1), L.BiasLayer())
    joins = L.SumLayer(), L.ProductLayer(), L.ConcatLayer(), L.ConcatLayer(axis=-1)
    sources = pick(rng, ["0", "input"], ["input", "0"], ["0", "input", "0"])
    return L.DAGNetwork(layers=[branch, pick(rng, *joins)], links={"1": sources})


def fitting(rng, make, shape):
    """A random layer that takes this shape, and gives nothing empty or huge."""
    for _ in range(100):
        with contextlib.suppress(lb.ShapeError):
            layer = make(rng, shape)
            if 0 < np.prod(layer.output_shape(shape)) < 200_000:
                return layer
    return L.BiasLayer()


def network(rng, shape):
    layers = []
    for _ in range(whole(rng, 2, 5)):
        make = pick(rng, pooling, convolution, convolution, rearrangement, branching)
        layers.append(fitting(rng, make, shape))
        shape = layers[-1].output_shape(shape)
    return L.PipelineNetwork(layers=layers)


def structured_images(rng, shape):
    """Sparse, flat, letterboxed or badly scaled, as real data is and random normals are not."""
    x, (batch, bands, height, width) = abs(rng.normal(size=shape)), shape
    pixels, bars = (batch, 1, height, width), np.arange(height)[:, None] % (height - 4) < 4
    kinds = [
        lambda: x * (rng.random(pixels) < pick(rng, 0.01, 0.05, 0.3)),
        lambda: x * (rng.random(shape) < pick(rng, 0.002, 0.02)),
        lambda: rng.integers(bands, size=pixels) == np.arange(bands)[:, None, None],
        lambda: x[..., :1, :1],
        lambda: x[..., :1],
        lambda: np.where(bars, x[..., :1, :1], x),
        lambda: np.where(bars, 0, x),
        lambda: x.repeat(5, 2).repeat(6, 3)[..., :height, :width],
        lambda: np.tile(x[..., :2, :2], (height, width))[..., :height, :width],
        lambda: x * 10 ** rng.uniform(-6, 0, pixels),
        lambda: x * 10 ** rng.uniform(-6, 0, (bands, 1, 1)),
        lambda: x * np.where(np.arange(bands) < 2, 1e8, 1)[:, None, None],
    ]
    return np.broadcast_to(pick(rng, *kinds)(), shape).astype("f")


def structured_weights(rng, shape):
    """Dense, or pruned by weight, filter or channel, or badly scaled."""
    weight = rng.uniform(0.1, 1, shape) * rng.choice([-1, 1], shape) / np.sqrt(np.prod(shape[1:]))
    kinds = [
        *[lambda: 1] * 3,
        lambda: rng.random(shape) > pick(rng, 0.002, 0.05, 0.7),
        lambda: rng.random((*shape[:2], 1, 1)) > 0.5,
        lambda: (rng.random((shape[0], 1, 1, 1)) > 0.3) * (rng.random((shape[1], 1, 1)) > 0.3),
        lambda: 10 ** rng.uniform(-3, 0, (shape[0], 1, 1, 1)),
        lambda: 10 ** rng.uniform(-3, 0, (shape[1], 1, 1)),
    ]
    return (weight * pick(rng, *kinds)()).astype("f")


def awkward_array(rng, shape, dtype, special=True):
    """With ties, perhaps NaN and infinities, and laid out in memory in some unusual way."""
    x = (
        rng.integers(-4, 5, shape).astype(dtype)
        if special
        else rng.normal(size=shape).astype(dtype)
    )
    if special and x.size:
        for value in pick(rng, [], [np.nan], [np.inf, -np.inf], [-np.inf] * (x.size // 2)):
            x.flat[rng.integers(x.size)] = value
    unaligned = np.frombuffer(b"\0" + x.tobytes(), dtype, offset=1).reshape(shape)
    swapped = x.astype(x.dtype.newbyteorder())
    x = pick(rng, x, x, np.asfortranarray(x), np.repeat(x, 2, -1)[..., ::2], unaligned, swapped)
    x.flags.writeable = False
    return x
