"""What `gemmery inspect` reads from the machine code is what the driver sees."""

import pytest
import torch

from gemmery import planner
from gemmery.bench import inspection
from gemmery.bench.cases import Case


@pytest.mark.parametrize("family", ["hopper", "portable"])
@pytest.mark.parametrize("line", ["bf16 nt 4096", "int8 nn 1024", "fp32 nt 16x64x8192"])
def test_registers_spills_and_occupancy(line, family):
    from cuda.bindings import driver as cuda

    from gemmery.runtime import driver

    torch.zeros(1, device="cuda")  # a context
    case, gpu = Case.parse(f"matmul {line}"), inspection.parse_target(None)
    report, plan = inspection.kernels(case, gpu, family), planner.own_plan(case.problem, gpu, family)
    binaries = plan.compile(case.problem, gpu)
    for kernel, binary in zip((report, *report["other_kernels"]), binaries, strict=True):
        function = cuda.cuKernelGetFunction(driver.load(binary.code, binary.name))[1]
        names = cuda.CUfunction_attribute
        registers, local_bytes, declared_bytes = (
            cuda.cuFuncGetAttribute(getattr(names, f"CU_FUNC_ATTRIBUTE_{name}"), function)[1]
            for name in ("NUM_REGS", "LOCAL_SIZE_BYTES", "SHARED_SIZE_BYTES")
        )
        cuda.cuFuncSetAttribute(
            function, names.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, gpu.shared_bytes - declared_bytes
        )
        _, blocks = cuda.cuOccupancyMaxActiveBlocksPerMultiprocessor(
            function, binary.threads, binary.shared_bytes
        )
        assert (kernel["registers"], 4 * kernel["spills"]) == (registers, local_bytes)
        assert kernel["shared_bytes"] == binary.shared_bytes + declared_bytes
        assert kernel["occupancy"]["blocks"] == blocks
