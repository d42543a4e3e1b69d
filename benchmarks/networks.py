"""Whole networks beside ONNX Runtime, OpenVINO, ncnn and PyTorch, in float32.

A model is a zoo name, an ONNX file, or the name of any timm architecture, which gets seeded random
weights and reaches us as ONNX. The peers run timm's own network, exported where they need that.

Each ratio is the peer's time divided by ours, so above 1 we are faster. "From ONNX" is the ratio to
the fastest peer when we load the file that the peers ran. "Difference" is the largest distance of
our logits, loaded either way, from the Double reference engine's on the first image.
"""

import argparse
import shutil
import subprocess
import tempfile
import warnings
from pathlib import Path
from typing import NamedTuple

import numpy as np
import peers
from harness import THREADS, Contest, fastest, head, row

import layerbook as lb
from layerbook.engines.cpu import target
from layerbook.models import files

# Each with its image's side: dense connections, grouped and 1x7 convolutions, odd band counts.
OTHERS = {
    "densenet121": 192,
    "resnext50_32x4d": 160,
    "inception_v3": 299,
    "regnety_004": 256,
    "rexnet_100": 200,
    "convnext_atto": 288,
}


class Case(NamedTuple):
    name: str
    side: int
    batch: int
    folder: Path

    @property
    def is_file(self):
        return self.name.endswith(".onnx")

    @property
    def onnx(self):
        exported = self.folder / f"{self.name}-{self.side}-{self.batch}.onnx"
        return self.name if self.is_file else str(exported)

    @property
    def source(self):
        return self.name if self.name in files() else self.onnx

    def images(self):
        shape = self.batch, 3, self.side, self.side
        return np.random.default_rng(0).standard_normal(shape, np.float32)


def torch_model(case):
    import timm
    import torch

    if case.name in files():
        return peers.timm_model(case.name)
    torch.manual_seed(0)
    model = timm.create_model(case.name)
    with torch.no_grad():
        # Fresh biases and some scales are zero, which would hide whole branches from the checks.
        for parameter in model.parameters():
            if parameter.ndim == 1:
                parameter += 0.1 * torch.randn_like(parameter)
        torch.optim.swa_utils.update_bn([torch.randn(4, 3, case.side, case.side)], model)
    return model.eval()


def export(case):
    if not Path(case.onnx).exists():
        torch, partial = peers.pytorch(), Path(case.onnx + ".part")
        with warnings.catch_warnings(action="ignore"):
            example = (torch.from_numpy(case.images()),)
            torch.onnx.export(torch_model(case), example, partial, dynamo=False)
        partial.rename(case.onnx)


def _convert_for_ncnn(case, description, weights):
    import pnnx

    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder, "model.onnx" if case.is_file else "model.pt")
        if case.is_file:
            shutil.copy(case.onnx, source)
        else:
            torch = peers.pytorch()
            with warnings.catch_warnings(action="ignore"):
                example = torch.from_numpy(case.images()[:1])
                torch.jit.trace(torch_model(case), example, check_trace=False).save(source)
        command = [pnnx.EXEC_PATH, source, f"inputshape=[1,3,{case.side},{case.side}]", "fp16=0"]
        subprocess.run(command, cwd=folder, capture_output=True, check=True)
        shutil.move(Path(folder, "model.ncnn.bin"), weights)
        shutil.move(Path(folder, "model.ncnn.param"), description)


def ours(case):
    run, x = lb.load(case.source).compile("cpu", THREADS), case.images()
    return lambda: run(x)


def ours_from_onnx(case):
    return ours(case._replace(name=case.onnx))


def onnx_runtime(case):
    return peers.onnx_runtime(case.onnx, case.images())


def open_vino(case):
    return peers.open_vino(case.onnx, case.images())


def ncnn(case):
    stem = f"{Path(case.name).stem}-{case.side}"
    description, weights = case.folder / f"{stem}.param", case.folder / f"{stem}.bin"
    if case.is_file or not description.exists():  # a file may have changed since the last run
        _convert_for_ncnn(case, description, weights)
    run, x = peers.ncnn(description.read_text(), str(weights)), case.images()
    return lambda: np.stack([run(image).ravel() for image in x])


def pytorch(case):
    torch, model = peers.pytorch(), torch_model(case)

    def make(layout):
        model.to(memory_format=layout)
        x = torch.from_numpy(case.images()).contiguous(memory_format=layout)
        return torch.inference_mode()(lambda: model(x).numpy())

    return fastest(make, [torch.channels_last, torch.contiguous_format])


PEERS = {"ONNX Runtime": onnx_runtime, "OpenVINO": open_vino, "ncnn": ncnn, "PyTorch": pytorch}


def exact_logits(case):
    export(case := case._replace(batch=1))
    return lb.load(case.source).compile("reference", precision="Double")(case.images())[0]


def compare(contest, case, names, exact):
    export(case)
    own = {"ours": ours} | ({"from ONNX": ours_from_onnx} if case.name in files() else {})
    others = {name: PEERS[name] for name in names if not (case.is_file and name == "PyTorch")}
    times, answers = contest.run(own | others, case, optional=others)
    peers.check_agreement(answers, 1e-3)
    best = min((times[name] for name in others if name in times), default=None)

    def ratio(theirs, ours):
        return f"{theirs / ours:.2f}" if theirs else ""

    row(
        Path(case.name).stem,
        case.side,
        case.batch,
        f"{times['ours'] * 1e3:.2f}",
        *(ratio(times.get(name), times["ours"]) for name in names),
        ratio(best, times["ours"]),
        ratio(best, times.get("from ONNX", times["ours"])),
        f"{np.max([np.abs(answers[name][0] - exact) for name in own]):.1e}",
    )


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "models", nargs="*", help="by default, the zoo's classic convolutional ones"
    )
    parser.add_argument("--others", action="store_true", help=f"run {', '.join(OTHERS)}")
    parser.add_argument("--side", type=int, help="of the images; by default 224, but for --others")
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 16])
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=list(PEERS))
    parser.add_argument("--keep", metavar="FOLDER", help="keep the exports there, and reuse them")
    parser.add_argument("--rounds", type=int, default=9)
    arguments = parser.parse_args()
    contest = Contest(arguments.rounds)
    sides = dict.fromkeys(arguments.models, 224) | (OTHERS if arguments.others else {})

    print(f"{target.describe()}; {THREADS} threads\n")
    ratios = *arguments.peers, "Fastest peer", "From ONNX"
    head("Model", "Side", "Batch", "Ours, ms", *ratios, "Difference")
    for name, side in (sides or dict.fromkeys(peers.CONVOLUTIONAL, 224)).items():
        with tempfile.TemporaryDirectory() as temporary:
            folder = Path(arguments.keep or temporary)
            folder.mkdir(parents=True, exist_ok=True)
            case = Case(name, arguments.side or side, 1, folder)
            exact = exact_logits(case)
            for batch in arguments.batches:
                compare(contest, case._replace(batch=batch), arguments.peers, exact)


if __name__ == "__main__":
    main()
