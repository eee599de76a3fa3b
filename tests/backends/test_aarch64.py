"""The CPU kernels for aarch64, linked into this process and executed by an emulator."""

import ctypes
import functools
import mmap
import platform

import llvmlite.binding as llvm
import pytest
import torch
from kernel_cases import cases
from test_cpu_backend import stepped

from fusestep import EmbeddingBags
from fusestep.backends.cpu import jit, launcher, pooling, sorting
from fusestep.check import families
from fusestep.host import native

ARM = jit.Target("aarch64-unknown-linux-gnu", "generic", "+neon")
FLUSHES_TO_ZERO = 1 << 24  # in the floating-point control register
RETURN = 0x10000  # an address at which no process has memory


@pytest.fixture(autouse=True)
def _all_targets():
    jit.host()
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()


def test_the_entry_sets_and_restores_the_floating_point_mode():
    machine = ARM.machine()
    module = jit.optimized(f"declare void @work(ptr)\n{jit._entry(ARM)}", machine)
    before, after = machine.emit_assembly(module).lower().split("work")[:2]
    assert "mrs" in before
    assert "msr\tfpcr, xzr" in before
    assert "msr\tfpcr" in after


class Processor:
    """Sees this process's memory at the same addresses, and calls its C library."""

    def __init__(self, unicorn):
        self.unicorn, self.names, self.library = unicorn, unicorn.arm64_const, {}
        self.runs, c = 0, ctypes.CDLL(None)
        for name in ("memcpy", "memset"):
            self._provide(c[name], "X", ctypes.c_uint64, 3)
        for name, count in {"exp": 1, "log": 1, "pow": 2, "fmod": 2}.items():
            self._provide(ctypes.CDLL("libm.so.6")[name], "D", ctypes.c_double, count)
        self._provide(ctypes.CDLL("libm.so.6").fmodf, "S", ctypes.c_float, 2)
        if thread_number := native.c_function("omp_get_thread_num"):
            self._provide(ctypes.CFUNCTYPE(None)(thread_number), "X", ctypes.c_int, 0)
        self.stack = mmap.mmap(-1, 1 << 22)

    def _provide(self, function, bank, kind, count):
        function.argtypes, function.restype = [kind] * count, kind
        registers = [getattr(self.names, f"UC_ARM64_REG_{bank}{i}") for i in range(3)]
        self.library[ctypes.cast(function, ctypes.c_void_p).value] = function, kind, registers

    def run(self, address, job):
        unicorn, names = self.unicorn, self.names
        cpu = unicorn.Uc(unicorn.UC_ARCH_ARM64, unicorn.UC_MODE_ARM)
        cpu.hook_add(unicorn.UC_HOOK_MEM_UNMAPPED, self._map)
        cpu.ctl_exits_enabled(True)
        cpu.ctl_set_exits([RETURN, *self.library])
        cpu.mem_map(RETURN, mmap.PAGESIZE)
        top = ctypes.addressof(ctypes.c_char.from_buffer(self.stack)) + len(self.stack)
        cpu.reg_write(names.UC_ARM64_REG_SP, top)
        cpu.reg_write(names.UC_ARM64_REG_X0, job)
        cpu.reg_write(names.UC_ARM64_REG_LR, RETURN)
        cpu.reg_write(names.UC_ARM64_REG_FPCR, FLUSHES_TO_ZERO)
        while address != RETURN:
            cpu.emu_start(address, 0)
            address = cpu.reg_read(names.UC_ARM64_REG_PC)
            if address != RETURN:
                self._call(cpu, *self.library[address])
                address = cpu.reg_read(names.UC_ARM64_REG_LR)
        assert cpu.reg_read(names.UC_ARM64_REG_FPCR) == FLUSHES_TO_ZERO
        self.runs += 1

    def _map(self, cpu, access, address, size, value, data):
        page = address & -mmap.PAGESIZE
        cpu.mem_map_ptr(page, mmap.PAGESIZE, self.unicorn.UC_PROT_ALL, page)
        return True

    def _call(self, cpu, function, kind, registers):
        words = [cpu.reg_read(x).to_bytes(8, "little") for x in registers[: len(function.argtypes)]]
        result = kind(function(*map(kind.from_buffer_copy, words)))
        cpu.reg_write(registers[0], int.from_bytes(bytes(result), "little"))


@pytest.fixture
def emulate(monkeypatch):
    """From its call on, the passes, the scalar stages, the lookups and the sort are aarch64's."""
    if (platform.system(), platform.machine()) != ("Linux", "x86_64"):
        pytest.skip("stands in for aarch64 on Linux for x86-64")
    processor = Processor(pytest.importorskip("unicorn"))

    class Emulated(jit.Kernel):
        def call(self, job, most_threads=1):
            return functools.partial(processor.run, self.address, job)

    class Jit:
        host, kernel = staticmethod(lambda: ARM), functools.cache(Emulated)

    def start():
        for module in (launcher, pooling, sorting):
            monkeypatch.setattr(module, "jit", Jit)

    yield start
    assert processor.runs


@pytest.mark.slow
@pytest.mark.parametrize("case", list(cases(everything=False)), ids=lambda case: case[0])
def test_kernels_agree_with_this_processors(case, emulate):
    expected = stepped(*case[1:]).master_weights()
    emulate()
    torch.testing.assert_close(stepped(*case[1:]).master_weights(), expected, equal_nan=True)


@pytest.mark.slow
@pytest.mark.parametrize("name", families.shipped(torch.device("cpu")))
def test_kernels_agree_with_the_oracle(name, emulate):
    emulate()
    cpu = torch.device("cpu")
    status, note = families.examine(families.shipped(cpu)[name], cpu, may_refuse=False)
    assert status == "ok", note


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_lookups_agree_with_this_processors(dtype, emulate):
    tables = EmbeddingBags([(9, 127), (9, 4)], "mean", padding_idx=0, dtype=dtype)
    expected = tables(ids := torch.randint(9, (2, 5, 3)))
    pooling._kernel.cache_clear()
    emulate()
    try:
        assert torch.equal(tables(ids), expected)
    finally:
        pooling._kernel.cache_clear()
