"""The binding against cuDNN's own headers and library, which need no GPU."""

import ctypes
import re

import pytest

from layerbook import DeviceError
from layerbook.engines.gpu import cudnn
from layerbook.engines.gpu.cudnn import Cudnn, CudnnEnum
from layerbook.ops.graph import DOUBLE, FLOAT, HALF


@pytest.fixture(scope="module")
def headers(cudnn_wheel):
    folder = cudnn_wheel.locate_file("nvidia/cudnn/include")
    text = "".join((folder / f"cudnn_{part}.h").read_text() for part in ("graph", "ops", "cnn"))
    return re.sub(r"/\*.*?\*/|//[^\n]*", "", text, flags=re.DOTALL)


@pytest.fixture(scope="module")
def library(cudnn_wheel):
    return Cudnn()


def c_type(declared, headers):
    base, pointer = re.match(r"(?:const )?(\w+) ?(\*?)", declared.strip()).groups()
    pointer = pointer or declared.endswith("[]")
    if pointer and base in ("char", "void"):
        return ctypes.c_char_p if base == "char" else ctypes.c_void_p
    if base == "cudaStream_t" or re.search(rf"typedef struct \w+ \*{base}\b", headers):
        kind = ctypes.c_void_p
    elif re.search(rf"typedef enum {{[^}}]*}} {base}\b", headers):
        kind = ctypes.c_int
    else:
        kind = None if base == "void" else getattr(ctypes, f"c_{base}")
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
        **CudnnEnum.__members__,
        **{f"CONVOLUTION_{k}": v for each in cudnn.ALGORITHMS.values() for k, v in each.items()},
        "DATA_HALF": cudnn.DATA_TYPES[HALF],
        "DATA_FLOAT": cudnn.DATA_TYPES[FLOAT],
        "DATA_DOUBLE": cudnn.DATA_TYPES[DOUBLE],
    }
    theirs = dict(re.findall(r"CUDNN_(\w+?)(?:\s+CUDNN_DEPRECATED_ENUM)?\s*= (\d+)", headers))
    assert ours == {name: int(theirs[name]) for name in ours}


def test_version(library, cudnn_wheel):
    assert f"cuDNN {cudnn_wheel.version}".startswith(f"{library}.")


def test_a_failure_names_the_call_and_the_status(library):
    with pytest.raises(DeviceError, match="NdDescriptorEx failed: CUDNN_STATUS_BAD_P"):
        library.descriptor("Tensor", 0, 0, 4, (0, 1, 1, 1))


def test_the_element_limit_is_the_librarys(library):
    library.descriptor("Tensor", 0, 0, 4, (1, 1, 1, cudnn.MOST_ELEMENTS))
    with pytest.raises(DeviceError, match="NOT_SUPPORTED"):
        library.descriptor("Tensor", 0, 0, 4, (2, 1, 1, (cudnn.MOST_ELEMENTS + 1) // 2))


def test_a_descriptor_is_destroyed_with_its_object(cudnn_wheel):
    library, destroyed = Cudnn(), []
    library._functions["cudnnDestroyTensorDescriptor"] = destroyed.append
    descriptor = library.descriptor("Tensor", 0, 0, 4, (1, 1, 1, 1))
    address = descriptor.value
    assert destroyed == []
    del descriptor
    assert destroyed == [address]
