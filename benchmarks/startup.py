"""From the start of a process to its first ResNet-50 answer, beside ONNX Runtime (Linux).

python benchmarks/startup.py
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time

from harness import THREADS, head, row

IMAGE = "import numpy; x = numpy.ones((1, 3, 224, 224), 'f')\n"
OURS = IMAGE + f"import layerbook; layerbook.load('resnet50').compile('cpu', {THREADS})(x)"
POOLING = IMAGE + "import layerbook; layerbook.layers.PoolingLayer()(x)"
EXPORT = "import sys, layerbook; layerbook.save(layerbook.load('resnet50'), sys.argv[1])"
THEIRS = f"""{IMAGE}
import sys, onnxruntime
options = onnxruntime.SessionOptions()
options.intra_op_num_threads = {THREADS}
session = onnxruntime.InferenceSession(sys.argv[1], options)
session.run(None, {{session.get_inputs()[0].name: x}})
"""


def measure(code, folder, cache):
    """Seconds, and peak memory in MB."""
    start = time.perf_counter()
    command = [sys.executable, "-c", code, f"{folder}/model.onnx"]
    environment = os.environ | {"LAYERBOOK_CACHE": f"{folder}/{cache}"}
    process = subprocess.Popen(command, env=environment, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"this failed:\n{code}")
    return time.perf_counter() - start, usage.ru_maxrss / 1000


def main():
    with tempfile.TemporaryDirectory() as folder:
        measure(EXPORT, folder, "export")
        first, pooling = measure(OURS, folder, "model")[0], measure(POOLING, folder, "pooling")[0]
        runs = [[measure(code, folder, "model") for code in (OURS, THEIRS)] for _ in range(7)]
    head("Kernels cached", "Ours", "ONNX Runtime", "Ours ÷ theirs")
    for i, (name, digits) in enumerate([("Seconds", 2), ("Peak memory, MB", 0)]):
        ours, theirs = (statistics.median(run[side][i] for run in runs) for side in (0, 1))
        row(name, f"{ours:.{digits}f}", f"{theirs:.{digits}f}", f"{ours / theirs:.1f}")
    print(f"\nWith no kernels cached: {first:.1f} s, and {pooling:.1f} s for a lone pooling layer")


if __name__ == "__main__":
    main()
