"""LLVM's part of compiling a kernel: from modules of IR to an object file."""

from collections.abc import Sequence
from typing import Any

from llvmlite import binding

ENTRY = "entry"  # what the IR calls the kernel's function


def target_machine(name: str, features: str) -> Any:
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    binding.initialize_native_asmparser()
    return binding.Target.from_triple(binding.get_process_triple()).create_target_machine(
        name, features, opt=3, codemodel="jitdefault", jit=True
    )


def object_code(modules: Sequence[str], symbol: str, name: str, features: str) -> bytes:
    """An object file for the processor `name`, in which the modules' entry is called `symbol`."""
    machine = target_machine(name, features)
    code, *others = map(binding.parse_assembly, modules)
    for other in others:
        code.link_in(other)
    code.verify()
    for item in [*code.functions, *code.global_variables]:
        if item.name == ENTRY:
            item.name = symbol
        elif not item.is_declaration:
            item.linkage = "internal"
    # Inlining comes first, or each function would be optimised alone and then again in its caller.
    inlining = binding.create_new_module_pass_manager()
    inlining.add_sroa_pass()  # stack slots to registers, which is far quicker in small functions
    inlining.add_always_inliner_pass()
    inlining.add_global_dead_code_eliminate_pass()
    inlining.run(code, _pass_builder(machine))
    builder = _pass_builder(machine)
    builder.getModulePassManager().run(code, builder)
    outside = [f.name for f in code.functions if f.is_declaration]
    assert all(f.startswith("llvm.") or f in ("erf",) for f in outside), (symbol, outside)
    return bytes(machine.emit_object(code))


def _pass_builder(machine: Any) -> Any:
    options = binding.create_pipeline_tuning_options(speed_level=3)
    options.loop_vectorization, options.slp_vectorization = True, False
    return binding.create_pass_builder(machine, options)
