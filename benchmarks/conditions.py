"""Away from plain inference: in Double, in training, with AVX2 only and on a busy machine (Linux).

    python benchmarks/conditions.py [double] [training] [contention] [avx2]

The model is ResNet-18 at 224 x 224. PyTorch gets the quicker of its two layouts. Each ratio is our
speed divided by the yardstick's, so higher is better. Beside a busy process on every core, a fair
share is 0.5.
"""

import ctypes
import os
import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import cache, reduce
from unittest import mock

import numpy as np
import peers
from harness import QUICK, THREADS, Contest, fastest, head, new_process, row

import layerbook as lb
from layerbook.engines.cpu import target

MODEL, SIDE = "resnet18", 64 if QUICK else 224
AVX2 = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx2,+fma"}
CHAINS, TURNS = 12, 4_000_000  # enough sums at once to hide an FMA's latency, in 16 registers


def images(batch, dtype=np.float32):
    return np.random.default_rng(0).standard_normal((batch, 3, SIDE, SIDE), dtype)


def _pytorch(x, training, make):
    torch = peers.pytorch(gradients=training)

    def in_layout(layout):
        tensor = torch.from_numpy(x).contiguous(memory_format=layout)
        model = peers.timm_model(MODEL).to(tensor.dtype, memory_format=layout)
        return make(torch, model.train(training), tensor)

    return fastest(in_layout, [torch.contiguous_format, torch.channels_last])


def our_double(batch):
    run, x = lb.load(MODEL).compile("cpu", THREADS, "Double"), images(batch, np.float64)
    return lambda: run(x)


def pytorch_double(batch):
    return _pytorch(images(batch, np.float64), False, lambda _, model, x: lambda: model(x).numpy())


def our_gradients(batch):
    run, x = lb.load(MODEL).compile("cpu", THREADS), images(batch)

    def step():
        y, backward = run.vjp(x, training=True)
        backward(y)
        return y

    return step


def pytorch_gradients(batch):
    def make(torch, model, x):
        wanted = [x.requires_grad_(), *model.parameters()]  # vjp gives the input's gradient too

        def step():
            y = model(x)
            torch.autograd.grad(y, wanted, y.detach())
            return y.detach().numpy()

        return step

    return _pytorch(images(batch), True, make)


def _beside_pytorch(title, batch, ours, theirs, tolerance=None):
    times, answers = Contest(rounds=5).run({"ours": ours, "PyTorch": theirs}, batch)
    if tolerance:
        peers.check_agreement(answers, tolerance)
    own, other = times["ours"] * 1e3, times["PyTorch"] * 1e3
    row(
        f"{title}, batch {batch}", f"{own:.0f} ms", f"PyTorch, {other:.0f} ms", f"{other / own:.2f}"
    )


def double():
    for batch in (1, 16):
        _beside_pytorch("Double", batch, our_double, pytorch_double, 1e-9)


def training():
    _beside_pytorch("Forward and backward", 16, our_gradients, pytorch_gradients, 1e-3)


@cache
def _inference(threads):
    run, x = lb.load(MODEL).compile("cpu", threads), images(1)
    return lambda: run(x)


def _throughput(seconds, threads):
    """Images a second over the whole time, since a median would hide stalls."""
    run, calls, start = _inference(threads), 0, time.perf_counter()
    while (elapsed := time.perf_counter() - start) < seconds:
        run()
        calls += 1
    return calls / elapsed


def _keep_busy(seconds, core):
    os.sched_setaffinity(0, {core})
    stop = time.perf_counter() + seconds
    while time.perf_counter() < stop:
        pass
    return 0


def contention():
    first, second = ((new_process(), _throughput, THREADS) for _ in range(2))
    busy = [(new_process(), _keep_busy, core) for core in os.sched_getaffinity(0)]
    scenes = {
        "Alone": [first],
        f"{4 * THREADS} threads asked for": [(new_process(), _throughput, 4 * THREADS)],
        "Beside a busy process on every core": [first, *busy],
        "Two processes side by side, together": [first, second],
    }
    rounds, seconds = (1, 0.1) if QUICK else (5, 1)
    rates = {title: [] for title in scenes}
    for _ in range(1 + rounds):  # the first starts the processes and plans the network
        for title, jobs in scenes.items():
            running = [process.submit(job, seconds, how) for process, job, how in jobs]
            rates[title].append(sum(job.result() for job in running))
    rates = {title: statistics.median(each[1:]) for title, each in rates.items()}
    alone = rates.pop("Alone")
    for title, rate in rates.items():
        row(title, f"{rate:.0f} images/s", f"alone, {alone:.0f} images/s", f"{rate / alone:.2f}")


def our_product(rows, depth, columns):
    assert target.VECTOR_BYTES == 32
    layer = lb.layers.FullyConnectedLayer(outputs=columns, bias=False).initialized(0, (depth,))
    run = layer.compile("cpu", THREADS)
    x = np.random.default_rng(0).standard_normal((rows, depth), np.float32)
    return lambda: run(x) is None


def fma_loop(*_):
    """Nothing but 256-bit FMAs on registers, on every thread. It shares no code with the engine."""
    from llvmlite import binding, ir

    vector, count = ir.VectorType(ir.FloatType(), 8), ir.IntType(64)
    module = ir.Module()
    fma = ir.Function(module, ir.FunctionType(vector, [vector] * 3), "llvm.fma.v8f32")
    function = ir.Function(module, ir.FunctionType(vector.element, []), "spin")
    entry, loop, end = (function.append_basic_block() for _ in range(3))
    (code := ir.IRBuilder(entry)).branch(loop)
    code.position_at_end(loop)
    turn, sums = code.phi(count), [code.phi(vector) for _ in range(CHAINS)]
    results = [code.call(fma, [vector(0.5), vector(0.25), each]) for each in sums]
    turn.add_incoming(count(1), entry)
    turn.add_incoming(code.add(turn, count(1)), loop)
    for i, (each, result) in enumerate(zip(sums, results)):
        each.add_incoming(vector(float(i)), entry)
        each.add_incoming(result, loop)
    code.cbranch(code.icmp_signed("<", turn, count(TURNS)), loop, end)
    code.position_at_end(end)
    # Every lane of every sum goes into the result, so that the compiler can drop none.
    lanes = [code.extract_element(each, count(i)) for each in results for i in range(8)]
    code.ret(reduce(code.fadd, lanes))

    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    machine = binding.Target.from_default_triple().create_target_machine("haswell")
    engine = binding.create_mcjit_compiler(binding.parse_assembly(str(module)), machine)
    engine.finalize_object()
    pool, prototype = ThreadPoolExecutor(THREADS), ctypes.CFUNCTYPE(ctypes.c_float)

    def spin(_):
        return prototype(engine.get_function_address("spin"))()

    return lambda: list(pool.map(spin, range(THREADS)))


def avx2():
    contest = Contest(rounds=5, duration=0.2)
    with mock.patch.dict(os.environ, AVX2):
        for sizes in [(768, 256, 512), (1024, 1024, 1024)]:
            times, _ = contest.run({"ours": our_product, "peak": fma_loop}, *sizes)
            own = 2 * np.prod(sizes) / times["ours"] / 1e9
            peak = 2 * 8 * CHAINS * TURNS * THREADS / times["peak"] / 1e9
            title = f"AVX2 only, a {'x'.join(map(str, sizes))} matrix product"
            row(title, f"{own:.0f} GFLOP/s", f"peak, {peak:.0f} GFLOP/s", f"{own / peak:.2f}")


def main():
    # As many cores as threads: contention needs none to be spare.
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:THREADS])
    print(f"{target.describe()}; {THREADS} threads\n")
    head("Condition", "Ours", "Yardstick", "Ratio")
    for part in [double, training, contention, *([avx2] if target.AVX2 else [])]:
        if part.__name__ in sys.argv[1:] or not sys.argv[1:]:
            part()


if __name__ == "__main__":
    main()
