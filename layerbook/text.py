"""Wording for people to read, in which users' text stays text."""

import re

# Controls, line and paragraph separators, direction embeddings, overrides and isolates, and lone
# surrogates. Joiners, other spaces and direction marks are parts of ordinary writing.
_UNSAFE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """With control characters spelled out, so that a name cannot steer what displays it."""
    return _UNSAFE.sub(lambda found: found[0].encode("unicode_escape").decode(), text)


def counted(number: int, thing: str) -> str:
    return f"{number:,} {thing}{'' if number == 1 else 's'}"


def rounded(number: int) -> str:
    """To three digits, as in 4.09 G."""
    value = float(f"{number:.3g}")
    for unit in "", " k", " M", " G", " T", " P":
        if value < 1000:
            return f"{value:.3g}{unit}"
        value /= 1000
    return f"{number:.2e}"
