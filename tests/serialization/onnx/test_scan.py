"""Scan, which is unrolled."""

import pytest

import layerbook as lb
from tests.helpers.onnx_files import assert_same, graph, loaded, noise, runtime

SCAN = """(float[n, 3] start, float[n, LENGTH, 3] x) => (last, y) {
    last, y = Scan<
        num_scan_inputs=2, scan_input_axes=[1, 0], scan_input_directions=[1, 0],
        scan_output_axes=[-1], scan_output_directions=[1],
        body=step(float[n, 3] h, float[n, 3] v, float[3] c) => (float[n, 3] g, float[n, 3] out) {
            a = MatMul(h, weight) b = Sum(a, v, c) g = Tanh(b) out = Mul(g, c)
        }
    >(start, x, table)
}"""
CONSTANTS = {"weight": noise(3, 3), "table": noise(4, 3)}


def test_steps_go_either_way_along_any_axis_and_share_their_weights(tmp_path):
    network = loaded(graph(SCAN.replace("LENGTH", "4"), **CONSTANTS), tmp_path)
    assert_same(network, runtime(tmp_path / "model.onnx"), noise(2, 3), noise(2, 4, 3))
    assert [each.shape for each in network.parameters().values()] == [(3, 3)]


def test_a_free_number_of_steps_is_refused(tmp_path):
    with pytest.raises(lb.FormatError, match=r"Scan.*steps, not t; export .* fixed input size"):
        loaded(graph(SCAN.replace("LENGTH", "t"), **CONSTANTS), tmp_path)
