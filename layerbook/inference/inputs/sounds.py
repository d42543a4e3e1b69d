"""From a recording to a model's input, by libsndfile and the SoX resampler."""

import re
from typing import IO, NamedTuple

import numpy as np

from layerbook.errors import FormatError
from layerbook.layers import Audio
from layerbook.layers.fields import PortShape
from layerbook.ops.graph import FLOAT, Array

SUFFIXES = ".wav", ".flac"
MOST_VALUES = 2**28  # 46 minutes of stereo at 48 kHz
# A recorder that cannot seek leaves a WAV's length at or near its greatest.
_OPEN_ENDED = 2**31 - 2**16


class Sound(NamedTuple):
    samples: Array
    """Of shape (time, channels), from -1 to 1."""
    rate: int | None


def is_sound(start: bytes) -> bool:
    return start.startswith(b"fLaC") or start[8:12] == b"WAVE"


def decode(file: IO[bytes]) -> Sound:
    import soundfile

    try:
        with soundfile.SoundFile(file) as sound:
            _check_size("has", sound.frames * sound.channels)
            # The library reads what there is of a cut file, and only its log tells.
            cut = re.search(r"^data : (\d+) \(should be (\d+)\)", sound.extra_info, re.MULTILINE)
            if cut and int(cut[2]) < int(cut[1]) < _OPEN_ENDED:
                raise FormatError(f"the recording is truncated: it has {cut[2]} of {cut[1]} bytes")
            return Sound(sound.read(dtype="float32", always_2d=True), sound.samplerate)
    except soundfile.LibsndfileError as error:
        raise FormatError(f"cannot decode the recording: {error.error_string}") from None


def preprocessed(sound: Sound, steps: Audio, shape: PortShape | None) -> Array:
    """One sample for an input of this shape: (N, time), (N, channels, time) or (N, time, 1)."""
    x, lengths = sound.samples, (shape or (None, None))[1:]
    if not x.size or not np.isfinite(x).all():
        raise FormatError("the recording has " + ("NaN or infinity" if x.size else "no samples"))
    is_last = len(lengths) == 2 and lengths[1] in (1, 2) and lengths[0] not in (1, 2)
    channels = lengths[is_last] if len(lengths) == 2 else 1
    if channels != x.shape[1]:
        x = np.repeat(x.mean(axis=1, keepdims=True), 2 if channels == 2 else 1, axis=1)
    if steps.rate and sound.rate and steps.rate != sound.rate:
        import soxr

        _check_size("would be resampled to", x.size * steps.rate // sound.rate)
        x = soxr.resample(x, sound.rate, steps.rate)
    x = x[: steps.length]
    if steps.normalize and x.size:
        x = (x - x.mean(dtype=float)) / np.sqrt(x.var(dtype=float) + 1e-7)
    if steps.length:
        _check_size("would be padded to", steps.length)
        x = np.pad(x, ((0, steps.length - len(x)), (0, 0)))
    return np.ascontiguousarray(x if is_last else x.T if len(lengths) == 2 else x[:, 0], FLOAT)


def _check_size(verb: str, values: int) -> None:
    if values > MOST_VALUES:
        raise FormatError(f"the recording {verb} {values:,} values, more than {MOST_VALUES:,}")
