"""A folder of 500 x 375 JPEGs to a file of labels, beside a Pillow and ONNX Runtime script.

    python benchmarks/folder.py [--images N] [--rounds N] [--memory N N] [--precision Half]

Both run resnet18, and each time covers the whole job, from loading the model to the last row. The
ratio is the script's time divided by ours, so above 1 we are faster. Peak memory needs Linux.
"""

import argparse
import json
import multiprocessing
import os
import re
import tempfile
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
from harness import THREADS, Contest, head, row
from PIL import Image, ImageOps

MODEL, BATCH, TOP_K = "resnet18", 16, 5
SIZE = 500, 375
RESIZE, CROP = 235, 224  # timm's settings for these weights
MEAN, STD = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])


def make_photos(folder, count):
    """Crops of the cat, some flipped, with a sensor's noise so that they weigh as photos do."""
    rng = np.random.default_rng(0)
    cat = Image.open(Path(__file__).parents[1] / "examples/cat.png").convert("RGB")
    folder.mkdir()
    for i in range(count):
        width, height = np.multiply(SIZE, min(np.divide(cat.size, SIZE)) * rng.uniform(0.5, 1))
        left, top = rng.uniform(0, np.subtract(cat.size, (width, height)))
        photo = cat.resize(SIZE, Image.Resampling.BICUBIC, (left, top, left + width, top + height))
        pixels = np.asarray(ImageOps.mirror(photo) if rng.random() < 0.5 else photo)
        noisy = np.clip(pixels + rng.normal(0, 8, (*pixels.shape[:2], 1)), 0, 255)
        Image.fromarray(noisy.astype(np.uint8)).save(folder / f"{i:06}.jpg", quality=90)


def export(work):
    import torch
    from peers import timm_model

    example = torch.zeros(BATCH, 3, CROP, CROP)
    axes = {"input_names": ["x"], "dynamic_axes": {"x": {0: "batch"}}}
    torch.onnx.export(timm_model(MODEL), (example,), work / "model.onnx", dynamo=False, **axes)


def ours(photos, work, precision="Float"):
    from layerbook.inference import run

    settings = {"model": MODEL, "inputs": photos, "device": "cpu", "threads": THREADS}
    settings["precision"] = precision
    return lambda: run(**settings, output=work / "ours.jsonl", overwrite=True).done


def script(photos, work):
    import onnxruntime

    def load(path):
        with Image.open(path) as file:
            image = file.convert("RGB")
        size = [RESIZE * side // min(image.size) for side in image.size]
        left, top = (round((side - CROP) / 2) for side in size)
        image = image.resize(size, Image.Resampling.BICUBIC)
        pixels = np.asarray(image.crop((left, top, left + CROP, top + CROP)), np.float32)
        return ((pixels / 255 - MEAN) / STD).transpose(2, 0, 1)

    def label():
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = THREADS
        # Idle threads that spin would take the cores from those that decode.
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        session = onnxruntime.InferenceSession(work / "model.onnx", options)
        paths = sorted(photos.glob("*.jpg"))
        with ThreadPoolExecutor(THREADS) as pool, open(work / "script.jsonl", "w") as output:
            coming = pool.map(load, paths[:BATCH])
            for start in range(0, len(paths), BATCH):
                batch = np.stack(list(coming))
                coming = pool.map(load, paths[start + BATCH : start + 2 * BATCH])
                (logits,) = session.run(None, {"x": batch})
                powers = np.exp(logits - logits.max(axis=1, keepdims=True))
                for path, scores in zip(paths[start:], powers / powers.sum(axis=1, keepdims=True)):
                    best = np.argsort(-scores)[:TOP_K].tolist()
                    found = [{"index": i, "score": float(scores[i])} for i in best]
                    print(json.dumps({"input": str(path), "predictions": found}), file=output)
        return len(paths)

    return label


def largest_difference(work, tolerance):
    """Between the two files' scores, once their inputs and classes are seen to be the same."""
    files = [(work / f"{name}.jsonl").read_text().splitlines() for name in ("ours", "script")]
    largest = 0
    for mine, theirs in zip(*(map(json.loads, lines) for lines in files), strict=True):
        assert mine["input"] == theirs["input"]
        scores = {found["index"]: found["score"] for found in theirs["predictions"]}
        for found, other in zip(mine["predictions"], theirs["predictions"], strict=True):
            # Classes may change places, or the last drop out, only where scores tie.
            expected = other["score"], scores.get(found["index"], min(scores.values()))
            assert np.allclose(found["score"], expected, rtol=tolerance, atol=0), (mine, theirs)
            largest = max(largest, abs(found["score"] - other["score"]))
    return largest


def peak_megabytes(photos, work):
    ours(photos, work)()
    # getrusage would also count the process that started this one.
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def alone(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *arguments).result()


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--images", type=int, default=1000, help="how many to time")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--memory", type=int, nargs="*", default=[1000, 10000], metavar="N")
    parser.add_argument("--precision", choices=["Float", "Half"], default="Float")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        work = Path(temporary)
        photos = work / "photos"
        make_photos(photos, given.images)
        alone(export, work)
        contest = Contest(given.rounds, duration=None)
        contestants = {"ours": partial(ours, precision=given.precision), "script": script}
        seconds, _ = contest.run(contestants, photos, work)
        tolerance = 1e-3 if given.precision == "Float" else 3e-2  # Half's, of a logit near 10
        head("Images", "layerbook, a second", "Script, a second", "Ratio", "Scores differ by")
        rates = (f"{given.images / seconds[name]:.1f}" for name in ("ours", "script"))
        ratio = f"{seconds['script'] / seconds['ours']:.2f}"
        row(f"{given.images:,}", *rates, ratio, f"{largest_difference(work, tolerance):.0e}")

        print()
        head("Images", "layerbook's peak memory, MiB")
        for count in given.memory:
            (links := work / f"{count}").mkdir()
            for i in range(count):
                os.link(photos / f"{i % given.images:06}.jpg", links / f"{i:06}.jpg")
            row(f"{count:,}", f"{alone(peak_megabytes, links, work):.0f}")


if __name__ == "__main__":
    main()
