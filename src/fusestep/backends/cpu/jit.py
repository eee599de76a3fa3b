"""Turns LLVM IR into a function that runs on this machine, on one thread or on many.

An exception inside llvmlite can free an object twice or leave its lock held. So no signal handler
runs while this module uses or frees one of its objects.
"""

from __future__ import annotations

import ctypes
import functools
import weakref
from typing import Any, NamedTuple

import llvmlite.binding as llvm

from fusestep.host import pool
from fusestep.host.signals import signals_deferred

_FEW = 1024  # tensors


class Target(NamedTuple):
    triple: str
    cpu: str
    features: str
    level: int = 2  # of optimization

    @property
    def lanes(self) -> int:
        return 16 if self.has_avx512 else 8

    @property
    def has_avx512(self) -> bool:
        return "+avx512f" in self.features

    @property
    def has_avx2(self) -> bool:
        return "+avx2" in self.features

    @property
    def converts_half(self) -> bool:
        """Without an instruction, LLVM calls a helper that the process may not have."""
        return not self.triple.startswith("x86") or "+f16c" in self.features

    def machine(self) -> Any:
        target = llvm.Target.from_triple(self.triple)
        return target.create_target_machine(self.cpu, self.features, self.level, jit=True)


@functools.cache
@signals_deferred()
def host() -> Target:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    features = llvm.get_host_cpu_features().flatten()
    return Target(llvm.get_process_triple(), llvm.get_host_cpu_name(), features)


def for_loop_over(tensors: int) -> Target:
    """Optimizing triples the time to compile, which a loop over few would take long to repay."""
    return host() if tensors > _FEW else host()._replace(level=0)


def optimized(source: str, machine: Any) -> Any:
    """The kernels come vectorised and hoisted, so only their variables need a pass."""
    module = llvm.parse_assembly(source, llvm.create_context())
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    module.verify()
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
    return module


@signals_deferred()
def simplified(source: str, target: Target) -> str:
    """Unrolls loops of a known length, and drops the code that they never reach."""
    machine = target.machine()
    module, options = optimized(source, machine), llvm.create_pipeline_tuning_options(2)
    options.loop_vectorization = options.slp_vectorization = False
    builder = llvm.create_pass_builder(machine, options)
    builder.getModulePassManager().run(module, builder)
    return str(module)


# Not in the kernels: the cycle collector would free an engine's context before the engine.
_engines: dict[weakref.ref[Kernel], Any] = {}


class Kernel:
    """Once it is gone, the next one frees its code. Hold it with its address or a call."""

    @signals_deferred()
    def __init__(self, source: str, target: Target) -> None:
        for owner in _engines.copy():
            if owner() is None:
                _engines.pop(owner, None)
        machine = target.machine()
        module = optimized(f"{source}\n{_entry(target)}\n{_POOL_ENTRY}", machine)
        engine = _engines[weakref.ref(self)] = llvm.create_mcjit_compiler(module, machine)
        engine.finalize_object()
        self.address = engine.get_function_address("entry")
        self._pool_address = engine.get_function_address("pool_entry")
        self._work = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(self.address)

    def call(self, job: int, most_threads: int = 1) -> functools.partial[Any]:
        threads = pool.threads_for(most_threads)
        if threads == 1:
            return functools.partial(self._work, job)
        return pool.call(self._pool_address, job, threads)


_X86_ENTRY = """
declare void @llvm.x86.sse.stmxcsr(ptr)
declare void @llvm.x86.sse.ldmxcsr(ptr)
define void @entry(ptr %job) nounwind {
  %found = alloca i32
  %usual = alloca i32
  store i32 8064, ptr %usual
  call void @llvm.x86.sse.stmxcsr(ptr %found)
  call void @llvm.x86.sse.ldmxcsr(ptr %usual)
  call void @work(ptr %job)
  call void @llvm.x86.sse.ldmxcsr(ptr %found)
  ret void
}"""
_ARM_ENTRY = """
declare i64 @llvm.aarch64.get.fpcr()
declare void @llvm.aarch64.set.fpcr(i64)
define void @entry(ptr %job) nounwind {
  %found = call i64 @llvm.aarch64.get.fpcr()
  call void @llvm.aarch64.set.fpcr(i64 0)
  call void @work(ptr %job)
  call void @llvm.aarch64.set.fpcr(i64 %found)
  ret void
}"""
_PLAIN_ENTRY = "define void @entry(ptr %job) nounwind { call void @work(ptr %job) ret void }"
# The pool gives each thread a range, which is of no use: threads claim their chunks themselves.
_POOL_ENTRY = """
define void @pool_entry(i64 %start, i64 %end, ptr %job) nounwind {
  call void @entry(ptr %job)
  ret void
}"""


def _entry(target: Target) -> str:
    """Works in IEEE's mode: `set_flush_denormal` reaches only the thread that calls it."""
    entries = {"x86_64": _X86_ENTRY, "aarch64": _ARM_ENTRY, "arm64": _ARM_ENTRY}
    return entries.get(target.triple.partition("-")[0], _PLAIN_ENTRY)


_in_use: weakref.WeakValueDictionary[tuple[str, Target], Kernel] = weakref.WeakValueDictionary()


@functools.lru_cache(16)  # beside those that programs hold
def kernel(source: str, target: Target) -> Kernel:
    key = source, target
    return _in_use.get(key) or _in_use.setdefault(key, Kernel(source, target))
