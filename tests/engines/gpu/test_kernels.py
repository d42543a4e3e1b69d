"""Every kernel in every precision: run by a simulator that sees races, and compiled for CUDA."""

import ctypes
import os
import re
from ctypes import byref, c_char_p, c_size_t, c_void_p
from importlib.resources import files
from types import SimpleNamespace

import numpy as np
import pytest

from layerbook import DeviceError
from layerbook import layers as L
from layerbook.engines.buffers import Buffer
from layerbook.engines.gpu import cuda, loops, probe, source
from layerbook.engines.gpu.engine import Schedule
from layerbook.ops.elementwise import Function
from layerbook.ops.fusion import FusedExpression, Instruction
from layerbook.ops.graph import FUNCTIONS
from tests.cases import CASES, functions, general
from tests.cases.case import Case, Fixed
from tests.helpers.checks import assert_close
from tests.helpers.gpu_samples import (
    BATCH,
    DTYPES,
    PADDED_MAX,
    SAMPLES,
    VECTOR_SAMPLES,
    assert_trains_alike,
    channels_last,
    check,
    launches,
    plans,
    trainer,
)
from tests.helpers.wheels import wheel

BYTE = np.dtype("uint8")
CUPY_OPTIONS = "--std=c++17", "-ftz=true", "--device-as-default-execution-space"


@pytest.fixture
def oclgrind(monkeypatch, capfd):
    """A device on which each array is an allocation of its own, so that any stray access shows."""
    try:
        names = [device.platform.name for device in probe.opencl_devices()]
        number = names.index("Oclgrind")
    except (DeviceError, ValueError):
        pytest.skip("needs Oclgrind, which .ci/gpu-packages installs")

    def apart(plan):
        empty = plan._engine.runtime.empty
        return {block: (empty((block.size,), BYTE), 0) for block in plan._temporary}

    monkeypatch.setattr(Schedule, "_in_arena", apart)
    return SimpleNamespace(
        name=f"opencl:{number}",
        runtime=probe.opencl_engine(number).runtime,
        findings=lambda: capfd.readouterr().err,
    )


@pytest.mark.parametrize("precision", DTYPES)
@pytest.mark.parametrize("name", SAMPLES)
def test_no_kernel_races_or_strays(oclgrind, name, precision):
    check(SAMPLES[name], precision, oclgrind.name)
    assert oclgrind.findings() == ""


@pytest.mark.parametrize("precision", DTYPES)
@pytest.mark.parametrize("name", VECTOR_SAMPLES)
def test_no_vector_strays_or_is_misaligned(oclgrind, small_vectors, name, precision):
    check(VECTOR_SAMPLES[name], precision, oclgrind.name)
    assert oclgrind.findings() == ""


@pytest.mark.parametrize(("lengths", "is_aligned"), [([], True), ([Fixed([3, 1, 2])], False)])
def test_a_loop_takes_vectors_only_if_each_step_is_aligned(
    oclgrind, small_vectors, lengths, is_aligned
):
    case = Case(L.RecurrentLayer(mode="LSTM", units=4), (3, 3, 2), *lengths)
    run, inputs = case.layer.compile(oclgrind.name), case.inputs(np.float32)
    assert_close(run(*inputs), case.layer.compile("reference")(*inputs))
    assert oclgrind.findings() == ""
    (loop,) = (step for step in plans(run, *inputs)[0].steps if step.name.startswith("scan"))
    assert any(step.source.startswith("#define LANES") for step in loop.body) == is_aligned


def test_no_kernel_of_a_training_step_races_or_strays(oclgrind):
    assert_trains_alike(oclgrind.name, "Half")
    assert oclgrind.findings() == ""


def in_other_precisions():
    """One case of each layer in Double and in Half, and the rest in either. PoCL has Float.

    The other 2-D convolutions are left to the samples, since a simulator takes a minute over them.
    """
    both, found = {type(case.architecture): case for case in CASES}.values(), []
    for i, case in enumerate(CASES):
        is_slow = case in general.CASES and "Convolution" in repr(case)
        either = [] if is_slow else ["Half" if i % 2 else "Double"]
        found += [(case, name) for name in (["Double", "Half"] if case in both else either)]
    return found


@pytest.mark.parametrize(("case", "precision"), in_other_precisions(), ids=str)
def test_every_case_in_the_other_precisions(oclgrind, monkeypatch, case, precision):
    if (
        case in functions.INTEGER_CASES
    ):  # Oclgrind lacks llvm.abs, which its own optimiser would call
        monkeypatch.setattr(oclgrind.runtime, "_options", ["-w", "-cl-opt-disable"])
    check(case, precision, oclgrind.name)
    assert oclgrind.findings() == ""


@pytest.mark.parametrize(
    ("right", "wrong", "finding"),
    [("BARRIER();", "", "data race"), ("i < stop", "i <= stop", "Invalid read")],
)
def test_the_simulator_finds_a_planted_fault(oclgrind, monkeypatch, right, wrong, finding):
    monkeypatch.setattr(loops, "code", lambda name: source.code(name).replace(right, wrong))
    L.BandReducerLayer().compile(oclgrind.name)(np.ones((1, 1, 64), np.float32))
    assert finding in oclgrind.findings()


def sources(cases, precision):
    found = set()
    for case in cases:
        run = case.layer.compile("opencl", precision=precision)
        inputs, training = case.inputs(DTYPES[precision]), bool(case.options)
        for gradients in False, True:
            for plan in plans(run, *inputs, training=training, gradients=gradients):
                found |= {step.source for step in launches(plan.steps)}
    return found


def test_the_samples_reach_every_kernel_and_branch(opencl):
    found = sources(SAMPLES.values(), "Float")
    for file in (files("layerbook.engines.gpu") / "kernels").iterdir():
        end = file.read_text().rpartition('#include "body"')[2]
        assert any(end in text for text in found), file.name
    for flag in "SMALL", "WEIGHTED", "OVERWRITE", "SPACED", "Max", "MaxAbs", "Avg", "Positive":
        assert any(f"#define {flag} " in text for text in found), flag


def test_the_vector_samples_reach_every_way_of_taking_lanes(opencl, small_vectors):
    heads = [text.partition("//")[0] for text in sources(VECTOR_SAMPLES.values(), "Half")]
    for macro in "SHARED_WINDOW 1", "STRIDE 2", "OUTPUTS 1", "OUTPUTS 8", "WEIGHTED 1":
        assert any(f"#define {macro}\n" in x and "#define LANES " in x for x in heads), macro


def test_every_primitive_has_its_c():
    primitives = {name for name, function in FUNCTIONS.items() if type(function) is Function}
    assert {*source.PRIMITIVES, *source.ON_INTEGERS} == primitives


@pytest.fixture(scope="module")
def nvrtc():
    found = wheel("nvidia-cuda-nvrtc", "nvidia-cuda-nvrtc-cu12")
    paths = {file.name: found.locate_file(file) for file in found.files if "alt" not in file.name}
    for start in "libnvrtc-builtins.so", "libnvrtc.so":
        library = ctypes.CDLL(next(path for name, path in paths.items() if name.startswith(start)))
    return library


def assert_compiles(nvrtc, text, architecture):
    """With nothing to warn of but an unused name. Gives the PTX.

    For "sm_", it goes on to machine code. "compute_" is not optimised, which is ten times quicker.
    """
    words = [*CUPY_OPTIONS, *cuda.OPTIONS, f"-arch={architecture}", "-diag-suppress=177"]
    words += ["--Ofast-compile=max"] * architecture.startswith("compute")
    options, program, size = (
        (c_char_p * len(words))(*map(os.fsencode, words)),
        c_void_p(),
        c_size_t(),
    )
    assert nvrtc.nvrtcCreateProgram(byref(program), text.encode(), b"run.cu", 0, None, None) == 0
    status = nvrtc.nvrtcCompileProgram(program, len(words), options)
    nvrtc.nvrtcGetProgramLogSize(program, byref(size))
    nvrtc.nvrtcGetProgramLog(program, log := ctypes.create_string_buffer(size.value))
    nvrtc.nvrtcGetCUBINSize(program, byref(size))
    assert (status, log.value.decode()) == (0, "")
    assert size.value > 0 or architecture.startswith("compute")
    nvrtc.nvrtcGetPTXSize(program, byref(size))
    nvrtc.nvrtcGetPTX(program, ptx := ctypes.create_string_buffer(size.value))
    nvrtc.nvrtcDestroyProgram(byref(program))
    return ptx.value.decode()


def together(texts):
    """Many kernels as one program, since starting NVRTC costs more than most kernels do."""
    parts = []
    for i, text in enumerate(sorted(texts)):
        names = {"run", *re.findall(r"#define (\w+)", text)}
        parts += [f"namespace n{i} {{\n#define run run{i}\n", text]
        parts += [*(f"#undef {name}\n" for name in names), "}\n"]
    return "".join(parts)


@pytest.mark.parametrize(
    ("precision", "architecture"), [("Float", "sm_90"), ("Half", "sm_90"), ("Double", "sm_80")]
)
def test_nvrtc_compiles_every_kernel(opencl, nvrtc, precision, architecture):
    assert_compiles(nvrtc, together(sources(SAMPLES.values(), precision)), architecture)


def test_nvrtc_compiles_the_kernels_of_every_case(opencl, nvrtc):
    texts = sources(CASES, "Float")
    assert assert_compiles(nvrtc, together(texts), "compute_90").count(".entry run") == len(texts)


def test_nvrtc_compiles_the_kernels_of_a_training_step(opencl, nvrtc, monkeypatch):
    texts, kernel = set(), opencl.kernel
    monkeypatch.setattr(opencl, "kernel", lambda text: texts.add(text) or kernel(text))
    trainer("opencl").step(*BATCH)
    assert assert_compiles(nvrtc, together(texts), "compute_90").count(".entry run") > 10


@pytest.mark.parametrize("precision", ["Float", "Half"])
@pytest.mark.parametrize(
    "case",
    [
        Case(L.SumLayer(), (4, 8, 16, 16), (4, 8, 16, 16)),
        Case(L.ActivationLayer(mode="ReLU"), (1, 2**18 + 3)),
        Case(L.PoolingLayer(mode="Avg"), (4, 8, 32, 32)),
        Case(PADDED_MAX, (4, 8, 32, 32)),
        channels_last(
            L.PipelineNetwork(layers=[PADDED_MAX, L.BandReducerLayer()]), (4, 16, 16, 32)
        ),
        Case(L.BandReducerLayer(mode="Avg"), (4, 8, 16, 16)),
    ],
    ids=["sum", "odd length", "average", "max", "channels last", "global"],
)
def test_elementwise_and_pooling_kernels_move_16_bytes_at_a_time(opencl, nvrtc, case, precision):
    (plan,) = plans(
        case.layer.compile("opencl", precision=precision), *case.inputs(DTYPES[precision])
    )
    ptx = assert_compiles(nvrtc, plan.steps[0].source, "sm_90")
    moves = set(re.findall(r"(ld|st)\.global(?:\.nc)?\.(\S+)", ptx))
    words = {(way, kind) for way, kind in moves if re.fullmatch(r"v4\.\w32|v2\.\w64", kind)}
    assert "ld" in dict(words) and ".local" not in ptx
    # The others are tables, a reduction's result, and the edge of a word that a window needs.
    assert {kind for _, kind in moves - words} <= {"u32", "f32", "v2.u16"}
    assert "st" in dict(words) or plan.steps[0].name.startswith("reduce")


def test_cuda_rounds_each_step_that_leads_to_a_position(opencl, nvrtc):
    """In PTX, only an add or a multiply that names its rounding is safe from contraction."""
    texts = sources([SAMPLES["stochastic"], SAMPLES["regions"]], "Float")
    ptx = "".join(assert_compiles(nvrtc, text, "sm_90") for text in texts)
    used = set(re.findall(r"\s((?:add|sub|mul|div|fma|mad)\.\w+)\S*\.f32", ptx))
    assert used == {"add.rn", "sub.rn", "mul.rn", "div.rn"}


def test_nvrtc_compiles_every_way_of_taking_lanes(opencl, nvrtc, small_vectors):
    assert_compiles(nvrtc, together(sources(VECTOR_SAMPLES.values(), "Half")), "sm_75")


def test_nvrtc_compiles_wide_indices(opencl, nvrtc, monkeypatch):
    monkeypatch.setattr(source, "NARROW", 1)
    assert_compiles(nvrtc, together(sources(SAMPLES.values(), "Float")), "compute_90")


@pytest.mark.parametrize("precision", ["Float", "Double"])
def test_attentions_largest_tile_fits_the_shared_memory_of_every_gpu(opencl, nvrtc, precision):
    layer = L.AttentionLayer(mode="Separate", heads=None, precision=precision)
    (plan,) = plans(layer.compile("opencl"), *[np.ones((1, 1, 300, 300), DTYPES[precision])] * 3)
    (step,) = plan.steps
    ptx = assert_compiles(nvrtc, step.source, "sm_75")
    sizes = re.findall(r"\.shared .*\.b8 \S+\[(\d+)\]", ptx)
    assert 0 < sum(map(int, sizes)) <= 32 * 1024  # all that OpenCL guarantees


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_nvrtc_compiles_every_primitive_with_wide_indices(nvrtc, dtype):
    steps = tuple(Instruction(name, dtype, (0, 0, 0)) for name in source.PRIMITIVES)
    x = Buffer.new((2**31,), np.dtype(dtype))
    (launch,) = loops.apply(FusedExpression((dtype,), steps), [x], x)
    assert "#define WIDE" in launch.source
    assert_compiles(nvrtc, launch.source, "sm_90")
