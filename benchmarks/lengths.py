"""Inputs whose sizes keep changing, beside ONNX Runtime, which runs our export of the same model.

    python benchmarks/lengths.py

Each call has one sample, of a size drawn at random. After some calls that are not timed, both run
the same further ones. Planning is the time by which a size's first call exceeds its second.
"""

import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
from harness import QUICK, THREADS, head, new_process, row

import layerbook as lb
from layerbook import layers as L
from layerbook.engines.cpu import target

TURNS = 1 if QUICK else 10  # each contestant's share of the timed calls is cut into so many


def audio_network():
    """M5 (Dai et al., 2017), which classifies raw waveforms."""
    layers = []
    for bands, window, stride in (32, 80, 16), (32, 3, 1), (64, 3, 1), (64, 3, 1):
        layers += [
            L.ConvolutionLayer(bands=bands, window=window, stride=stride),
            L.BatchNormalizationLayer(),
            L.ActivationLayer(),
            L.PoolingLayer(window=4, stride=4),
        ]
    layers += [L.BandReducerLayer(mode="Avg"), L.FullyConnectedLayer(outputs=35)]
    return L.PipelineNetwork(layers=layers, input_shape=(1, None)).initialized()


def tokens(generator):
    ids = generator.integers(1000, 20_000, (1, generator.integers(8, 257)))
    return ids, np.ones_like(ids)


def waveform(generator):
    return (generator.standard_normal((1, 1, generator.integers(16_000, 160_001)), np.float32),)


def image(generator):
    return (generator.standard_normal((1, 3, *generator.integers(192, 257, 2)), np.float32),)


# The model, what draws a call's inputs, and how many calls come before the timed ones and in them.
CASES = {
    "MiniLM, 8 to 256 tokens": (lambda: lb.load("minilm"), tokens, 200, 200),
    "M5, 1 to 10 s of audio": (audio_network, waveform, 20, 200),
    "ConvNeXt-tiny, 192 to 256 pixels a side": (lambda: lb.load("convnext-tiny"), image, 10, 30),
}


def ours(model):
    return model.compile("cpu", THREADS)


def onnx_runtime(model):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = THREADS
    with tempfile.TemporaryDirectory() as folder:
        lb.save(model, path := Path(folder, "model.onnx"))
        session = onnxruntime.InferenceSession(path, options)
    names = [port.name for port in session.get_inputs()]
    return lambda *inputs: session.run(None, dict(zip(names, inputs)))[0]


def _set_up(make, case):
    """In a contestant's process. Returns the answer to the last call that is not timed."""
    global _run, _draw, _generator, _seen
    load, _draw, untimed, _ = CASES[case]
    _run, _generator, _seen = make(load()), np.random.default_rng(0), set()
    for _ in range(2 if QUICK else untimed):
        inputs = _draw(_generator)
        _seen.add(inputs[0].shape)
        answer = _run(*inputs)
    return answer


def _seconds(inputs):
    start = time.perf_counter()
    _run(*inputs)
    return time.perf_counter() - start


def _take_turn(calls):
    """For each call: its seconds, those of the same call again, and whether its size was new."""
    time.sleep(0.1)  # for the other contestant's idle threads to stop spinning
    drawn, timed = [_draw(_generator) for _ in range(calls)], []
    for inputs in drawn:
        timed.append((_seconds(inputs), inputs[0].shape not in _seen))
        _seen.add(inputs[0].shape)
    return [(first, _seconds(inputs), is_new) for inputs, (first, is_new) in zip(drawn, timed)]


def main():
    print(f"{target.describe()}; {THREADS} threads; mean milliseconds for a call\n")
    head("Model", "New sizes", "Planning one", "layerbook", "Once planned", "ONNX Runtime")
    for case, (*_, calls) in CASES.items():
        with new_process() as first, new_process() as second:
            contestants = {first: ours, second: onnx_runtime}
            answers = [p.submit(_set_up, make, case).result() for p, make in contestants.items()]
            np.testing.assert_allclose(*answers, atol=1e-3 * np.abs(answers[1]).max())
            mine, theirs = [], []
            for _ in range(TURNS):
                for process, times in (first, mine), (second, theirs):
                    times += process.submit(_take_turn, 4 if QUICK else calls // TURNS).result()
        planning = [once - again for once, again, is_new in mine if is_new]
        means = statistics.mean(planning), *np.mean(mine, 0)[:2], np.mean(theirs, 0)[0]
        row(case, f"{len(planning) / len(mine):.0%}", *(f"{each * 1e3:.2f}" for each in means))


if __name__ == "__main__":
    main()
