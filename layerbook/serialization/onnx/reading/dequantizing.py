"""Moves dequantisation from after an operator on integers to before it.

Dynamic quantisation spells a linear layer as an integer product, a cast and two multiplications.
With its operands dequantised instead, it is an ordinary layer with an ordinary weight. The nodes
that this leaves unused are dropped with all others that no output needs.
"""

from typing import Any

import onnx
from onnx import helper

from layerbook.serialization.onnx.reading.graphs import DOMAINS, Names, subgraphs

_IN_FLOATS = {"MatMulInteger": "MatMul", "ConvInteger": "Conv"}


def dequantize_first(outer: onnx.GraphProto, names: Names) -> None:
    graphs = [outer, *subgraphs(outer.node)]
    shapes = {tensor.name: list(tensor.dims) for graph in graphs for tensor in graph.initializer}
    for graph in graphs:
        if any(node.op_type in ("DequantizeLinear", *_IN_FLOATS) for node in graph.node):
            _Rewriter(graph, shapes, names).run()


class _Rewriter:
    def __init__(self, graph: onnx.GraphProto, shapes: dict[str, list[int]], names: Names) -> None:
        self._graph, self._shapes, self._names = graph, shapes, names
        self._makers = {name: node for node in graph.node for name in node.output if name}
        self._floats: dict[tuple[Any, ...], str] = {}

    def run(self) -> None:
        for node in list(self._graph.node):
            if node.domain in DOMAINS and node.op_type == "Mul" and len(node.input) == 2:
                _ = self._product(node, *node.input) or self._product(node, *node.input[::-1])
            elif node.op_type == "DequantizeLinear" and node.input:
                self._lookup(node)

    def _made_by(self, name: str, *operators: str) -> onnx.NodeProto | None:
        node = self._makers.get(name)
        is_match = node is not None and node.domain in DOMAINS and node.op_type in operators
        return node if node is not None and is_match and node.input else None

    def _lookup(self, node: onnx.NodeProto) -> None:
        """Dequantize(Gather(table)) is Gather(Dequantize(table)) if there is one scale for all."""
        gather, grid = self._made_by(node.input[0], "Gather"), node.input[1:]
        if gather is None or gather.input[0] not in self._shapes:
            return
        if any(each.name != "axis" for each in node.attribute):
            return
        if self._has_one_scale(*node.input):
            self._replace(
                node, gather, "Gather", self._dequantized(gather.input[0], *grid), *gather.input[1:]
            )

    def _product(self, node: onnx.NodeProto, sums: str, scales: str) -> bool:
        """Cast(product(a, b)) * (a's scale * b's scale), where a has one scale for all."""
        cast, both = self._made_by(sums, "Cast"), self._made_by(scales, "Mul")
        product = None if cast is None else self._made_by(cast.input[0], *_IN_FLOATS)
        if cast is None or both is None or product is None or len(product.input) != 4:
            return False
        if [each.i for each in cast.attribute if each.name == "to"] != [onnx.TensorProto.FLOAT]:
            return False
        a, b, a_zero, b_zero = product.input
        if len(both.input) != 2:
            return False
        for a_scale, b_scale in both.input, both.input[::-1]:
            second = b, b_scale, b_zero
            if self._has_one_scale(a, a_scale, a_zero) and self._suits(product.op_type, *second):
                operands = self._dequantized(a, a_scale, a_zero), self._dequantized(*second)
                self._replace(node, product, _IN_FLOATS[product.op_type], *operands)
                return True
        return False

    def _has_one_scale(self, x: str, *grid: str) -> bool:
        maker = self._made_by(x, "DynamicQuantizeLinear")
        is_dynamic = maker is not None and tuple(maker.output) == (x, *grid)
        return is_dynamic or all(self._shapes.get(name) in ([], [1]) for name in grid if name)

    def _suits(self, operator: str, weight: str, *grid: str) -> bool:
        """Whether there is one scale and zero point, or for a matrix one for each column."""
        shape = self._shapes.get(weight, [])
        by_column = all(self._shapes.get(name) in ([], [1], shape[1:]) for name in grid)
        is_matrix = operator == "MatMulInteger" and len(shape) == 2
        return (is_matrix and by_column) or self._has_one_scale(weight, *grid)

    def _dequantized(self, *inputs: str) -> str:
        """By ONNX Runtime's own operator, which takes a scale for each column in any opset."""
        if inputs not in self._floats:
            name = self._names.new(str(inputs[0]).removesuffix("_quantized"))
            node = helper.make_node("DequantizeLinear", inputs, [name], domain="com.microsoft")
            self._graph.node.append(node)
            self._floats[inputs] = name
            self._lookup(self._graph.node[-1])
        return self._floats[inputs]

    def _replace(
        self, node: onnx.NodeProto, like: onnx.NodeProto, operator: str, *inputs: str
    ) -> None:
        """Make a node a copy of another, on new inputs. It keeps only its outputs."""
        outputs = list(node.output)
        node.CopyFrom(like)
        node.op_type, node.input[:], node.output[:] = operator, inputs, outputs
        if isinstance(like.name, str):
            node.name = like.name.removesuffix("_quant")
