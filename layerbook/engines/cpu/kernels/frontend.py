"""Numba's front end alone: it turns a Python function into unoptimised LLVM IR.

Left to itself, Numba optimises every function twice, again in each caller, and makes machine code
of each for its own JIT. That was over half of a kernel's compile time, so we use its custom
pipelines to stop early, and `backend` optimises the whole kernel once.
"""

from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir
from numba.core import compiler, typed_passes, untyped_passes
from numba.core.codegen import CPUCodeLibrary
from numba.core.compiler_lock import global_compiler_lock
from numba.core.compiler_machinery import PassManager
from numba.core.registry import cpu_target

from layerbook.engines.cpu.backend import ENTRY

# Numba's usual passes, less those for what kernels do not use, such as closures and arrays.
_PASSES = (
    untyped_passes.TranslateByteCode,
    untyped_passes.FixupArgs,
    untyped_passes.IRProcessing,
    untyped_passes.DeadBranchPrune,
    untyped_passes.GenericRewrites,
    untyped_passes.ReconstructSSA,
    untyped_passes.DeadBranchPrune,  # again, for conditions that are kept in variables
    typed_passes.NopythonTypeInference,
    typed_passes.PreLowerStripPhis,
    typed_passes.IRLegalization,
    typed_passes.NativeLowering,
    typed_passes.NoPythonBackend,
)


class _Pipeline(compiler.CompilerBase):  # type: ignore[misc]
    def define_pipelines(self) -> list[Any]:
        manager = PassManager("kernel")
        for each in _PASSES:
            manager.add_pass(each)
        manager.finalize()
        return [manager]


class Library(CPUCodeLibrary):  # type: ignore[misc]
    """Collects the IR of a function and of all that it calls, and compiles none of it."""

    def __init__(self) -> None:
        super().__init__(cpu_target.target_context.codegen(), "kernel")
        self.modules: dict[str, None] = {}  # an ordered set

    def add_ir_module(self, module: Any) -> None:
        self.modules[str(module)] = None

    def add_linking_library(self, library: Any) -> None:
        if isinstance(library, Library):
            self.modules |= library.modules
        else:  # one of Numba's own functions, such as `min`
            library._ensure_finalized()
            self.modules[library.get_llvm_str()] = None


def lowered(function: Callable[..., Any], parameters: Sequence[Any], result: Any = None) -> Any:
    """Numba's `CompileResult` for these types. The result's type is inferred if it is not given."""
    flags = compiler.Flags()
    flags.no_compile = flags.no_cpython_wrapper = flags.no_cfunc_wrapper = True
    flags.forceinline, flags.enable_ssa = True, True
    flags.error_model, flags.nrt = "numpy", False  # no exceptions, and no reference counts
    contexts = cpu_target.typing_context, cpu_target.target_context
    with global_compiler_lock:
        return compiler.compile_extra(
            *contexts, function, tuple(parameters), result, flags, {}, Library(), _Pipeline
        )


def with_c_entry(function: Any) -> list[str]:
    """The IR modules of a lowered function, after one that calls it from C's calling convention."""
    context, signature = function.target_context, function.signature
    module = function.library.create_ir_module(ENTRY)
    parameters = [context.get_value_type(kind) for kind in signature.args]
    result = context.get_value_type(signature.return_type)
    entry = ir.Function(module, ir.FunctionType(result, parameters), ENTRY)
    emit = ir.IRBuilder(entry.append_basic_block())
    status, value = context.call_internal_no_propagate(emit, function.fndesc, signature, entry.args)
    with emit.if_then(status.is_error):  # the back end refuses a kernel in which this call survives
        emit.call(ir.Function(module, ir.FunctionType(ir.VoidType(), []), "raise_exception"), [])
    emit.ret(value)
    return [str(module), *function.library.modules]
