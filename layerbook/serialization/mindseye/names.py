"""Names for layers, in place of MindsEye's UUIDs."""

import re
from collections import Counter
from collections.abc import Iterable

from layerbook.serialization.mindseye.source import Source
from layerbook.text import printable

# The descriptions that MindsEye writes where nobody has named a layer.
_GENERATED = re.compile(r"(Conv|MaxPooling|AvgPooling) \[.*|Activation \(-?\d+\)|=> .*")
_UUID_SUFFIX = re.compile(r"/[0-9a-f-]{36}$")
_LONGEST = 100  # characters; a name is repeated in every link and key


def without_controls(text: str) -> str:
    """With _ in place of each code that a terminal would obey."""
    return "".join(c if printable(c) == c else "_" for c in text)


def usable(text: str) -> str | None:
    """Dots and colons have a meaning in keys and links."""
    return re.sub("[.:]", "_", without_controls(text[:_LONGEST])) or None


def short_class(source: Source) -> str:
    return str(source.fields.get("class")).rpartition(".")[2][:_LONGEST]


def given_name(source: Source) -> str | None:
    """The name that a person gave a layer."""
    name = source.fields.get("name")
    if not isinstance(name, str):
        return None
    name = _UUID_SUFFIX.sub("", name)
    wrapped = source.part("inner") if isinstance(source.fields.get("inner"), dict) else None
    if wrapped and name in (short_class(source), short_class(wrapped)):
        return given_name(wrapped)
    return None if name == short_class(source) or _GENERATED.fullmatch(name) else usable(name)


def stem(source: Source) -> str:
    """For example "img_band_bias" for an ImgBandBiasLayer."""
    words = re.findall("[A-Z]+[a-z0-9]*", short_class(source).replace("ReLu", "Relu"))
    return "_".join(word.lower() for word in words if word != "Layer") or "layer"


def distinct(wishes: Iterable[tuple[str | None, str]]) -> list[str]:
    """For each (given name, stem): the name if it is still free, or else one with a number."""
    wishes = list(wishes)
    reserved = {name for name, _ in wishes}
    names: dict[str, None] = {}
    counts: Counter[str] = Counter()
    for given, fallback in wishes:
        name, base = given, f"{given}_" if given else fallback
        while name is None or name in names or (name != given and name in reserved):
            counts[base] += 1
            name = f"{base}{counts[base]}"
        names[name] = None
    return list(names)
