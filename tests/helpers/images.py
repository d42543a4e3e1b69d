"""Sample images, written in several formats and decoded again."""

import imagecodecs
import numpy as np
import tifffile

from layerbook.inference import images
from layerbook.layers import Preprocessing

RGB = np.random.default_rng(0).integers(0, 256, (6, 10, 3), np.uint8)
GREY = RGB[..., 0]


def pixels(source, max_pixels=10**6, **steps):
    """As (height, width, bands), from 0 to 255."""
    image = images.opened(source, max_pixels)
    steps = Preprocessing(**{"divisor": 1.0} | steps)
    return images.preprocessed(image, steps, max_pixels).transpose(1, 2, 0)


def saved(image, path, **options):
    image.save(path, **options)
    return path


STORED = {
    1: lambda a: a,
    2: lambda a: a[:, ::-1],
    3: lambda a: a[::-1, ::-1],
    4: lambda a: a[::-1],
    5: lambda a: a.swapaxes(0, 1),
    6: lambda a: np.rot90(a, 1),
    7: lambda a: a[::-1, ::-1].swapaxes(0, 1),
    8: lambda a: np.rot90(a, -1),
}
DEEP = np.random.default_rng(1).integers(0, 65536, (6, 10, 4), np.uint16)


def tiff(path, samples, tags=(), **options):
    """`tags` holds (code, type, value), with the type as `struct` spells it."""
    bands = np.atleast_3d(samples).shape[2]
    options.setdefault("photometric", "minisblack" if bands < 3 else "rgb")
    if bands in (2, 4) and options["photometric"] != "separated":
        options.setdefault("extrasamples", ["unassalpha"])
    extra = [(code, kind, np.size(value), value) for code, kind, value in tags]
    tifffile.imwrite(path, samples, extratags=extra, **options)
    return path


def written(folder, suffix, samples, bits=16):
    """A file that holds exactly these samples, of shape (height, width, bands)."""
    path, (height, width, bands) = folder / f"a.{suffix}", samples.shape
    samples = np.ascontiguousarray(samples[..., 0] if bands == 1 else samples)
    size = f"# a comment\n{width} {height}\n{2**bits - 1}\n"
    match suffix:
        case "tif":
            return tiff(path, samples, [(281, "H", 2**bits - 1)] * (bits < 16), compression="lzw")
        case "png":
            data = imagecodecs.png_encode(samples)
        case "jp2" | "j2k":
            data = imagecodecs.jpeg2k_encode(samples, bitspersample=bits, codecformat=suffix)
        case "avif":
            data = imagecodecs.avif_encode(samples, 100, bitspersample=bits, speed=10)
        case "ppm":
            data = f"P{5 + bands // 3}\n{size}".encode() + samples.astype(">u2").tobytes()
        case "pnm":
            data = f"P{2 + bands // 3}\n{size}{' '.join(map(str, samples.flat))}\n".encode()
    path.write_bytes(data)
    return path
