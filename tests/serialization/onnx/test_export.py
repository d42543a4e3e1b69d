"""Exports run in ONNX Runtime, give our answers, and come back through the importer."""

import pytest
from hypothesis import HealthCheck, assume, given, settings
from hypothesis import strategies as st

import layerbook as lb
from layerbook import layers as L
from layerbook.serialization.building.vocabulary import ACTIVATIONS
from tests.cases import FLOAT_CASES
from tests.cases.general import CLASSIFIER, SIAMESE, conv
from tests.helpers.onnx_files import assert_same, noise, onnx, runtime


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.onnx"


def exported(model, path):
    lb.save(model, path)
    onnx.checker.check_model(path, full_check=True)
    return runtime(path)


def dims(declared):
    return [each.dim_param or each.dim_value for each in declared.type.tensor_type.shape.dim]


def refusal(case, precision):
    """The words with which a case is refused, if it is."""
    layer = case.architecture
    if isinstance(layer, L.FractionalMaxPoolingLayer) and len(case.shapes[0]) == 3:
        return "size of the batch"
    lacking = isinstance(layer, L.TransposedConvolutionLayer) or layer.mode in ("GELU", "Erf")
    lacking |= isinstance(layer, L.UnpoolingLayer) and layer.mode == "Max"
    lacking |= isinstance(layer, L.RecurrentLayer)
    return "in Double" if lacking and precision == "Double" else None


@pytest.mark.parametrize("case", [case for case in FLOAT_CASES if not case.options], ids=repr)
@pytest.mark.parametrize(
    ("precision", "dtype"), [("Float", "f4"), ("Double", "f8"), ("Half", "f2")]
)
def test_every_layer(case, precision, dtype, path):
    shapes = [shape[1:] for shape in case.shapes] or None
    layer = case.layer.replace(precision=precision, alpha=1.5, input_shape=shapes)
    if words := refusal(case, precision):
        with pytest.raises(lb.FormatError, match=f"{type(layer).__name__}: cannot be .*{words}"):
            lb.save(layer, path)
        return
    inputs, run = [x.astype(dtype) for x in case.inputs()], exported(layer, path)
    assert_same(layer, run, *inputs)
    assert_same(lb.load(path), run, *inputs)


def layers(kind, **fields):
    def make(given):
        try:
            return kind(**given)
        except ValueError:
            return None

    return st.fixed_dictionaries(fields).map(make).filter(bool)


def pairs(least, most):
    return st.tuples(st.integers(least, most), st.integers(least, most))


def among(*choices):
    return st.sampled_from(choices)


WINDOWS = {
    "window": pairs(1, 4),
    "stride": pairs(1, 3),
    "dilation": among(1, 1, (2, 1)),
    "padding": st.tuples(pairs(0, 2), pairs(0, 2)) | among(0, 1, "SameUpper", "SameLower"),
}
ALIGN = among("Centre", "CentreUp", "Start", "End")
SMOOTH = {
    "mode": among("Linear", "Cubic"),
    "alignment": among(
        "HalfPixel", "Corners", "Asymmetric", "HalfPixelCentred", "HalfPixelOrFirst"
    ),
    "antialias": st.booleans(),
    "edges": among("Repeat", "Exclude"),
}
SIZE_RULES = {
    "convolution": layers(L.ConvolutionLayer, bands=among(4), groups=among(1, 2), **WINDOWS),
    "transposed": layers(L.TransposedConvolutionLayer, bands=among(3), **WINDOWS),
    "pooling": layers(
        L.PoolingLayer,
        mode=among("Max", "Avg", "Avg", "Sum", "MaxAbs", "Lp"),
        ceil=st.booleans(),
        count_padding=st.booleans(),
        **WINDOWS,
    ),
    "padding": st.one_of(
        layers(
            L.PaddingLayer, mode=among("Constant", "Edge", "Reflect", "Wrap", "Symmetric"), **rule
        )
        for rule in (
            {"padding": st.tuples(pairs(-1, 3), pairs(-1, 3))},
            {"size": pairs(8, 12), "align": ALIGN},
            {"multiple": pairs(2, 4), "remainder": among(0, 1), "align": ALIGN},
            {"window": pairs(1, 4), "stride": pairs(1, 3), "align": ALIGN},
        )
    ),
    "cropping": layers(L.CropLayer, multiple=pairs(2, 4), align=ALIGN)
    | layers(L.CropLayer, size=pairs(1, 7), align=ALIGN),
    "resizing": layers(L.ResizeLayer, size=pairs(1, 20), **SMOOTH)
    | layers(L.ResizeLayer, scale=among(2, 0.5, (1.5, 0.7), 1.05, (1, 3)), **SMOOTH)
    | layers(
        L.ResizeLayer,
        scale=among(2, 3, 0.5, (1.5, 0.7), 1.05),
        alignment=SMOOTH["alignment"],
        rounding=among("Floor", "Ceil", "HalfDown", "HalfUp"),
    ),
}


@pytest.mark.parametrize("family", SIZE_RULES)
@settings(max_examples=40, suppress_health_check=list(HealthCheck))
@given(data=st.data(), free=st.booleans(), precision=among("Float", "Float", "Double"))
def test_rules_for_sizes_hold_both_ways(family, data, free, precision, path):
    sizes = data.draw(st.lists(pairs(7, 20), min_size=1 + 2 * free, max_size=1 + 2 * free))
    shape = (2, None, None) if free else (2, *sizes[0])
    layer = data.draw(SIZE_RULES[family]).replace(input_shape=shape, precision=precision)
    try:
        layer = layer.initialized()
        for size in sizes:
            layer.output_shape((1, 2, *size))
        run = exported(layer, path)
    except (lb.ShapeError, lb.FormatError) as error:
        assert isinstance(error, lb.ShapeError) or free or "Double" in str(error)
        assume(False)
    again = lb.load(path)
    for size in sizes:
        x = noise(3, 2, *size).astype("f4" if precision == "Float" else "f8")
        assert_same(layer, run, x)
        assert_same(again, run, x)


def test_a_network_looks_as_any_exporter_would_write_it(path):
    model = CLASSIFIER.initialized(input_shape=(2, 8, 8))
    run, file = exported(model, path), onnx.load(path)
    assert (file.ir_version, [each.version for each in file.opset_import]) == (9, [20])
    assert [(node.op_type, len(node.input)) for node in file.graph.node] == [
        *(
            ("Conv", 3),
            ("Relu", 1),
            ("Conv", 2),
            ("BatchNormalization", 5),
            ("Add", 2),
            ("Relu", 1),
        ),
        *(("MaxPool", 1), ("GlobalAveragePool", 1), ("Flatten", 1), ("Gemm", 3), ("Softmax", 1)),
    ]
    assert {tensor.name for tensor in file.graph.initializer} == set(model.parameters())
    assert dims(file.graph.input[0]) == ["batch", 2, "height", "width"]
    assert dims(file.graph.output[0]) == ["batch", 3]
    assert_same(model, run, noise(1, 2, 13, 6))
    assert lb.load(path).parameters() == model.parameters()
    assert onnx.load(path) == file and lb.serialization.onnx.to_bytes(model) == path.read_bytes()


def test_sharing_and_several_inputs_and_outputs_survive(path):
    model = SIAMESE.initialized(input_shape=[[21], [21]])
    run, again = exported(model, path), lb.load(path)
    assert again.inputs == ("left", "right")
    assert set(again.parameters().values()) == set(model.parameters().values())
    assert_same(again, run, noise(4, 21), noise(4, 21, seed=1))


def test_an_input_or_one_value_may_be_several_outputs(path):
    layers = [L.ActivationLayer(name="output0")]
    model = L.DAGNetwork(layers=layers, outputs=["output0", "input", "output0"], input_shape=[3])
    assert_same(model, exported(model, path), noise(2, 3))
    assert_same(lb.load(path), runtime(path), noise(2, 3))


def test_a_users_layer_is_written_from_its_ops(path):
    class Centred(lb.Layer):
        weight: lb.Weight = None

        def lower(self, scope, x):
            rows = lb.ops.reshape(x, (x.shape[0], x.shape[1], x.shape[2] * x.shape[3]))
            rows = rows - lb.ops.reduce("Avg", rows, 2)
            gate = scope.apply(L.ActivationLayer(mode="Mish"), lb.ops.flip(x, 3))
            scale = lb.ops.along(scope.weight("weight", (x.shape[1],), 0.5), 1, 4)
            return lb.ops.where(gate > 0, lb.ops.reshape(rows, x.shape) * scale, gate)

    model = Centred(input_shape=(3, None, None)).initialized()
    run = exported(model, path)
    for each in model, lb.load(path):
        assert_same(each, run, noise(2, 3, 5, 7))


@pytest.mark.parametrize(
    ("layer", "sample", "expected"),
    [
        (L.BandReducerLayer(mode="Avg"), (3, 4, 5), ["bands", "height", "width"]),
        (conv(4, 3, groups=2), (6, 5, 5), [6, "height", "width"]),
        (conv(4, 3), (3, 9), [3, "length"]),
        (L.FullyConnectedLayer(outputs=2), (7,), [7]),
    ],
)
def test_the_layers_tell_a_missing_input_shape(layer, sample, expected, path):
    model = layer.initialized(input_shape=sample)
    assert_same(model, exported(model, path), noise(5, *sample))
    assert dims(onnx.load(path).graph.input[0]) == ["batch", *expected]


def test_what_cannot_be_written_is_refused_by_name(path):
    head = L.PipelineNetwork(layers=[conv(2, 3), L.FullyConnectedLayer(outputs=2)])
    with pytest.raises(lb.WeightsError, match=r"missing: 0\.weight"):
        lb.save(head, path)
    with pytest.raises(lb.ShapeError, match="give the model an input_shape"):
        lb.save(head.initialized(input_shape=(1, 28, 28)), path)
    bins = L.PipelineNetwork(layers=[L.AdaptivePoolingLayer(name="bins", output_size=3)])
    with pytest.raises(lb.FormatError, match=r"bins \(AdaptivePoolingLayer\).* no nulls"):
        lb.save(bins, path)
    assert not path.exists()
    model = bins.replace(preprocessing=L.Preprocessing(crop=10))
    assert_same(model, exported(model, path), noise(2, 3, 10, 10))


def test_a_layer_that_draws_in_inference_is_refused(path):
    class Noisy(lb.Layer):
        def lower(self, scope, x):
            return x + scope.uniform(x.shape)

    with pytest.raises(lb.FormatError, match=r"grain \(Noisy\).*draws random numbers"):
        lb.save(Noisy(name="grain", input_shape=[3]), path)


def test_a_layer_that_branches_on_a_free_length_is_refused(path):
    class Halving(lb.Layer):
        def lower(self, scope, x):
            return lb.ops.section(x, 2, None, None, 2) if x.shape[2] > 100_000 else x

    model = L.PipelineNetwork(layers=[Halving(name="halve")], input_shape=(1, None))
    with pytest.raises(lb.FormatError, match=r"halve \(Halving\).*100000 - L >= 0.* no nulls"):
        lb.save(model, path)
    model = model.replace(input_shape=(1, 9))
    assert_same(model, exported(model, path), noise(2, 1, 9))


@pytest.mark.parametrize(
    "layer",
    [
        L.ConvolutionLayer(bands=1, window=3, stride=2, padding="SameUpper"),
        L.GramianLayer(),
        L.PoolingLayer(mode="Avg", stride=1, padding=((1, 2),), ceil=True, count_padding=True),
        L.SliceLayer(axis=2, start=-4, step=-1),
        L.PaddingLayer(padding=((-3, 4),)),
        L.PaddingLayer(mode="Symmetric", padding=((5, 3),)),
        *(
            L.PaddingLayer(mode=mode, padding=((5, 3),), repeat=False, value=7)
            for mode in ("Reflect", "Symmetric", "Wrap")
        ),
        L.ResizeLayer(size=6),
        L.ResizeLayer(scale=1.5, alignment="HalfPixelCentred"),
    ],
    ids=lambda layer: f"{type(layer).__name__}-{layer.mode}",
)
def test_a_file_is_right_below_and_beyond_a_limit(layer, path):
    layers = [L.SliceLayer(axis=2, stop=128), layer]
    model = L.PipelineNetwork(layers=layers, input_shape=(2, None)).initialized()
    run = exported(model, path)
    for length in *range(1, 30), 127, 128, 129, 1000:
        assert_same(model, run, noise(2, 2, length))


def test_a_length_is_divided_as_python_divides_it(path):
    class Shifted(lb.Layer):
        def lower(self, scope, x):
            return x + (x.shape[1] - 10) // (x.shape[0] + 2) + (5 - x.shape[1]) // 3

    model = Shifted(input_shape=(None,))
    run = exported(model, path)
    for length in range(1, 14):
        assert_same(model, run, noise(1, length))


@pytest.mark.parametrize(
    ("mode", "operator"),
    [("ReLU6", "Clip"), ("PReLU", "PRelu"), ("GELUTanh", "Gelu"), ("SELU", "Selu")]
    + [(mode, ACTIVATIONS[mode][0]) for mode in ACTIVATIONS],
)
def test_an_activation_is_one_operator(mode, operator, path):
    lb.save(conv(2, 1, activation=mode).initialized(input_shape=(2, 3)), path)
    assert [node.op_type for node in onnx.load(path).graph.node] == ["Conv", operator]


def test_metadata_survives(path):
    facts = {
        "name": "pets",
        "description": "Tells cats from dogs",
        "source": "a shelter",
        "licence": "CC0-1.0",
        "scores": "Logits",
        "labels": ("chat tigré", 'a "dog", or\nwolf'),
        "preprocessing": L.Preprocessing(resize=(8, 9), filter="Bicubic", mean=(0.1, 0.2, 0.3)),
    }
    lb.save(L.PipelineNetwork(layers=[L.ActivationLayer()], **facts), path)
    again = lb.load(path)
    assert {field: getattr(again, field) for field in facts} == facts
