"""The binding against cuDNN's own headers and library, which need no GPU."""

import ctypes
import gc
import re
from math import prod

import pytest

from layerbook import DeviceError
from layerbook.engines.gpu import cudnn
from layerbook.engines.gpu.cudnn import Axis, Cudnn, Mode, Pooling
from layerbook.ops.graph import DOUBLE, FLOAT


@pytest.fixture(scope="module")
def headers(cudnn_wheel):
    folder = cudnn_wheel.locate_file("nvidia/cudnn/include")
    text = "".join((folder / f"cudnn_{part}.h").read_text() for part in ("graph", "ops"))
    return re.sub(r"/\*.*?\*/|//[^\n]*", "", text, flags=re.DOTALL)


@pytest.fixture(scope="module")
def library(cudnn_wheel):
    return Cudnn()


def c_type(declared, headers):
    base, pointer = re.match(r"(?:const )?(\w+) ?(\*?)", declared.strip()).groups()
    if pointer and base in ("char", "void"):
        return ctypes.c_char_p if base == "char" else ctypes.c_void_p
    if base == "cudaStream_t" or re.search(rf"typedef struct \w+ \*{base}\b", headers):
        kind = ctypes.c_void_p
    elif re.search(rf"typedef enum {{[^}}]*}} {base}\b", headers):
        kind = ctypes.c_int
    else:
        kind = {"void": None, "int": ctypes.c_int, "size_t": ctypes.c_size_t}[base]
    return ctypes.POINTER(kind) if pointer else kind


@pytest.mark.parametrize("name", cudnn.SIGNATURES)
def test_signatures_match_the_headers(headers, name):
    result, arguments = re.search(
        rf"(\w+ \*?)CUDNNWINAPI\s+{name}\((.*?)\)", headers, re.S
    ).groups()
    argtypes = [c_type(each, headers) for each in arguments.split(",") if each != "void"]
    assert cudnn.SIGNATURES[name] == (c_type(result, headers), argtypes)


def test_constants_match_the_headers(headers):
    ours = {
        **{f"POOLING_{mode.name}": mode for mode in Mode},
        "DATA_FLOAT": cudnn.DATA_TYPES[FLOAT],
        "DATA_DOUBLE": cudnn.DATA_TYPES[DOUBLE],
        "TENSOR_NCHW": cudnn.TENSOR_NCHW,
        "PROPAGATE_NAN": cudnn.PROPAGATE_NAN,
    }
    theirs = dict(re.findall(r"CUDNN_(\w+?)(?:\s+CUDNN_DEPRECATED_ENUM)?\s*= (\d+)", headers))
    assert ours == {name: int(theirs[name]) for name in ours}


def test_version(library, cudnn_wheel):
    assert cudnn_wheel.version.startswith(f"{library.version}.")


def test_a_failure_names_the_call_and_the_status(library):
    with pytest.raises(DeviceError, match="cudnnSetTensor4dDescriptor failed: CUDNN_STATUS_BAD_P"):
        library.tensor((0, 1, 1, 1), FLOAT)


def test_the_element_limit_is_the_librarys(library):
    library.tensor((1, 1, 1, cudnn.MOST_ELEMENTS), DOUBLE)
    with pytest.raises(DeviceError, match="NOT_SUPPORTED"):
        library.tensor((2, 1, 1, (cudnn.MOST_ELEMENTS + 1) // 2), FLOAT)


def test_descriptors_are_destroyed_with_their_pooling(cudnn_wheel):
    library, destroyed = Cudnn(), []
    for kind in "Tensor", "Pooling":
        library._functions[f"cudnnDestroy{kind}Descriptor"] = destroyed.append
    pooling = Pooling(library, Mode.MAX_DETERMINISTIC, (1, 1), (Axis(4, 2, 0, 2),) * 2, FLOAT)
    gc.collect()
    assert destroyed == []
    del pooling
    assert len(set(destroyed)) == 3


@pytest.mark.parametrize(
    ("batch", "side"), [((64, 64), 1024), ((1, 5), 40000), ((200_000, 3), 2), ((2, 70_000), 128)]
)
def test_large_arrays_go_in_pieces_that_cudnn_accepts(cudnn_wheel, batch, side):
    library, calls = Cudnn(), []
    library._functions["cudnnPoolingForward"] = lambda *arguments: calls.append(arguments)
    pooling = Pooling(library, Mode.MAX_DETERMINISTIC, batch, (Axis(side, 2, 0, 2),) * 2, DOUBLE)
    pooling(None, 0, 0)

    read, planes = ctypes.CDLL(cudnn._folder() / "libcudnn.so.9").cudnnGetTensor4dDescriptor, 0
    for _, _, _, descriptor, x, _, _, y in calls:
        numbers = [ctypes.c_int() for _ in range(9)]
        assert read(descriptor, *map(ctypes.byref, numbers)) == 0
        samples, bands = numbers[1].value, numbers[2].value
        assert max(samples, bands) <= 65535
        assert (x, y) == (planes * side**2 * 8, planes * (side // 2) ** 2 * 8)
        planes += samples * bands
    assert planes == prod(batch) and 1 < len(calls) <= 5
