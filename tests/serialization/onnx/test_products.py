"""Einsum, and products of integers."""

import numpy as np
import pytest

import layerbook as lb
from tests.helpers.checks import assert_close
from tests.helpers.onnx_files import assert_as_runtime, graph, kinds, loaded, noise

EQUATIONS = {
    "bij,bjk->bik": "2 3 4, 2 4 5",
    "bqhd, bkhd -> bhqk": "2 3 4 5, 2 6 4 5",
    "...ij,...jk": "2 1 3 4, 5 4 2",
    "b...c,cd->d...b": "2 3 4 5, 5 6",
    "ba": "2 3",
    "aB,Bc": "2 3, 3 4",
    "ii": "3 3",
    "...ii->...i": "2 3 3",
    "iji,ki->jk": "3 2 3, 4 3",
    "iii->i": "3 3 3",
    "i,i": "3, 3",
    "i,j->ji": "2, 3",
    "ij,ij->ij": "2 3, 2 3",
    "ijk,jl->": "2 3 4, 3 5",
    "ij,jk->ik": "2 1, 3 4",
    ",i->i": ", 3",
    "bi,oij,bj->bo": "2 3, 4 3 5, 2 5",
    "ij,kl,jk,li": "2 3, 4 5, 3 4, 5 2",
    "bhwc,hkc->bhwk": "2 3 4 5, 3 6 5",
    "abcd,dcef->abfe": "2 3 4 5, 5 4 2 3",
}


@pytest.mark.parametrize("kind", ["free", "constant", "whole"])
@pytest.mark.parametrize("equation", EQUATIONS)
def test_einsum(equation, kind, tmp_path):
    """Every length but 1 is free; or all operands but the first are constants; or are integers."""
    shapes = [[int(n) for n in each.split()] for each in EQUATIONS[equation].split(",")]
    arrays = {f"x{i}": noise(*shape, seed=i) for i, shape in enumerate(shapes)}
    if kind == "whole":
        arrays = {name: np.array(x * 9, np.int32) for name, x in arrays.items()}
    given = [*arrays][:1] if kind == "constant" else [*arrays]

    def declared(name):
        lengths = [f"n{n}" if kind == "free" and n > 1 else str(n) for n in arrays[name].shape]
        shape = f"[{', '.join(lengths)}]" if lengths else ""
        return f"{'int32' if kind == 'whole' else 'float'}{shape} {name}"

    node = f'y = Einsum<equation="{equation}">({", ".join(arrays)})'
    constants = {name: x for name, x in arrays.items() if name not in given}
    model = graph(f"({', '.join(map(declared, given))}) => (y) {{ {node} }}", **constants)
    y = loaded(model, tmp_path).compile("reference")(*(arrays[name] for name in given))
    expected = np.asarray(np.einsum(equation.replace(" ", ""), *arrays.values()))
    assert_close(y, expected, 1e-5)


@pytest.mark.parametrize("node", ['"bti,oi->bto">(x, w)', '"oi,...i->...o">(w, x)'])
def test_einsum_with_a_weight_is_a_fully_connected_layer(node, tmp_path):
    model = graph(f"(float[n, t, 4] x) => (y) {{ y = Einsum<equation={node} }}", w=noise(5, 4))
    assert kinds(assert_as_runtime(model, tmp_path, noise(2, 3, 4))) == ["FullyConnected"]


@pytest.mark.parametrize("equation", ["ij,jk", "ijk", "i", "ij->k", "ij->ii", "i..j", "ii"])
def test_equations_that_do_not_fit(equation, tmp_path):
    model = graph(f'(float[2, 3] x) => (y) {{ y = Einsum<equation="{equation}">(x) }}')
    with pytest.raises(lb.FormatError, match="Einsum"):
        loaded(model, tmp_path)


def test_products_of_integers_are_exact(tmp_path):
    x, w = np.array([[2**55 + 1, -3, 5], [7, 1, 0]]), np.array([[3, -1], [2, 9], [1, 1]])
    nodes = "y = MatMul(x, w) z = Gemm<alpha=2.0, beta=-3.0, transB=1>(x, v, c)"
    model = graph(f"(int64[n, 3] x) => (y, z) {{ {nodes} }}", w=w, v=w.T, c=[1, 2])
    y, z = loaded(model, tmp_path).compile("reference")(x)
    assert y.tolist() == (x @ w).tolist() and z.tolist() == (2 * x @ w - [3, 6]).tolist()
