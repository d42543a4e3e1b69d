"""Random networks with free lengths go to ONNX and back, and agree at every length they accept."""

import random
from contextlib import suppress

import pytest

import layerbook as lb
from layerbook import layers as L
from tests.helpers.checks import assert_close
from tests.helpers.onnx_files import assert_same, graph, loaded, noise, onnx, runtime
from tests.helpers.sweeps import thorough

LENGTHS = range(1, 301)
# The first three make very long expressions.
SEEDS = 182, 193, 351, *range(12), *map(thorough, range(12, 48))
CHANNELS = 2
PLACEMENTS = "Centre", "CentreUp", "Start", "End"
ALIGNMENTS = "HalfPixel", "Corners", "Asymmetric", "HalfPixelCentred", "HalfPixelOrFirst"


class Maker:
    """Random layers that keep the rank and the channels of their input."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.rank = 1 + seed % 2
        self.axes = range(2, 2 + self.rank)

    def one_of(self, *choices):
        return self.random.choice(choices)

    def per_axis(self, least, most):
        return [self.random.randint(least, most) for _ in self.axes]

    def per_side(self, least, most):
        return [*zip(self.per_axis(least, most), self.per_axis(least, most))]

    def windows(self):
        return {
            "window": self.per_axis(1, 4),
            "stride": self.per_axis(1, 3),
            "dilation": self.one_of(1, 1, self.per_axis(1, 2)),
            "padding": self.one_of(0, self.per_side(0, 2), "SameUpper", "SameLower"),
        }

    def convolution(self):
        fields = {"groups": self.one_of(1, 2), "activation": self.one_of(None, "LeakyReLU")}
        return L.ConvolutionLayer(bands=CHANNELS, **fields, **self.windows())

    def transposed_convolution(self):
        fields = self.windows()
        extra = [self.random.randrange(stride) for stride in fields["stride"]]
        return L.TransposedConvolutionLayer(bands=CHANNELS, output_padding=extra, **fields)

    def pooling(self):
        flags = {name: self.one_of(False, True) for name in ("ceil", "count_padding")}
        mode = self.one_of("Max", "Max", "Avg", "Avg", "Sum", "Lp")
        return L.PoolingLayer(mode=mode, **flags, **self.windows())

    def slicing(self):
        start, stop = (self.one_of(None, self.random.randint(-9, 9), far) for far in (-99, 128))
        step = self.one_of(1, 1, 2, 3, -1, -2)
        start, stop = (start, stop) if step > 0 else (stop, start)
        return L.SliceLayer(axis=self.one_of(*self.axes), start=start, stop=stop, step=step)

    def padding(self):
        mode = self.one_of("Constant", "Edge", "Wrap", "Reflect", "Symmetric")
        if mode == "Symmetric" or self.one_of(False, True):
            return L.PaddingLayer(mode=mode, padding=self.per_side(-1, 3))
        rule = self.one_of(
            {"size": self.per_axis(2, 40)},
            {"multiple": self.per_axis(2, 9), "remainder": self.one_of(0, 1)},
            {"window": self.per_axis(1, 4), "stride": self.per_axis(1, 3)},
        )
        return L.PaddingLayer(mode=mode, align=self.one_of(*PLACEMENTS), **rule)

    def cropping(self):
        rule = self.one_of({"multiple": self.per_axis(2, 4)}, {"size": self.per_axis(1, 4)})
        return L.CropLayer(align=self.one_of(*PLACEMENTS), **rule)

    def interpolation(self):
        nearest = {"rounding": self.one_of("Floor", "Ceil", "HalfDown", "HalfUp")}
        return {"alignment": self.one_of(*ALIGNMENTS), **self.one_of(nearest, {"mode": "Linear"})}

    def resizing(self):
        rule = self.one_of(
            {"size": self.per_axis(1, 20)},
            {"scale": self.one_of(2, 3, 0.5, 1.5, 0.75)},
            {"scale": self.one_of(0.7, 1.3), "arithmetic": "Float"},
        )
        return L.ResizeLayer(**rule, **self.interpolation())

    def reshaping(self):
        """Folds the last axis into pairs, or merges all the spatial axes."""
        if self.one_of(False, True):
            return L.ReshapeLayer(shape=(0, 0, *[1] * (self.rank - 1), -1))
        pairs = L.ReshapeLayer(shape=(0, 0, *[0] * (self.rank - 1), -1, 2))
        mean = L.ReductionLayer(mode="Avg", axis=-1, keep_axes=False)
        return L.PipelineNetwork(layers=[pairs, mean])

    def reduction(self):
        """Along one axis, and broadcast back over it."""
        mode, axis = self.one_of("Avg", "Max", "Min"), self.one_of(*self.axes)
        layers = [L.ReductionLayer(name="a", mode=mode, axis=axis), L.SumLayer(name="b")]
        return L.DAGNetwork(layers=layers, links={"b": ["input", "a"]})

    def branch(self):
        """A side path that is resized or cropped to meet the main one."""
        side = self.one_of(self.convolution, self.pooling, self.slicing)().replace(name="a")
        if self.one_of(False, True):
            fit, links = L.CropLayer(name="b"), {"b": ["input", "a"], "c": ["a", "b"]}
        else:
            fit = L.ResizeLayer(name="b", **self.interpolation())
            links = {"b": ["a", "input"], "c": ["input", "b"]}
        join = self.one_of(L.SumLayer(name="c"), L.ConcatLayer(name="c", axis=-1))
        return L.DAGNetwork(layers=[side, fit, join], links=links)

    def network(self):
        kinds = (
            self.convolution, self.transposed_convolution, self.pooling, self.pooling, self.slicing,
            self.padding, self.cropping, self.resizing, self.reshaping, self.reduction, self.branch,
        )  # fmt: skip
        while True:
            with suppress(lb.ShapeError):
                layers = [self.one_of(*kinds)() for _ in range(self.random.randint(2, 4))]
                shape = CHANNELS, *[None] * self.rank
                return L.PipelineNetwork(layers=layers, input_shape=shape).check().initialized()

    def shapes(self):
        """Each length once. In an image the axes take turns, and the other one is short."""
        for n in LENGTHS:
            lengths = [n, self.random.randint(1, 12)][: self.rank]
            yield 1 + n % 2, CHANNELS, *lengths[:: self.one_of(1, -1)]


@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_network_survives_at_every_length(seed, tmp_path):
    maker, path = Maker(seed), tmp_path / "model.onnx"
    network = maker.network()
    lb.save(network, path)
    onnx.checker.check_model(path)
    run, original, again = (
        runtime(path),
        network.compile("reference"),
        lb.load(path).compile("reference"),
    )
    for shape in maker.shapes():
        x = noise(*shape, seed=seed)
        try:
            expected = original(x)
        except lb.ShapeError:
            continue
        assert_close(again(x), expected)
        assert_close(run(x)[0], expected)


@pytest.mark.parametrize("rule", [{"padding": ((5, 2),)}, {"multiple": 8}, {"padding": ((7, -1),)}])
def test_a_reflection_may_be_longer_than_its_free_axis(rule, tmp_path):
    model = L.PaddingLayer(mode="Reflect", input_shape=(CHANNELS, None), **rule)
    lb.save(model, path := tmp_path / "model.onnx")
    run, again = runtime(path), lb.load(path)
    for n in range(1, 12):
        x = noise(2, CHANNELS, n)
        assert_same(model, run, x)
        assert_same(again, run, x)


def test_a_reflection_that_is_proved_to_fit_is_one_pad(tmp_path):
    layers = [
        L.PaddingLayer(mode="Reflect", padding=2),
        L.PoolingLayer(mode="Max", window=7, stride=1),  # which needs a length of 3 or more
    ]
    lb.save(L.PipelineNetwork(layers=layers, input_shape=(1, None)), path := tmp_path / "m.onnx")
    assert [node.op_type for node in onnx.load(path).graph.node] == ["Pad", "MaxPool"]


def test_a_length_too_long_to_write_out_is_read_off_its_tensor(tmp_path):
    """The slices double the expression. Then the last length is used as a bound and as data."""
    slices = " ".join(
        f"x{i + 1} = Slice(x{i}, {'start, end' if i % 2 else 'one, back'}, one)" for i in range(12)
    )
    text = f"""(float[n, t] x0) => (y, data) {{ {slices}
        length = Shape<start = 1>(x12)
        half = Div(length, two)
        y = Slice(x0, half, length, one)
        data = Cast<to = 1>(half)
    }}"""
    model = loaded(graph(text, one=[1], two=[2], back=[-1], start=[-30], end=[25]), tmp_path)
    assert "_L" in repr(model)
    lb.save(model, tmp_path / "model.json")
    lb.save(lb.load(tmp_path / "model.json"), path := tmp_path / "again.onnx")
    original, written, again = runtime(tmp_path / "model.onnx"), runtime(path), lb.load(path)
    for n in range(1, 40):
        x = noise(2, n)
        assert_same(model, original, x)
        assert_same(model, written, x)
        assert_same(again, original, x)
