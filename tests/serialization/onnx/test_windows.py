"""Convolution, pooling, resizing and padding in their rarer forms, against ONNX Runtime."""

import numpy as np
import pytest

import layerbook as lb
from layerbook.layers.batching import Batching
from tests.helpers.checks import assert_close, outputs
from tests.helpers.onnx_files import graph, kinds, loaded, noise, onnx, runtime

IMAGES, VOLUMES = [(1, 2, 5, 6), (3, 2, 8, 7)], [(1, 2, 4, 5, 6), (3, 2, 7, 6, 5)]


def check(model, folder, *calls):
    """The model agrees with the file, and so does the file that it is written back as."""
    network, original = loaded(model, folder), runtime(folder / "model.onnx")
    lb.save(network, folder / "again.onnx")
    for inputs in calls:
        for run in network.compile("reference"), runtime(folder / "again.onnx"):
            results = run(*inputs)
            results = results if isinstance(results, list) else outputs(results)
            for actual, expected in zip(results, original(*inputs), strict=True):
                assert_close(actual, expected, 1e-5)
    return network


def test_a_3d_u_net_keeps_its_nodes_and_its_samples_apart(tmp_path):
    model = graph(
        """(float[n, 2, d, h, w] x) => (y) {
            a = Conv<pads=[1, 1, 1, 1, 1, 1]>(x, down)
            b = MaxPool<kernel_shape=[2, 2, 2], strides=[2, 2, 2]>(a)
            c = ConvTranspose<strides=[2, 2, 2]>(b, up)
            e = Resize<mode="linear">(b, , scales)
            y = Concat<axis=1>(c, e)
        }""",
        down=noise(3, 2, 3, 3, 3),
        up=noise(3, 2, 2, 2, 2),
        scales=np.float32([1, 1, 2, 2, 2]),
    )
    network = check(model, tmp_path, *([noise(*shape)] for shape in VOLUMES))
    written = [node.op_type for node in onnx.load(tmp_path / "again.onnx").graph.node]
    assert written == ["Conv", "MaxPool", "ConvTranspose", "Resize", "Concat"]
    assert Batching.of(network, [VOLUMES[0][1:]]).is_safe


@pytest.mark.parametrize("operator", ["Conv", "ConvTranspose"])
def test_a_weight_and_a_bias_may_be_inputs(operator, tmp_path):
    text = (
        f"(float[n, 2, h, w] x, float[2, 2, 3, 2] k, float[2] b) => (y) {{y = {operator}(x, k, b)}}"
    )
    calls = ([noise(*shape), noise(2, 2, 3, 2, seed=1), noise(2)] for shape in IMAGES)
    assert not check(graph(text), tmp_path, *calls).parameters()


@pytest.mark.parametrize("order", [0, 1])
@pytest.mark.parametrize(("axes", "shapes"), [("h, w", IMAGES), ("d, h, w", VOLUMES)])
def test_max_pool_gives_its_indices(axes, shapes, order, tmp_path):
    window = [3, 2, 2][: len(shapes[0]) - 2]
    node = f"y, i = MaxPool<kernel_shape={window}, strides={window}, storage_order={order}>(x)"
    model = graph(f"(float[n, 2, {axes}] x) => (y, i) {{ {node} }}")
    check(model, tmp_path, *([noise(*shape).round()] for shape in shapes))


def test_max_unpool_takes_any_indices_and_checks_them(tmp_path):
    model = graph(
        """(float[n, 2, h, w] x, int64[n, 2, h, w] i) => (y) {
            y = MaxUnpool<kernel_shape=[2, 3], strides=[2, 2]>(x, i)
        }"""
    )
    x = noise(*IMAGES[1])
    indices = np.random.default_rng(0).permutation(4 * x.size)[: x.size].reshape(x.shape)
    network = check(model, tmp_path, [x, indices])
    with pytest.raises(lb.LayerbookError, match="indices must be whole numbers from 0 to 1439"):
        network.compile("reference")(x, -indices)


def test_col2im_has_free_sizes_and_keeps_an_infinity_in_its_place(tmp_path):
    model = graph(
        """(float[n, 12, l] x, float[n, 2, h, w] like) => (y) {
            size = Shape<start=2>(like)
            y = Col2Im<strides=[2, 1], dilations=[1, 2], pads=[1, 0, 0, 1]>(x, size, block)
        }""",
        block=[3, 2],
    )
    calls = [[noise(1, 12, 10), noise(*IMAGES[0])], [noise(3, 12, 24), noise(*IMAGES[1])]]
    calls[0][0][0, 3, 4] = np.inf
    assert kinds(check(model, tmp_path, *calls)) == ["Fold"]


def test_centre_crop_pad_does_either_to_a_free_axis(tmp_path):
    model = graph("(float[n, 2, h, w] x) => (y) {y = CenterCropPad<axes=[3, 2]>(x, s)}", s=[7, 6])
    check(model, tmp_path, *([noise(*shape)] for shape in [*IMAGES, (1, 2, 9, 10)]))


def test_deformable_convolution(tmp_path):
    model = graph(
        """(float[n, 4, h, w] x, float[n, 24, a, b] moves, float[n, 12, a, b] mask) => (y) {
            y = DeformConv<group=2, offset_group=2, strides=[2, 1], pads=[1, 0, 1, 2]>(
                x, weight, moves, bias, mask
            )
        }""",
        opset=19,
        weight=noise(6, 2, 3, 2),
        bias=noise(6),
    )
    inputs = noise(2, 4, 5, 6), 2 * noise(2, 24, 3, 7, seed=1), noise(2, 12, 3, 7, seed=2)
    assert len(check(model, tmp_path, inputs).parameters()) == 2


@pytest.mark.parametrize(("mode", "opset"), [("avg", 10), ("avg", 16), ("max", 16)])
def test_roi_align(mode, opset, tmp_path):
    model = graph(
        f"""(float[n, 2, h, w] x, float[r, 4] boxes, int64[r] images) => (y) {{
            y = RoiAlign<mode="{mode}", output_height=2, output_width=3, sampling_ratio=2,
                spatial_scale=0.5>(x, boxes, images)
        }}""",
        opset,
    )
    boxes = np.float32([[1, 2, 9.3, 12], [-6, -5, 30, 7], [3, 3, 3.5, 3.2]])
    check(model, tmp_path, [noise(*IMAGES[1]), boxes, np.array([2, 0, 2])])


def test_the_aspect_ratio_is_that_of_the_resized_axes_alone(tmp_path):
    node = 'y = Resize<axes=[3], keep_aspect_ratio_policy="not_larger">(x, , , size)'
    model = graph(f"(float[1, 2, 5, 6] x) => (y) {{ {node} }}", size=[12])
    check(model, tmp_path, [noise(*IMAGES[0])])


@pytest.mark.parametrize("dtype", ["uint8", "int32"])
def test_integers_are_resized_and_padded_exactly(dtype, tmp_path):
    model = graph(
        f"""({dtype}[n, 2, h, w] x) => (y) {{
            a = Resize(x, , scales)
            y = Pad(a, pads, fill, axes)
        }}""",
        scales=np.float32([1, 1, 2, 3]),
        pads=[1, 2, -1, 1],
        fill=np.array(np.iinfo(dtype).max, dtype),
        axes=[-1, 1],
    )
    x = np.random.default_rng(0).integers(np.iinfo(dtype).max, size=IMAGES[0], dtype=dtype)
    y = loaded(model, tmp_path).compile("reference")(x)
    np.testing.assert_array_equal(y, runtime(tmp_path / "model.onnx")(x)[0], strict=True)
