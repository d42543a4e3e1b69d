"""Damaged ONNX files give a model or a LayerbookError, under a memory cap."""

import random
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import layerbook as lb
from tests.cases import FLOAT_CASES as CASES
from tests.helpers.onnx_files import graph, noise, onnx

MEMORY_CAP = 4 * 2**30
NUMBERS = [0, 1, -1, 2, 3, 5, -7, 64, 2**15, 2**24, 2**31 - 1, 2**40, -(2**40), 2**63 - 1]
SHAPE_ARITHMETIC = """(float[1, 4, h, w] x) => (y, z) {
    s = Shape(x)
    n = Gather(s, zero)
    batch = Unsqueeze(n, axes)
    plane = Slice(s, two, four)
    target = Concat<axis=0>(batch, two, two, plane)
    groups = Reshape(x, target)
    back = Reshape(groups, s)
    doubled = Mul(plane, two)
    large = Resize<axes=[2, 3], mode="linear">(back, , , doubled)
    ones = ConstantOfShape<value=float[1] {1}>(window)
    y = Conv<group=2>(large, ones)
    steps = Range(zero, n, one)
    tiled = Tile(w, window)
    a, b = Split<axis=1, num_outputs=2>(x)
    z = Expand(a, bands)
}"""
BRANCHES = """(float[n, t] x, int64 i) => (y) {
    s = Shape<start=1>(x)
    short = Less(s, four)
    a = If(short) <
        then_branch = p () => (b) { b = Concat<axis=1>(x, x) },
        else_branch = q () => (b) { b = own.Leaky(x) }
    >
    pieces = SplitToSequence(a, one)
    row = SequenceAt(pieces, zero)
    low = Less(i, one)
    y = If(low) <
        then_branch = r () => (b) { b = Einsum<equation="ij,ik->ij">(row, row) },
        else_branch = u () => (b) { b = com.microsoft.QuickGelu(row) }
    >
}
<domain: "own", opset_import: ["": 18]>
Leaky<slope: float = 0.5>(x) => (y) { y = LeakyRelu<alpha: float = @slope>(x) }"""
OLD = "(float[n, 2, 3] x) => (y) { a = Add<broadcast=1, axis=1>(x, b) y = Dropout<is_test=1>(a) }"


def originals():
    whole = {"zero": 0, "one": 1, "axes": [0], "two": [2], "four": [4], "window": [2, 2, 3, 3]}
    yield graph(SHAPE_ARITHMETIC, w=noise(1, 1, 1, 2), bands=[2, 1, 1], **whole)
    branching = graph(BRANCHES, **whole)
    branching.opset_import.add(domain="own", version=1)
    yield branching
    yield graph(OLD, 6, b=noise(2))
    for case in {(type(c.architecture), c.shapes[0][1:]): c for c in CASES if c.shapes}.values():
        layer = case.layer.replace(input_shape=[shape[1:] for shape in case.shapes])
        if not isinstance(layer, lb.layers.FractionalMaxPoolingLayer):
            yield onnx.ModelProto.FromString(lb.serialization.onnx.to_bytes(layer))


def fields(message):
    """Every field that is set, at any depth."""
    for field, value in message.ListFields():
        yield message, field
        for child in (value if field.is_repeated else [value]) if field.message_type else ():
            yield from fields(child)


def changed(value, words, rng):
    if isinstance(value, bytes):  # a tensor's data, of which whole numbers matter most
        at = rng.randrange(len(value) // 8 + 1) * 8
        return (value[:at] + np.int64(rng.choice(NUMBERS)).tobytes() + value[at + 8 :])[
            : len(value)
        ]
    if isinstance(value, float):
        return rng.choice([0, -1, 1e30, float("inf"), float("nan")])
    return rng.choice(words if isinstance(value, str) else NUMBERS)


def mutated(original, rng):
    if rng.random() < 0.3:
        data = bytearray(original.SerializeToString())
        for _ in range(rng.randint(1, 3)):
            data[rng.randrange(len(data))] = rng.randrange(256)
        return data[: rng.choice([len(data), len(data), rng.randrange(len(data))])]
    from layerbook.serialization.onnx.reading.nodes import OPERATORS

    model = onnx.ModelProto.FromString(original.SerializeToString())
    tensors = ["", *(name for node in model.graph.node for name in [*node.input, *node.output])]
    for _ in range(rng.randint(1, 2)):
        message, field = rng.choice(list(fields(model)))
        value, words = (
            getattr(message, field.name),
            [*OPERATORS] if field.name == "op_type" else tensors,
        )
        try:
            if field.is_repeated and (field.message_type or rng.random() < 0.3):
                del value[rng.randrange(len(value))]
            elif field.is_repeated:
                value[rng.randrange(len(value))] = changed(value[0], words, rng)
            elif field.message_type:
                message.ClearField(field.name)
            else:
                setattr(message, field.name, changed(value, words, rng))
        except ValueError:  # too large for the field
            continue
    return model.SerializeToString()


def load_mutants(folder, count):
    import resource

    import layerbook.serialization.onnx  # noqa: F401

    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_CAP, MEMORY_CAP))
    models, path, opened = list(originals()), Path(folder) / "mutant.onnx", 0
    for seed in range(count):
        rng = random.Random(seed)
        path.write_bytes(mutated(rng.choice(models if seed % 3 else models[:3]), rng))
        try:
            opened += isinstance(lb.load(path), lb.Layer)
        except lb.LayerbookError as error:
            assert "memory" not in str(error), seed
    print(opened)


@pytest.mark.skipif(sys.platform != "linux", reason="the memory cap needs Linux")
def test_mutants(tmp_path):
    script = f"from {__name__} import load_mutants; load_mutants({str(tmp_path)!r}, 1500)"
    root = Path(__file__).parents[3]
    done = subprocess.run(
        [sys.executable, "-c", script], cwd=root, capture_output=True, text=True, timeout=300
    )
    assert done.returncode == 0, done.stderr
    assert 100 < int(done.stdout) < 1400
