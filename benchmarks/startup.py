"""From the start of a process to its first ResNet-50 answer, beside ONNX Runtime (Linux).

python benchmarks/startup.py
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from harness import QUICK, THREADS, head, row

RUNS = 1 if QUICK else 7
IMAGE = "import numpy; x = numpy.ones((1, 3, 224, 224), 'f')\n"
OURS = IMAGE + f"import layerbook; layerbook.load('resnet50').compile('cpu', {THREADS})(x)"
OTHER_SIZE = OURS.replace("1, 3, 224, 224", "3, 3, 173, 301")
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
    with Path(folder, "stderr").open("w") as stderr:
        process = subprocess.Popen(command, env=environment, stderr=stderr)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"this failed:\n{code}\n{Path(folder, 'stderr').read_text()}")
    return time.perf_counter() - start, usage.ru_maxrss / 1000


def main():
    with tempfile.TemporaryDirectory() as folder:
        measure(EXPORT, folder, "export")
        pooling, first = measure(POOLING, folder, "pooling")[0], measure(OURS, folder, "model")[0]
        said = Path(folder, "stderr").read_text().strip()
        runs = [[measure(code, folder, "model") for code in (OURS, THEIRS)] for _ in range(RUNS)]
        kernels = set(Path(folder, "model/kernels").iterdir())
        measure(OTHER_SIZE, folder, "model")
        new = set(Path(folder, "model/kernels").iterdir()) - kernels
    head("Kernels cached", "Ours", "ONNX Runtime", "Ours ÷ theirs")
    for i, (name, digits) in enumerate([("Seconds", 2), ("Peak memory, MB", 0)]):
        ours, theirs = (statistics.median(run[side][i] for run in runs) for side in (0, 1))
        row(name, f"{ours:.{digits}f}", f"{theirs:.{digits}f}", f"{ours / theirs:.1f}")
    print(f"\nWith no kernels cached: {first:.1f} s, and {pooling:.1f} s for a lone pooling layer")
    print(f"The first run said {said!r}")
    print(f"It compiled {len(kernels)} kernels, and another input size compiled {len(new)} more")


if __name__ == "__main__":
    main()
