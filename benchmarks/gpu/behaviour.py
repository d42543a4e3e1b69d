"""What cuDNN does where its documents are silent, printed, and saved with the inputs.

    python benchmarks/gpu/behaviour.py OUT.npz

The engine depends on none of these answers, since it compares each call with its own kernels. They
explain what it skips, and can hold the tests' stand-in to the real library.
"""

import sys
from importlib.metadata import distributions
from math import inf, nan

import numpy as np

from layerbook import DeviceError
from layerbook.engines.buffers import Buffer, channels_last
from layerbook.engines.gpu.calls import CudnnCalls, Pooling
from layerbook.engines.gpu.probe import cuda_runtime, cudnn_handles
from layerbook.engines.reference import evaluate
from layerbook.ops.graph import constant
from layerbook.ops.linear import Convolution
from layerbook.ops.windows import Sliding

MAX, AVERAGE, DETERMINISTIC_MAX = 0, 1, 3


def call(runtime, make, inputs, shape, last=False, tf32=False):
    """The output of the one cuDNN call `make(calls, inputs, out)`, on NumPy arrays."""
    order, dtype = channels_last(4) if last else [0, 1, 2, 3], inputs[0].dtype
    arrays = [*inputs, np.zeros(shape, dtype)]
    *given, out = buffers = [Buffer.new(x.shape, dtype, order) for x in arrays]
    with runtime.active():
        step = make(CudnnCalls(cudnn_handles(runtime), dtype, last, tf32), given, out)
        places = {x.block: (runtime.empty(x.shape, x.dtype), 0) for x in step.buffers}
        for x, array in zip(buffers, arrays):
            places[x.block] = runtime.to_device(array.transpose(order)), 0
        step.bound(runtime, places)()
        return places[out.block][0].get().transpose(np.argsort(order))


def pool(runtime, mode, x, window, stride, last=False, scale=None):
    """y or, given a factor for the y that the backward pass is shown, dx for dy = 1, 2, 3..."""
    axes = [Sliding.fit(n, min(window, n), stride) for n in x.shape[2:]]

    def run(backward, inputs, shape):
        pooling = Pooling(mode, backward, axes)
        return call(runtime, lambda calls, *rest: calls.pool(pooling, *rest), inputs, shape, last)

    y = run(False, [x], (*x.shape[:2], *(axis.count for axis in axes)))
    dy = np.arange(1, y.size + 1, dtype=x.dtype).reshape(y.shape)
    return y if scale is None else run(True, [dy, x, y * scale], x.shape)


def convolution_error(runtime, x, weight, tf32):
    op = Convolution((Sliding.fit(x.shape[2], 3, 1),) * 2)
    (exact,) = evaluate([op(constant(np.float64(x)), constant(np.float64(weight)))], {})

    def make(calls, inputs, out):
        return calls.convolve(op, 1, inputs, out)

    y = call(runtime, make, [x, weight], exact.shape, tf32 or x.dtype == np.float16, tf32)
    return np.abs(y - exact).max() / np.abs(exact).max()


def fused(runtime, x, bias, alpha):
    """relu(alpha * (the sum of x's 8 channels) + bias), by the fused call, for each row of x."""
    op, weight = Convolution((Sliding(1, 1, 1),) * 2), np.ones((8, 8, 1, 1), x.dtype)

    def make(calls, inputs, out):
        return calls.convolve(op, 1, inputs[:2], out, alpha, bias=inputs[2], relu=True)

    return call(runtime, make, [x, weight, np.full((1, 8, 1, 1), bias, x.dtype)], x.shape, True)[
        :, 0
    ]


def fused_questions():
    """Each one's name, its input, and the rest of the arguments for `fused`."""
    for dtype in "float16", "float32":
        x = np.array([nan, inf, -inf, 1], dtype).repeat(8).reshape(4, 8, 1, 1)
        yield f"fused ReLU of NaN, inf, -inf and 8, {dtype}", x, (0, 1)
    large = np.full((1, 8, 1, 1), 1e4, np.float16)
    yield "fused 80000 - 60000 in half", large, (-6e4, 1)
    yield "fused 80000 / 4 in half", large, (0, 0.25)


def questions(side):
    """Each one's name, its input, and the arguments for `pool`."""
    ties = np.ones((1, 2, 3, 3), np.float32)
    special = np.float32([[[[1, nan, nan, 3, -inf, -inf], [2, 0, 1, nan, -inf, -inf]]]])
    for mode in MAX, DETERMINISTIC_MAX:
        for last in False, True:
            name = f"mode {mode}, {'NHWC' if last else 'NCHW'}"
            yield f"dx of overlapping ties, {name}", ties, (mode, ties, 2, 1, last, 1)
            yield f"y of NaN and -inf, {name}", special, (mode, special, 2, 2, last)
            yield f"dx of NaN and -inf, {name}", special, (mode, special, 2, 2, last, 1)
        yield f"dx with y doubled, mode {mode}", ties, (mode, ties, 2, 1, False, 2)
    many, plane = np.ones((65536, 1, 2, 2), np.float32), np.full((1, 1, side, side), 0.1, "f")
    yield "y of batch 65536", many, (AVERAGE, many, 2, 2)
    yield f"mean of {side} x {side} cells of 0.1", plane, (AVERAGE, plane, side, 1)


def main(path, side=2000):
    import torch  # first, so that any cuDNN of its own is already loaded, as for many users

    runtime, saved = cuda_runtime(), {}
    print(f"{runtime.describe()}, {cudnn_handles(runtime).cudnn}, PyTorch {torch.__version__}")
    print(*(f"cuda-pathfinder {found.version}" for found in distributions(name="cuda-pathfinder")))

    def ask(name, x, function, *arguments):
        try:
            saved[name], saved[f"input for {name}"] = function(runtime, *arguments), x
            print(f"{name}: {np.ravel(saved[name])[:18].tolist()}")
        except DeviceError as error:
            print(f"{name}: {error}")

    for name, x, arguments in questions(side):
        ask(name, x, pool, *arguments)
    for name, x, arguments in fused_questions():
        ask(name, x, fused, x, *arguments)
    rng = np.random.default_rng(0)
    images, weight = rng.normal(size=(2, 64, 10, 10)), rng.normal(size=(64, 64, 3, 3))
    for dtype, tf32 in (
        ("float32", False),
        ("float32", True),
        ("float64", False),
        ("float16", False),
    ):
        x, name = images.astype(dtype), f"convolution error, {dtype}{' as TF32' * tf32}"
        ask(name, x, convolution_error, x, weight.astype(dtype), tf32)
    np.savez_compressed(path, **saved)


if __name__ == "__main__":
    main(*sys.argv[1:])
