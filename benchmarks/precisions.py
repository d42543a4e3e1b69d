"""Float, Half and Int8, each beside the peers at that precision, with everyone's accuracy.

Photos come from a folder: the even ones calibrate int8, and the odd ones are timed and judged.
The peers run the makers' own networks, exported for the batch that is timed. OpenVINO's int8 is
from NNCF, and ONNX Runtime's from its `quantize_static`, per channel.

A ratio is the fastest peer's time divided by ours. "Error" is the 2-norm of the difference from our
Float, relative to that, and "same" is how often the best class is Float's.
"""

import argparse
import json
import statistics
import tempfile
import warnings
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import peers
from harness import QUICK, THREADS, Contest, head, new_process, row

import layerbook as lb
from layerbook.engines.cpu import target
from layerbook.inference.images import opened, preprocessed
from layerbook.models import files

TRANSFORMERS = "vit-base", "dinov2-small", "minilm"
TOKENS = {1: 32, 16: 128}  # by batch


class Case(NamedTuple):
    name: str
    batch: int
    folder: Path

    def file(self, suffix):
        return self.folder / f"{self.name}-{self.batch}{suffix}"

    def samples(self, half):
        """Each input of the model, for the photos that calibrate (0) or are judged (1)."""
        if self.name != "minilm":
            return [np.load(self.folder / f"{self.name}.npy")[half::2]]
        ids = np.random.default_rng(half).integers(1000, 30000, (32, TOKENS.get(self.batch, 128)))
        return [ids, np.ones_like(ids)]

    def batches(self, half):
        inputs = self.samples(half)
        starts = range(0, len(inputs[0]) - self.batch + 1, self.batch)
        return [[x[i : i + self.batch].copy() for x in inputs] for i in starts][
            : 2 if QUICK else None
        ]


def makers_network(name):
    if name not in TRANSFORMERS:
        return peers.timm_model(name)
    import torch
    import transformers

    kind = (
        transformers.AutoModelForImageClassification
        if name == "vit-base"
        else transformers.AutoModel
    )
    inner = kind.from_pretrained(json.loads(files()[name].read_bytes())["weights"]["repository"])

    class FirstOutput(torch.nn.Module):
        def forward(self, x, mask=None):
            if mask is None:
                return self.inner(x)[name == "dinov2-small"]
            mean = (self.inner(x, mask)[0] * mask[..., None]).sum(1)
            return torch.nn.functional.normalize(mean)

    model = FirstOutput()
    model.inner = inner
    return model.eval()


def write_files(case, photos, precisions):
    """All that the contestants load, unless it was kept from an earlier run."""
    if case.name != "minilm" and not (array := case.folder / f"{case.name}.npy").exists():
        steps = lb.load(case.name).preprocessing
        np.save(
            array, np.stack([preprocessed(opened(path, 2**26), steps, 2**26) for path in photos])
        )
    if not case.file(".onnx").exists():
        torch = peers.pytorch()
        example = tuple(map(torch.from_numpy, case.batches(0)[0]))
        with warnings.catch_warnings(action="ignore"):
            torch.onnx.export(makers_network(case.name), example, case.file(".onnx"), dynamo=False)
    if "Int8" in precisions and case.name not in TRANSFORMERS:
        if not (path := case.folder / f"{case.name}.json").exists():
            lb.save(lb.quantize(lb.load(case.name), *case.samples(0)), path)
        if not case.file(".xml").exists():
            peers.quantize_with_nncf(case.file(".onnx"), case.file(".xml"), case.batches(0))
        if not case.file(".int8.onnx").exists():
            peers.quantize_static(case.file(".onnx"), case.file(".int8.onnx"), case.batches(0))


def ours(precision, case):
    if precision == "Int8":
        return lb.load(case.folder / f"{case.name}.json").compile("cpu", THREADS)
    return lb.load(case.name).compile("cpu", THREADS, precision)


def open_vino(suffix, hint, case):
    return peers.open_vino_function(str(case.file(suffix)), hint)


def onnx_runtime(suffix, case):
    return peers.onnx_runtime_function(str(case.file(suffix)))


# OpenVINO's int8 leaves some layers in floats, in the type that it prefers on the processor.
PEERS = {
    "Float": {
        "OpenVINO": partial(open_vino, ".onnx", "f32"),
        "ONNX Runtime": partial(onnx_runtime, ".onnx"),
    },
    "Half": {"OpenVINO": partial(open_vino, ".onnx", "bf16")},
    "Int8": {
        "OpenVINO": partial(open_vino, ".xml", None),
        "ONNX Runtime": partial(onnx_runtime, ".int8.onnx"),
    },
}


def contestant(make, case):
    """Its first call gives the answers for all the photos, and later ones are what is timed."""
    run, batches, calls = make(case), case.batches(1), []

    def first_output(inputs):
        y = run(*inputs)
        return y[0] if isinstance(y, tuple) else y

    def call():
        if calls:
            return run(*batches[0])
        calls.append(None)
        return np.concatenate([np.array(first_output(inputs), np.float32) for inputs in batches])

    return call


def accuracy(answer, exact, name):
    error = f"{np.linalg.norm(answer - exact) / np.linalg.norm(exact):.0e}"
    is_classifier = name not in TRANSFORMERS[1:]
    return error + f", {(answer.argmax(1) == exact.argmax(1)).mean():.0%} same" * is_classifier


def exact_answers(case):
    return contestant(partial(ours, "Float"), case)()


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("photos", type=Path, help="a folder of 32 or more JPEG files")
    parser.add_argument("models", nargs="*", default=[*peers.CONVOLUTIONAL, *TRANSFORMERS])
    parser.add_argument("--precisions", nargs="+", choices=PEERS, default=list(PEERS))
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 16])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--keep", metavar="FOLDER", help="keep the exports there, and reuse them")
    arguments = parser.parse_args()
    contest, ratios = Contest(arguments.rounds), {}

    print(f"{target.describe()}; {THREADS} threads\n")
    head(
        "Model",
        "Batch",
        "Precision",
        "Ours, ms",
        "Fastest peer",
        "Its ms",
        "Ratio",
        "Our error",
        "Its error",
    )
    with tempfile.TemporaryDirectory() as temporary, new_process() as helper:
        (folder := Path(arguments.keep or temporary)).mkdir(parents=True, exist_ok=True)
        photos = sorted(arguments.photos.glob("*.jpg"))
        for case in (Case(n, b, folder) for n in arguments.models for b in arguments.batches):
            helper.submit(write_files, case, photos, arguments.precisions).result()
            exact = helper.submit(exact_answers, case).result()
            for precision in arguments.precisions:
                if precision == "Int8" and case.name in TRANSFORMERS:
                    continue
                makers = {"ours": partial(ours, precision)} | PEERS[precision]
                times, answers = contest.run(
                    {k: partial(contestant, m) for k, m in makers.items()}, case
                )
                peer = min(PEERS[precision], key=times.get)
                group = "transformers" if case.name in TRANSFORMERS else "convolutional"
                ratios.setdefault((precision, group), []).append(
                    ratio := times[peer] / times["ours"]
                )
                row(
                    case.name,
                    case.batch,
                    precision,
                    f"{times['ours'] * 1e3:.2f}",
                    peer,
                    f"{times[peer] * 1e3:.2f}",
                    f"{ratio:.2f}",
                    *(accuracy(answers[name], exact, case.name) for name in ("ours", peer)),
                )
    print()
    head("Precision", "Models", "Geometric mean", "Lowest")
    for key, each in ratios.items():
        row(*key, f"{statistics.geometric_mean(each):.2f}", f"{min(each):.2f}")


if __name__ == "__main__":
    main()
