"""Inputs for the CPU engine, and a view of its plans."""

import ctypes
import mmap

import numpy as np

from layerbook import layers as L
from layerbook.program import Call
from tests.cases.general import conv
from tests.helpers import strategies as random

RNG = np.random.default_rng(0)
BLOCK = L.DAGNetwork(
    layers=[
        conv(32, 3, padding=1, bias=False),
        L.BatchNormalizationLayer(),
        L.SumLayer(),
        L.ActivationLayer(),
    ],
    links={"2": ["1", "input"]},
)


def images(*shape):
    return RNG.standard_normal(shape, np.float32)


def steps(layer, x):
    plan = layer.compile("cpu").prepared(Call(((x.shape, x.dtype),))).forward
    return [step.description for step in plan.schedule.steps]


def before_a_hole(x):
    """A copy that ends where unreadable memory begins, so that reading past it is a crash."""
    size = -(-x.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, size + mmap.PAGESIZE), np.uint8)
    hole = ctypes.c_void_p(memory.ctypes.data + size)
    assert ctypes.CDLL(None).mprotect(hole, ctypes.c_size_t(mmap.PAGESIZE), 0) == 0
    copy = memory[size - x.nbytes : size].view(x.dtype).reshape(x.shape)
    copy[...] = x
    return copy


def case(seed):
    """A generator, images, and weights that tiles or pairs could take."""
    rng = np.random.default_rng(seed)
    side = random.pick(rng, 3, 3, 1)
    bands = random.pick(rng, *{3: (16, 20, 32, 128), 1: (128, 256)}[side])
    plane = random.each_axis(rng, 2, 9, 14 if bands > 32 else 30)
    x = random.structured_images(rng, (random.whole(rng, 1, 2), bands, *plane))
    return rng, x, random.structured_weights(rng, (bands, bands, side, side))


def convolution(weight, **fields):
    side = weight.shape[-1]
    return L.ConvolutionLayer(
        bands=len(weight), window=side, padding=side // 2, weight=weight, bias=False, **fields
    )
