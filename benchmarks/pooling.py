"""Pooling alone beside ONNX Runtime, OpenVINO, ncnn and PyTorch: float32, NCHW NumPy in and out.

    python benchmarks/pooling.py [WORD ...]

The tables are windows, reducers, backward and overhead. A row is timed if one of the words is in
its table, layer and shape, written as "windows max 3x3/2 pad 1 1x64x112x112". Each peer tries its
settings on each row and keeps the quickest. A ratio to a peer is its time divided by ours.
"""

import math
import statistics
import sys
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import peers
from harness import QUICK, THREADS, Contest, fastest, head, row

from layerbook.engines.cpu import target
from layerbook.layers import BandReducerLayer, PoolingLayer

EITHER = (False, True)


class Case(NamedTuple):
    mode: str
    shape: tuple[int, ...]
    window: int | None = None  # None for a band reducer
    stride: int = 1
    padding: int = 0
    ceil: bool = False

    @property
    def axes(self):
        return len(self.shape) - 2

    @property
    def threads(self):
        """What a peer may choose from: on a small input, one thread can be quicker."""
        return {1, THREADS} if math.prod(self.shape) < 1 << 19 else {THREADS}

    def cells(self):
        name = self.mode.lower()
        if self.window:
            name += f" {'x'.join([str(self.window)] * self.axes)}/{self.stride}"
            name += f" pad {self.padding}" * bool(self.padding) + " ceil" * self.ceil
        return name, "x".join(map(str, self.shape))

    def compiled(self):
        fields = {k: v for k, v in self._asdict().items() if k != "shape"}
        layer = PoolingLayer(**fields) if self.window else BandReducerLayer(mode=self.mode)
        return layer.compile("cpu", THREADS)


def both_modes(*placements):
    return [Case(mode, *placement) for placement in placements for mode in ("Max", "Avg")]


# Shape, window, stride, padding, ceil. No average counts its padding.
WINDOWS = both_modes(
    ((1, 16, 28, 28), 2, 2),
    ((1, 16, 28, 28), 3, 1, 1),
    ((1, 64, 112, 112), 3, 2, 1),
    ((1, 96, 55, 55), 3, 2),
    ((8, 64, 56, 56), 3, 2, 0, True),
    ((4, 35, 37, 53), 3, 1, 1),
    ((1, 512, 13, 13), 5, 1, 2),
    ((16, 512, 14, 14), 2, 2),
    ((8, 832, 7, 7), 3, 1, 1),
    ((8, 64, 4001), 3, 2),
    ((32, 64, 112, 112), 2, 2),
    ((32, 64, 112, 112), 3, 2, 1),
)
REDUCERS = both_modes(
    ((32, 64, 56, 56),), ((32, 64, 112, 112),), ((64, 2048, 7, 7),), ((256, 2048, 7, 7),)
)
BACKWARD = both_modes(
    ((1, 16, 28, 28), 2, 2),
    ((1, 64, 112, 112), 3, 2, 1),
    ((4, 35, 37, 53), 3, 1, 1),
    ((16, 512, 14, 14), 2, 2),
    ((32, 64, 112, 112), 3, 2, 1),
)
TINY = [Case("Max", (1, 1, 2, 2), 2, 2)]


@lru_cache(2)
def values(shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def ours(case):
    run, x = case.compiled(), values(case.shape)
    return lambda: run(x)


def _onnx(case):
    from onnx import TensorProto, helper

    node = helper.make_node(
        {"Max": "MaxPool", "Avg": "AveragePool"}[case.mode],
        ["x"],
        ["y"],
        kernel_shape=[case.window] * case.axes,
        strides=[case.stride] * case.axes,
        pads=[case.padding] * 2 * case.axes,
        ceil_mode=case.ceil,
    )
    x = helper.make_tensor_value_info("x", TensorProto.FLOAT, case.shape)
    y = helper.make_tensor_value_info("y", TensorProto.FLOAT, None)
    graph = helper.make_graph([node], "pooling", [x], [y])
    # From opset 19, ONNX Runtime averages with a plain loop in place of its vector kernels.
    opsets = [helper.make_opsetid("", 17)]
    return helper.make_model_gen_version(graph, opset_imports=opsets).SerializeToString()


def onnx_runtime(case):
    model, x = _onnx(case), values(case.shape)
    return fastest(lambda *how: peers.onnx_runtime(model, x, *how), case.threads, EITHER, EITHER)


def open_vino(case):
    model, x = _onnx(case), values(case.shape)
    return fastest(lambda threads: peers.open_vino(model, x, threads), case.threads)


def ncnn(case):
    """The batch goes in as more bands, and a 1-D plane as one row, so that one call does all."""
    x = values(case.shape).reshape(math.prod(case.shape[:2]), -1, case.shape[-1])
    down = case if case.axes == 2 else case._replace(window=1, stride=1, padding=0)
    description = f"""7767517
        2 2
        Input input 0 1 in0
        Pooling pooling 1 1 in0 out0 0={int(case.mode == "Avg")} 5={int(not case.ceil)} \
            1={case.window} 2={case.stride} 3={case.padding} \
            11={down.window} 12={down.stride} 13={down.padding}
    """

    def make(threads, packed):
        run = peers.ncnn(description, None, threads, packed)
        shape = (*case.shape[:2], *run(x).shape[-case.axes :])
        return lambda: run(x).reshape(shape)

    return fastest(make, case.threads, EITHER)


def _pytorch(case, gradients, make):
    """Channels-last kernels can win even with the copies into that layout and out of it."""

    def with_settings(threads, last):
        torch = peers.pytorch(threads, gradients)
        pool = getattr(torch.nn.functional, f"{case.mode.lower()}_pool{case.axes}d")
        options = {"stride": case.stride, "padding": case.padding, "ceil_mode": case.ceil}
        if case.mode == "Avg":
            options["count_include_pad"] = False
        layout = torch.channels_last if last else torch.contiguous_format
        return make(
            torch,
            lambda x: torch.from_numpy(x).contiguous(memory_format=layout),
            lambda x: pool(x, case.window, **options),
        )

    return fastest(with_settings, case.threads, EITHER[: case.axes])


def pytorch(case):
    def make(torch, tensor, pool):
        x = values(case.shape)
        return lambda: pool(tensor(x)).contiguous().numpy()

    return _pytorch(case, False, make)


def our_backward(case):
    y, backward = case.compiled().vjp(values(case.shape))
    dy = values(y.shape, 1)
    return lambda: backward(dy).inputs[0]


def pytorch_backward(case):
    def make(torch, tensor, pool):
        y = pool(x := tensor(values(case.shape)).requires_grad_())
        dy, grad = values(tuple(y.shape), 1), torch.autograd.grad
        return lambda: grad(y, x, tensor(dy), retain_graph=True)[0].contiguous().numpy()

    return _pytorch(case, True, make)


def numba_reader(case):
    import numba

    @numba.njit(parallel=True, fastmath=True)
    def read(parts):
        sums = np.empty(len(parts), np.float32)
        for i in numba.prange(len(parts)):
            part, total = parts[i], np.float32(0)
            for j in range(len(part)):
                total += part[j]
            sums[i] = total
        return sums

    numba.set_num_threads(min(THREADS, numba.config.NUMBA_NUM_THREADS))
    parts = values(case.shape).reshape(64, -1)
    return lambda: read(parts)


def pytorch_reader(case):
    """A sum is one stream a thread, and a product with a vector is several."""
    torch = peers.pytorch()
    x, ones = torch.from_numpy(values(case.shape)).view(-1, 4096), torch.ones(4096)
    return fastest(lambda read: lambda: read().numpy(), [x.sum, lambda: x @ ones])


def _race(contest, cases, own, others):
    head("Layer", "Input", "Ours, µs", "Fastest peer", "Its µs", "Ratio")
    ratios = []
    for case in cases:
        times, answers = contest.run({"ours": own, **others}, case)
        peers.check_agreement(answers, 1e-5)
        peer = min(others, key=times.get)
        ratios.append(times[peer] / times["ours"])
        own_time, their_time = (f"{times[name] * 1e6:,.1f}" for name in ("ours", peer))
        row(*case.cells(), own_time, peer, their_time, f"{ratios[-1]:.2f}")
    if len(ratios) > 1:
        print(f"\nGeometric mean {statistics.geometric_mean(ratios):.2f}, least {min(ratios):.2f}")


def windows(contest, cases):
    others = {"ONNX Runtime": onnx_runtime, "OpenVINO": open_vino, "ncnn": ncnn, "PyTorch": pytorch}
    _race(contest, cases, ours, others)


def reducers(contest, cases):
    head("Layer", "Input", "Ours, µs", "Fastest reader", "Its GB/s", "Ours ÷ reading")
    readers = {"Numba": numba_reader, "PyTorch": pytorch_reader}
    for case in cases:
        times, answers = contest.run({"ours": ours, **readers}, case)
        x, reduce = values(case.shape), {"Max": np.max, "Avg": np.mean}[case.mode]
        expected = reduce(x, (2, 3), keepdims=True)
        peers.check_agreement({"ours": answers["ours"], "NumPy": expected}, 1e-5)
        reader = min(readers, key=times.get)
        own, rate = times["ours"], x.nbytes / times[reader] / 1e9
        row(*case.cells(), f"{own * 1e6:,.0f}", reader, f"{rate:.0f}", f"{own / times[reader]:.2f}")


def backward(contest, cases):
    _race(contest, cases, our_backward, {"PyTorch": pytorch_backward})


def overhead(contest, cases):
    _race(contest, cases, ours, {"ONNX Runtime": onnx_runtime})


def main():
    words, contest = sys.argv[1:] or [""], Contest(rounds=3, duration=0.06)
    print(f"{target.describe()}; {THREADS} threads")
    tables = {windows: WINDOWS, reducers: REDUCERS, backward: BACKWARD, overhead: TINY}
    for table, cases in tables.items():
        titles = {case: " ".join([table.__name__, *case.cells()]) for case in cases}
        if cases := [case for case in cases if any(word in titles[case] for word in words)]:
            print(f"\n{table.__name__.capitalize()}\n")
            table(contest, cases[:2] if QUICK and words == [""] else cases)


if __name__ == "__main__":
    main()
