"""Damaged files give a model or a LayerbookError, and nothing else, under a memory cap."""

import json
import random
import subprocess
import sys
import zipfile
from collections import Counter
from pathlib import Path

import pytest

import layerbook as lb
from tests.helpers.mindseye_files import write_zip

SPARE_MEMORY = 2**29  # bytes, beyond what the interpreter has once layerbook is imported
ODD_VALUES = [
    None, True, 0, -1, 1, 2, 3, -7, 255, 2**31 - 1, -(2**31) + 1, 10**30, 10**400, 0.5, 1e308,
    1e-320, float("inf"), float("nan"), "", "x", "\ud800", "a.b:0", [], [[]], [0], [1, 1],
    [2**31 - 1], [2] * 31, [1] * 40, [[1], 2], ["x"], {}, {"class": "x"},
]  # fmt: skip


def places(item):
    """Every (container, key), with only the first item of a list of numbers or of lists."""
    short = isinstance(item, list) and item and not isinstance(item[0], str | dict)
    for key in item if isinstance(item, dict) else range(1 if short else len(item)):
        yield item, key
        if isinstance(item[key], dict | list):
            yield from places(item[key])


def changed_document(text, classes, rng):
    document = json.loads(text)
    for _ in range(rng.randint(1, 2)):
        found = list(places(document))
        (holder, key), (other, other_key) = rng.choice(found), rng.choice(found)
        if rng.random() < 0.1:
            del holder[key]
        elif key == "class":
            holder[key] = rng.choice(classes)
        else:
            value = other[other_key] if rng.random() < 0.3 else rng.choice(ODD_VALUES)
            holder[key] = json.loads(json.dumps(value))
    return document


def changed_bytes(content, rng):
    content = bytearray(content)
    for _ in range(rng.randint(1, 3)):
        # A zip's directory is at its end, and has most of what is worth damaging.
        at = rng.randrange(max(len(content) - 250, 0) if rng.random() < 0.6 else 0, len(content))
        content[at : at + rng.choice([1, 1, 1, 4])] = rng.choice([rng.randbytes(1), b"\xff" * 4])
    return content[: rng.randrange(len(content))] if rng.random() < 0.1 else content


def entries_of(path):
    if path.suffix == ".json":
        return {"model.json": path.read_bytes()}
    with zipfile.ZipFile(path) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def outcome(path, shapes):
    try:
        model = lb.load(path)
    except lb.LayerbookError as error:
        assert "memory" not in str(error)
        str(error).encode()
        return "refused"
    try:
        model.output_shape(*shapes)
        text = model.to_json()
    except lb.LayerbookError:
        return "unfit"
    assert lb.from_json(text) == model
    return "loaded"


def mutate(cases, folder, rounds):
    paths, outcomes = sorted(cases.glob("*/model.*")), Counter()
    classes = [json.loads(entries_of(path)["model.json"])["class"] for path in paths]
    for path in paths:
        rng, entries = random.Random(path.parent.name), entries_of(path)
        text, target = entries.pop("model.json"), folder / path.name
        shapes = [x["shape"] for x in json.loads((path.parent / "case.json").read_text())["inputs"]]
        for _ in range(rounds):
            if rng.random() < (0.6 if path.suffix == ".zip" else 0.1):
                target.write_bytes(changed_bytes(path.read_bytes(), rng))
            elif path.suffix == ".zip":
                write_zip(target, changed_document(text, classes, rng), **entries)
            else:
                target.write_text(json.dumps(changed_document(text, classes, rng)))
            outcomes[outcome(target, shapes)] += 1
    return outcomes


@pytest.mark.skipif(sys.platform != "linux", reason="caps memory as Linux does")
def test_mutated_files_give_a_model_or_an_error(shared, tmp_path):
    command = [sys.executable, "-m", __name__, shared / "mindseye" / "cases", tmp_path, "30"]
    root = Path(__file__).parents[3]
    result = subprocess.run(command, capture_output=True, text=True, cwd=root)
    assert result.returncode == 0, result.stderr  # the file at fault is still in tmp_path
    outcomes = json.loads(result.stdout)
    assert outcomes["loaded"] > 1000 and outcomes["refused"] > 1000


if __name__ == "__main__":
    import resource

    in_use = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (in_use + SPARE_MEMORY,) * 2)
    print(json.dumps(mutate(Path(sys.argv[1]), Path(sys.argv[2]), int(sys.argv[3]))))
