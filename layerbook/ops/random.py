"""Counter-based random numbers, made of integer ops so that every device draws the same."""

import hashlib
from math import prod

import numpy as np

from layerbook.errors import LayerbookError
from layerbook.ops.elementwise import cast
from layerbook.ops.graph import BITS, FLOAT, Array, Shape, Value
from layerbook.ops.movement import count, reshape, section


def random_key(seed: int, stream: str) -> Array:
    """The two words that select one stream of numbers."""
    if isinstance(seed, bool) or not isinstance(seed, int | np.integer):
        raise LayerbookError(f"seed must be a whole number, got {seed!r:.40}")
    digest = hashlib.blake2b(f"{seed}:{stream}".encode(), digest_size=8).digest()
    return np.frombuffer(digest, "<u4")


def uniform(key: Value, shape: Shape) -> Value:
    """Multiples of 2**-24 in [0, 1), each a hash of the key and its position in C order."""
    first, second = (reshape(section(key, 0, i, i + 1), ()) for i in range(2))
    # Two small iotas, broadcast together, avoid a constant as large as the output.
    cut = 2 if len(shape) > 2 else len(shape) // 2
    leading = count(shape[:cut] + (1,) * len(shape[cut:]), BITS) * (prod(shape[cut:]) % 2**32)
    position = leading + count(shape[cut:], BITS)
    return cast(_mix(_mix(position + first) ^ second) >> 8, FLOAT) * 2.0**-24


def _mix(x: Value) -> Value:
    """MurmurHash3's finaliser: each bit of x changes each bit of the result half the time."""
    x = (x ^ (x >> 16)) * 0x85EBCA6B
    x = (x ^ (x >> 13)) * 0xC2B2AE35
    return x ^ (x >> 16)
