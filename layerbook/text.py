"""Wording for people to read, in which users' text stays text."""


def printable(text: str) -> str:
    """With control characters spelled out, so that a name cannot steer what displays it."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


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
