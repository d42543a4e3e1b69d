"""Loads seeded mutations of valid files, under a memory cap: python -m tests.helpers.file_mutation.

The arguments are an empty folder, the number of mutations and a seed. Anything but a model that
can be saved again, or a LayerbookError, ends the run with a traceback.
"""

import json
import os
import random
import resource
import signal
import sys
from collections import Counter
from pathlib import Path

import layerbook as lb
from layerbook.layers.base import REGISTRY
from tests.cases import CASES
from tests.helpers.model_files import give_weights, saved, weights_of

SPARE_MEMORY = 2**30
STUCK_AFTER = 10  # seconds of processor time, for a load that takes milliseconds

ODD_VALUES = [
    *(None, True, False, 0, 1, -1, 2, 3, 7, 32, 10**5, 2**31 - 1, -(2**31) + 1, 2**63, 10**400),
    *(0.5, -0.0, 1e-320, 1e308, float("nan"), float("inf")),
    *("", "input", "0", "a.b", "0:9", "..", "\0", "\ud800", "x" * 5000, "Infinity", "SameUpper"),
    *([], [[]], [None], [0], [1, 2], [2**31 - 1] * 2, [2**31 - 1] * 31, [[1], [1, 2]], ["input"]),
    *({}, {"\ud800": 1}, {"shared": "weight"}, {"stored": "weight"}, {"class": "SumLayer"}),
    *({"shape": [2**40, 0], "data": []}, {"shape": [1] * 65, "base64": "AAAAAA=="}),
]


def places(data):
    """Each container in JSON data, with each of its keys. Of a list of numbers, the first few."""
    for key in list(data) if isinstance(data, dict) else range(len(data)):
        if isinstance(data[key], dict | list):
            yield from places(data[key])
        elif isinstance(key, int) and key > 3:
            return
        yield data, key


def mutated_data(text, rng):
    data = json.loads(text)
    for _ in range(rng.choice([1, 1, 2, 3])):
        everywhere = list(places(data))
        if not everywhere:
            break
        (holder, key), (other, other_key) = rng.choices(everywhere, k=2)
        value = json.loads(json.dumps(rng.choice([*ODD_VALUES, *[other[other_key]] * 9])))
        choice = rng.random()
        if choice < 0.1:
            del holder[key]
        elif choice < 0.2:
            holder[key] = rng.choice(list(REGISTRY))
        elif choice < 0.6 and isinstance(holder, dict) and str(holder.get("class")) in REGISTRY:
            holder[rng.choice(list(REGISTRY[holder["class"]].model_fields))] = value
        else:
            holder[key] = value
    return json.dumps(data).encode()


def mutated_bytes(raw, rng):
    at = rng.randrange(min(len(raw), rng.choice([16, 500, len(raw)])))
    noise = rng.choice([b"", b"[", b'"', b"9" * 12, rng.randbytes(1), rng.randbytes(8)])
    return raw[:at] + noise + raw[at + rng.choice([0, 1, 1, 8, len(raw)]) :]


def mutated_weights(raw, rng):
    if rng.random() < 0.4:
        return mutated_bytes(raw, rng)
    end = 8 + int.from_bytes(raw[:8], "little")
    header = mutated_data(raw[8:end], rng)
    return len(header).to_bytes(8, "little") + header + raw[end:]


def main(folder, count, seed):
    small = [case.layer.replace(input_shape=[s[1:] for s in case.shapes]) for case in CASES]
    texts = [layer.to_json().encode() for layer in small]
    path = saved(folder)
    large, weights_path = path.read_bytes(), weights_of(path)
    weights = weights_path.read_bytes()
    os.fsync = lambda handle: None

    in_use = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (in_use + SPARE_MEMORY,) * 2)
    outcomes = Counter()
    for n in range(count):
        rng = random.Random(f"{seed} {n}")
        weights_path.write_bytes(weights)
        if rng.random() < 0.15:
            path.write_bytes(large)
            give_weights(path, mutated_weights(weights, rng))
        else:
            text = large if rng.random() < 0.15 else rng.choice(texts)
            path.write_bytes((mutated_bytes if rng.random() < 0.15 else mutated_data)(text, rng))
        signal.setitimer(signal.ITIMER_PROF, STUCK_AFTER)  # model.json stays, to look at
        try:
            model = lb.load(path)
            copy = saved(folder, model, "copy.json")
        except lb.LayerbookError as error:
            assert "not enough memory" not in str(error)
            outcomes["refused"] += 1
        else:
            assert lb.load(copy) == model
            outcomes["loaded"] += 1
    print(json.dumps(outcomes))


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]), sys.argv[3])
