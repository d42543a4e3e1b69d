"""Generates a kernel's source and arguments. Sizes are arguments, so one build fits all."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial
from importlib.resources import files
from math import prod
from typing import Any, TypeAlias

import numpy as np

from layerbook.engines.buffers import Buffer, merged, round_up
from layerbook.engines.gpu.runtime import THREADS, Addresses, Runtime
from layerbook.ops.fusion import FusedExpression
from layerbook.ops.graph import FLOAT, HALF, DType, Shape
from layerbook.ops.types import BOOL, BYTE, is_float, limits

Operand: TypeAlias = Buffer | np.generic  # an array or a scalar

# Half is only ever stored: in registers it is a float.
TYPES = {
    "float16": "float",
    "float32": "float",
    "float64": "double",
    "int8": "i8",
    "int16": "short",
    "int32": "int",
    "int64": "i64",
    "uint8": "u8",
    "uint16": "u16",
    "uint32": "unsigned",
    "uint64": "u64",
    "bool": "u8",
}
_PASSED_AS: dict[DType, DType] = {HALF: FLOAT, BOOL: BYTE}  # as a scalar argument
PRIMITIVES = {
    **{name: name + "({0})" for name in "sqrt exp expm1 log log1p sin cos tanh erf floor".split()},  # noqa: SIM905
    "negative": "-{0}",
    "absolute": "fabs({0})",
    "add": "{0} + {1}",
    "subtract": "{0} - {1}",
    "multiply": "{0} * {1}",
    "divide": "{0} / {1}",
    "fmod": "fmod({0}, {1})",
    "power": "pow({0}, {1})",
    "maximum": "LARGER({0}, {1})",
    "minimum": "SMALLER({0}, {1})",
    "less": "{0} < {1}",
    "less_equal": "{0} <= {1}",
    "equal": "{0} == {1}",
    "where": "{0} != 0 ? {1} : {2}",
}
# Signed overflow is undefined in C, so integers wrap around in the unsigned type {u}.
ON_INTEGERS = PRIMITIVES | {
    "bitwise_xor": "{0} ^ {1}",
    "right_shift": "{0} >> {1}",
    "negative": "0 - ({u}){0}",
    "absolute": "{0} > 0 ? ({u}){0} : 0 - ({u}){0}",
    "add": "({u}){0} + ({u}){1}",
    "subtract": "({u}){0} - ({u}){1}",
    "multiply": "({u}){0} * ({u}){1}",
    # The least value / -1 overflows too.
    "truncate_divide": "{1} > 0 || {1} < -1 ? ({u})({0} / {1}) : ({u}){0} * ({u}){1}",
    "fmod": "{1} > 0 || {1} < -1 ? {0} % {1} : 0",
}
_UNSIGNED = {
    "absolute": "{0}",
    "truncate_divide": "{1} ? {0} / {1} : 0",
    "fmod": "{1} ? {0} % {1} : 0",
}
NARROW = 2**30  # below this, the sum of two indices fits 32 bits


@dataclass(frozen=True)
class Launch:
    name: str
    source: str
    groups: int
    buffers: tuple[Buffer, ...]
    numbers: tuple[np.generic, ...]

    @property
    def signature(self) -> object:
        return self.source, self.numbers

    @property
    def parameter_bytes(self) -> int:
        total = 16 * len(self.buffers)  # a pointer, and a start
        for number in self.numbers:
            total = round_up(total, number.itemsize) + number.itemsize
        return total

    def bound(self, runtime: Runtime, places: Addresses) -> Callable[[], None]:
        arrays: list[Any] = []
        for x in self.buffers:
            memory, offset = places[x.block]
            arrays += memory, np.int64(offset // x.dtype.itemsize + x.start)
        return partial(runtime.kernel(self.source), self.groups, (*arrays, *self.numbers))


class Kernel:
    """A kernel under construction. Each method defines macros for the C in `kernels/`."""

    def __init__(self, *flags: str, **macros: object) -> None:
        self.macros: dict[str, object] = {"THREADS": THREADS, **dict.fromkeys(flags, 1), **macros}
        self.arrays: dict[str, Buffer] = {}
        self.numbers: dict[str, int | np.generic] = {}  # a plain int is an index
        self.lanes = 1  # the neighbouring elements that a thread takes at once

    def array(self, name: str, x: Buffer) -> None:
        """Defines LOAD_name(index) and, for the array named "out", STORE_out(index, value)."""
        self.arrays[name] = x
        kind = "HALF" if x.dtype == HALF else "PLAIN"
        self.macros[f"LOAD_{name}(i)"] = f"LOAD_{kind}({name}, i)"
        if name == "out":
            self.macros["STORE_out(i, v)"] = f"STORE_{kind}(out, i, v)"

    def operands(self, operands: Mapping[str, Operand], shape: Shape) -> dict[str, Shape]:
        """Defines READ_name for each operand. Returns the arrays' strides, for `walk`."""
        strides = {}
        for name, x in operands.items():
            if isinstance(x, Buffer):
                self.array(name, x)
                self.macros[f"READ_{name}"] = f"LOAD_{name}(AT({name}))"
                strides[name] = x.broadcast(shape).strides
            else:
                self.numbers[name] = x.astype(_PASSED_AS.get(x.dtype, x.dtype))
                self.macros[f"READ_{name}"] = name
        return strides

    def divisor(self, name: str, number: int) -> None:
        """Enables DIVIDE(n, name): division by multiplication (Granlund and Montgomery, 1994)."""
        self.numbers[name] = number = max(number, 1)
        shift = (number - 1).bit_length()
        self.numbers[f"{name}_magic"] = np.uint32(2**32 * (2**shift - number) // number + 1)
        self.numbers[f"{name}_shift"] = np.uint32(shift)

    def walk(
        self,
        name: str,
        shape: Shape,
        strides: Mapping[str, Sequence[int]],
        axes: Sequence[int],
        lanes: int = 1,
    ) -> int:
        """Defines WALK_name(i), which unravels a flat index i over these axes.

        It declares name_array, the offset in each array. Returns the index count, also name_count.
        With `lanes`, an index stands for so many elements, and the offsets are those of the first.
        """
        loops = merged((shape[i], tuple(each[i] for each in strides.values())) for i in axes)
        loops = loops or [(1, (0,) * len(strides))]
        loops[-1] = loops[-1][0] // lanes, tuple(step * lanes for step in loops[-1][1])
        code = [f"I {name}{len(loops) - 1} = (i);"]
        for i in range(len(loops) - 1, 0, -1):
            self.divisor(length := f"{name}_length{i}", loops[i][0])
            code += [f"I {name}{i - 1} = DIVIDE({name}{i}, {length});"]
            code += [f"{name}{i} -= {name}{i - 1} * {length};"]
        offsets: dict[Shape, str] = {}  # arrays with equal strides share one offset
        for array, steps in zip(strides, zip(*(steps for _, steps in loops))):
            total = offsets.get(steps)
            if total is None:
                offsets[steps] = f"{name}_{array}"
                terms = {i: f"{name}_{array}_{i}" for i, step in enumerate(steps) if step}
                self.numbers.update({key: int(steps[i]) for i, key in terms.items()})
                total = " + ".join(f"{name}{i} * {key}" for i, key in terms.items()) or "0"
            code += [f"const I {name}_{array} = {total};"]
        self.macros[f"WALK_{name}(i)"] = " ".join(code)
        self.numbers[f"{name}_count"] = count = prod(shape[i] for i in axes) // lanes
        return count

    def expression(
        self, expression: FusedExpression, operands: Sequence[Operand], shape: Shape
    ) -> dict[str, Shape]:
        """Defines EXPRESSION, which computes `result`. An epilogue's first input is `value`."""
        named = {f"in{i}": x for i, x in enumerate(operands)}
        texts = ["value"] * (len(expression.inputs) - len(named)) + [
            f"READ_{name}" for name in named
        ]
        types = [*expression.inputs, *(step.dtype for step in expression.instructions)]
        for step in expression.instructions:
            text = _expression(step.function, np.dtype(types[step.arguments[0]]), step.dtype)
            texts.append(text.format(*(f"v{i}" for i in step.arguments)))
        code = [f"const {TYPES[t]} v{i} = {text};" for i, (t, text) in enumerate(zip(types, texts))]
        self.macros["RESULT"] = TYPES[expression.dtype]
        self.macros["EXPRESSION"] = f"{' '.join(code)} const RESULT result = v{len(code) - 1};"
        return self.operands(named, shape)

    def launch(self, name: str, text: str, groups: int) -> Launch:
        sizes = [x.block.size // x.dtype.itemsize for x in self.arrays.values()]
        sizes += [abs(n) for n in self.numbers.values() if isinstance(n, int)]
        wide = max(sizes) >= NARROW
        index = np.int64 if wide else np.int32
        numbers = {key: index(n) if isinstance(n, int) else n for key, n in self.numbers.items()}
        parameters = [
            f"GLOBAL {'' if key == 'out' else 'const '}{_stored(x.dtype)} *RESTRICT {key}, "
            f"i64 {key}_start"
            for key, x in self.arrays.items()
        ]
        parameters += [f"{TYPES[n.dtype.name]} {key}" for key, n in numbers.items()]
        macros = {
            **({"WIDE": 1} if wide else {}),
            **({"LANES": self.lanes} if self.lanes > 1 else {}),
            **self.macros,
            "PARAMETERS": ", ".join(parameters),
            "START": " ".join(f"{key} += {key}_start;" for key in self.arrays),
        }
        head = "".join(f"#define {key} {value}\n" for key, value in macros.items())
        source = head + code("prelude") + text
        return Launch(name, source, groups, tuple(self.arrays.values()), tuple(numbers.values()))


def _expression(function: str, source: DType, result: str) -> str:
    """The C for one step, whose first argument has the type `source`."""
    if function != "cast":
        text = (PRIMITIVES if is_float(source) else ON_INTEGERS)[function]
        text = _UNSIGNED.get(function, text) if source.kind == "u" else text
        text = text.replace("{u}", "u64" if source.itemsize == 8 else "unsigned")
    elif result == "bool":
        text = "{0} != 0"
    elif is_float(source) and not is_float(dtype := np.dtype(result)):
        least, most = limits(dtype)
        text = (
            f"{{0}} != {{0}} ? 0 : {{0}} <= {least}.0f ? {literal(least, dtype)} : "
            f"{{0}} >= {most + 1}.0f ? {literal(most, dtype)} : ({TYPES[result]}){{0}}"
        )
    else:
        text = "{0}"
    return f"round_to_half({text})" if result == "float16" else text


def literal(number: float, dtype: DType) -> str:
    """An integer, by its bits: CUDA and OpenCL have no suffix for 64 bits in common."""
    return f"({TYPES[dtype.name]}){int(number) % 256**dtype.itemsize:#x}"


def _stored(dtype: DType) -> str:
    return "half" if dtype == HALF else TYPES[dtype.name]


@cache
def code(*names: str) -> str:
    folder = files("layerbook.engines.gpu") / "kernels"
    return "".join((folder / f"{name}.c").read_text() for name in names)
