"""Colours for classes, and boxes drawn on a photo."""

from collections.abc import Iterable
from colorsys import hsv_to_rgb

from PIL import Image, ImageDraw, ImageFont

from layerbook.inference.rows import Detection
from layerbook.text import printable

_GOLDEN = 0.381966  # of a turn, which keeps the hues of nearby classes far apart


def colour(index: int) -> tuple[int, ...]:
    shares = hsv_to_rgb(index * _GOLDEN % 1, 0.85 - 0.2 * (index % 2), 0.9 - 0.15 * (index % 3))
    return tuple(round(255 * share) for share in shares)


# Class 0 is usually the background, and 255 is what the model did not see.
PALETTE = bytes([0, 0, 0, *(level for i in range(1, 255) for level in colour(i)), 224, 224, 224])


def draw(photo: Image.Image, detections: Iterable[Detection]) -> None:
    """The first is drawn last, so that the best stays on top."""
    pen, line = ImageDraw.Draw(photo), max(round(max(photo.size) / 300), 2)
    font = ImageFont.load_default(7 * line)
    for index, label, score, box in reversed(list(detections)):
        left, right = sorted(min(max(x, 0), photo.width - 1) for x in box[0::2])
        top, bottom = sorted(min(max(y, 0), photo.height - 1) for y in box[1::2])
        pen.rectangle((left, top, right, bottom), outline=colour(index), width=line)
        text = f"{printable(label or f'class {index}'):.60} {score:.2f}"
        width, height = pen.textlength(text, font) + 2 * line, 9 * line
        left, top = max(min(left, photo.width - width), 0), max(top - height, 0)
        pen.rectangle((left, top, left + width, top + height), fill=colour(index))
        pen.text((left + line, top), text, "white", font)
