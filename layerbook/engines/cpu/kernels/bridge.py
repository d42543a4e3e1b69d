"""The bridge between Numba code and the SIMD code generators in `vectors` and `pointers`.

A number is an ordinary scalar in Numba code, and a `Vector` with 0 lanes in traced code.
"""

import inspect
import operator
from collections.abc import Callable
from functools import cache
from typing import Any, ParamSpec, TypeAlias, TypeVar, get_type_hints

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable
from numba.np.numpy_support import as_dtype, from_dtype

from layerbook.engines.cpu.arguments import BASE_SHIFT, WORD
from layerbook.engines.cpu.kernels.frontend import lowered, with_c_entry
from layerbook.engines.cpu.kernels.pointers import Pointer
from layerbook.engines.cpu.kernels.vectors import Vector, builder, llvm_type
from layerbook.ops.graph import DType

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")
Kernel: TypeAlias = list[str]  # modules of LLVM IR

_PARAMETERS = types.CPointer(types.int64), types.int64, types.int64


def kernel(function: Callable[[Any, Any, Any], None]) -> Kernel:
    """Compile with the signature that all kernels share: (words, int64, int64).

    A step's kernel receives its argument record, the table of base addresses and a work item.
    """
    return with_c_entry(lowered(function, _PARAMETERS, types.void))


def builtin(function: Callable[[Any, Any, Any], int]) -> Kernel:
    """Compile as a METH_FASTCALL function: (self, arguments, count) to an object's address."""
    return with_c_entry(lowered(function, _PARAMETERS, types.int64))


def inline(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """Compile a Numba function that is inlined into the kernels that call it."""
    compiled = cache(lambda *kinds: lowered(function, kinds))

    def emit(context: Any, emitter: Any, signature: Any, values: Any) -> Any:
        callee = compiled(*signature.args)
        context.add_linking_libs([callee.library])
        return context.call_internal(emitter, callee.fndesc, signature, values)

    return _intrinsic(function, lambda *kinds: compiled(*kinds).signature.return_type, emit)  # type: ignore[no-any-return]


def _intrinsic(function: Any, result_type: Callable[..., Any], emit: Callable[..., Any]) -> Any:
    def typer(context: Any, *kinds: Any) -> Any:
        kinds = tuple(map(types.unliteral, kinds))
        return result_type(*kinds)(*kinds), emit

    # Numba reads the number of arguments from the signature.
    context = inspect.Parameter("context", inspect.Parameter.POSITIONAL_OR_KEYWORD)
    own = inspect.signature(function).parameters.values()
    typer.__signature__ = inspect.Signature([context, *own])  # type: ignore[attr-defined]
    return intrinsic(typer)


class VectorType(types.Type):  # type: ignore[misc]
    def __init__(self, element: DType, lanes: int) -> None:
        self.element, self.lanes = element, lanes
        super().__init__(f"{element}x{lanes}")


@register_model(VectorType)
class _VectorModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, kind: VectorType) -> None:
        super().__init__(manager, kind, llvm_type(kind.element, kind.lanes))


def _wrapped(kind: Any, value: Any) -> Any:
    """Wrap a Numba value as a Vector, Pointer or tuple. With no value, an undef of that type."""
    if isinstance(kind, types.BaseTuple):
        values = (value and builder.get().extract_value(value, i) for i in range(len(kind)))
        items = [_wrapped(*pair) for pair in zip(kind, values)]
        return kind.instance_class(*items) if hasattr(kind, "instance_class") else tuple(items)
    if isinstance(kind, types.CPointer):
        dtype = as_dtype(kind.dtype)
        return Pointer(value or llvm_type(dtype).as_pointer()(ir.Undefined), dtype)
    dtype, lanes = (
        (kind.element, kind.lanes) if isinstance(kind, VectorType) else (as_dtype(kind), 0)
    )
    return Vector(value or llvm_type(dtype, lanes)(ir.Undefined), dtype, lanes)


def _type_of(item: Any) -> Any:
    if isinstance(item, tuple):
        return types.BaseTuple.from_types([_type_of(part) for part in item], type(item))
    if isinstance(item, Pointer):
        return types.CPointer(from_dtype(item.dtype))
    if item is None:
        return types.none
    return VectorType(item.dtype, item.lanes) if item.lanes else from_dtype(item.dtype)


def _unwrapped(context: Any, item: Any) -> Any:
    if isinstance(item, tuple):
        return context.make_tuple(
            builder.get(), _type_of(item), [_unwrapped(context, x) for x in item]
        )
    return context.get_dummy_value() if item is None else item.value


def _bridged(function: Callable[..., Any]) -> tuple[Callable[..., Any], Callable[..., Any]]:
    """The two callbacks that a Numba intrinsic needs: type inference and code generation."""

    @cache
    def result_type(*kinds: Any) -> Any:
        nowhere = ir.Function(ir.Module(), ir.FunctionType(ir.VoidType(), []), "trial")
        builder.set(ir.IRBuilder(nowhere.append_basic_block()))
        return _type_of(function(*(_wrapped(kind, None) for kind in kinds)))

    def emit(context: Any, emitter: Any, signature: Any, values: Any) -> Any:
        builder.set(emitter)
        return _unwrapped(context, function(*map(_wrapped, signature.args, values)))

    return result_type, emit


def traced(function: Callable[..., Any]) -> Callable[..., Any]:
    """Make a function of Vectors, Pointers and tuples callable from Numba code.

    It runs as Python at compile time and emits LLVM instructions, so its loops are unrolled.
    """
    return _intrinsic(function, *_bridged(function))  # type: ignore[no-any-return]


def _define_operator(symbol: Any, meaning: Any, left: Any, right: Any) -> None:
    result_type, emit = _bridged(meaning)

    def typer(a: Any, b: Any) -> Any:
        return result_type(a, b) if isinstance(a, left) and isinstance(b, right) else None

    type_callable(symbol)(lambda context: typer)
    lower_builtin(symbol, left, right)(emit)


for _symbol in operator.add, operator.sub, operator.mul, operator.truediv, operator.gt:
    _define_operator(_symbol, _symbol, VectorType, VectorType)
    _define_operator(_symbol, _symbol, VectorType, types.Number)
_define_operator(operator.add, operator.add, types.CPointer, types.Integer)


def resolved(word: Vector, bases: Vector) -> Vector:
    """Turn a (base number, offset) word from the plan table into an address."""
    offset: Vector = word & (2**BASE_SHIFT - 1)
    return Pointer.at(bases, WORD)[word >> BASE_SHIFT] + offset


def reader(record: type, dtype: DType = WORD) -> Callable[..., Any]:
    """A traced function that decodes a kernel's words into a record type from `arguments`."""

    def read(words: Pointer, bases: Vector) -> Any:
        remaining = (words[i] for i in range(1000))

        def field(kind: Any) -> Any:
            if kind is int:
                return next(remaining)
            if hasattr(kind, "_fields"):
                return kind(*map(field, get_type_hints(kind, include_extras=True).values()))
            (element,) = kind.__metadata__
            address = resolved(next(remaining), bases)
            return Pointer.at(address, dtype if element == "real" else np.dtype(element))

        return field(record)

    return traced(read)


@inline
def span(share: Any, work_item: int) -> tuple[int, int]:
    """The start and stop of one work item of a Partition."""
    if share.work_items == 1:
        return 0, share.units
    grains = (share.units + share.grain - 1) // share.grain
    start, stop = (
        work_item * grains // share.work_items,
        (work_item + 1) * grains // share.work_items,
    )
    return start * share.grain, min(stop * share.grain, share.units)


@traced
def invoke(slot: Vector, words: Pointer, first: Vector, second: Vector) -> None:
    """Call another kernel, given the address of the word that holds its address."""
    function = Pointer.at(slot, WORD)[0]
    arguments = [words.value, first.value, second.value]
    signature = ir.FunctionType(ir.VoidType(), [argument.type for argument in arguments])
    builder.get().call(builder.get().inttoptr(function.value, signature.as_pointer()), arguments)


@traced
def call_c(function: Vector, argument: Vector) -> Vector:
    """Call a C function from one word to one word, by its address."""
    signature = ir.FunctionType(argument.value.type, [argument.value.type])
    callee = builder.get().inttoptr(function.value, signature.as_pointer())
    return argument.with_value(builder.get().call(callee, [argument.value]))


address_of = traced(lambda pointer: pointer.address())


@traced
def store(pointer: Pointer, vector: Vector) -> None:
    pointer.store(vector)
