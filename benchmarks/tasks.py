"""Jobs on text and on photos, beside sentence-transformers and the pipeline of transformers.

    python benchmarks/tasks.py [sentences] [boxes] [--photos FOLDER] [--rounds N]

Each time covers the job from its inputs to its output file, with the model already loaded. Ours
includes planning for every shape. The ratio is the peer's time divided by ours, in float32.
"""

import argparse
import json
import pydoc_data.topics
import re
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
from harness import QUICK, THREADS, Contest, head, row
from PIL import Image

SENTENCES, PHOTOS = (200, 2) if QUICK else (5000, 8)
PHOTO_SIZES = (640, 480), (500, 375), (640, 427), (480, 640), (500, 333), (612, 612)  # COCO's


def make_sentences(path):
    """Python's own manual, in runs of one to five sentences."""
    rng = np.random.default_rng(0)
    text = " ".join(" ".join(pydoc_data.topics.topics.values()).split())
    pool = [s for s in re.split(r"(?<=[.?!]) ", text) if re.fullmatch(r"[\w ,.;:()'\"\-]{8,}", s)]
    starts = rng.integers(0, len(pool) - 5, SENTENCES)
    runs = np.minimum(rng.geometric(0.7, SENTENCES), 5)
    path.write_text("\n".join(" ".join(pool[i : i + n]) for i, n in zip(starts, runs)), "utf-8")


def make_photos(folder, source):
    folder.mkdir()
    cat = Path(__file__).parents[1] / "examples/cat.png"
    paths = sorted(source.glob("*.jpg"))[::7] if source else [cat]
    for i in range(PHOTOS):
        photo = Image.open(paths[i % len(paths)]).convert("RGB")
        photo.resize(PHOTO_SIZES[i % len(PHOTO_SIZES)]).save(folder / f"{i}.jpg", quality=90)


def ours(name, inputs, output, work):
    import layerbook as lb

    settings = {"model": lb.load(name), "device": "cpu", "threads": THREADS, "overwrite": True}
    return lambda: lb.run(**settings, inputs=work / inputs, output=work / output).done


def sentence_transformers(batch_size, work):
    import torch
    from sentence_transformers import SentenceTransformer

    torch.set_num_threads(THREADS)
    model = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device="cpu")

    def embed():
        lines = (work / "sentences.txt").read_text("utf-8").splitlines()
        np.save(work / "peer.npy", model.encode(lines, batch_size=batch_size))

    return embed


def pipeline(work):
    import torch
    import transformers

    torch.set_num_threads(THREADS)
    detect = transformers.pipeline("object-detection", "facebook/detr-resnet-50", device="cpu")

    def find():
        paths = sorted(map(str, (work / "photos").iterdir()))
        (work / "peer.json").write_text(json.dumps(detect(paths, threshold=0.5)))

    return find


def score_difference(work):
    mine = [
        json.loads(line)["detections"] for line in (work / "ours.jsonl").read_text().splitlines()
    ]
    sides = mine, json.loads((work / "peer.json").read_text())
    a, b = ([s for found in side for s in sorted(d["score"] for d in found)] for side in sides)
    return np.abs(np.subtract(a, b)).max(initial=0)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("jobs", nargs="*", default=["sentences", "boxes"])
    parser.add_argument("--photos", type=Path, help="JPEGs to use in place of the cat")
    parser.add_argument("--rounds", type=int, default=3)
    given = parser.parse_args()
    contest = Contest(given.rounds, duration=None)
    head("Job", "layerbook, s", "Peer, s", "Ratio", "Answers differ by")
    with tempfile.TemporaryDirectory() as temporary:
        work = Path(temporary)

        def race(title, contestants, difference):
            seconds, _ = contest.run(contestants, work)
            own, peer = seconds.pop("ours"), min(seconds.values())
            row(title, f"{own:.2f}", f"{peer:.2f}", f"{peer / own:.2f}", f"{difference():.0e}")

        if "sentences" in given.jobs:
            make_sentences(work / "sentences.txt")
            race(
                f"{SENTENCES:,} sentences through minilm",
                {"ours": partial(ours, "minilm", "sentences.txt", "ours.npy")}
                | {f"peer {n}": partial(sentence_transformers, n) for n in (32, 64)},
                lambda: np.abs(np.load(work / "ours.npy") - np.load(work / "peer.npy")).max(),
            )
        if "boxes" in given.jobs:
            make_photos(work / "photos", given.photos)
            race(
                f"{PHOTOS} photos through detr-resnet50",
                {"ours": partial(ours, "detr-resnet50", "photos", "ours.jsonl"), "peer": pipeline},
                partial(score_difference, work),
            )


if __name__ == "__main__":
    main()
