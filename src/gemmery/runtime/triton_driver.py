"""Makes a Triton kernel a step for NVIDIA's driver. This needs no PyTorch, so a worker may do it.

That takes a third of the host time of Triton's launcher, and needs no C compiler.
"""

from typing import Any, NamedTuple

from gemmery.runtime.triton_compiler import cubin
from gemmery.runtime.triton_kernel import Descriptor, overlaps, size_types
from gemmery.values.gpu import Gpu
from gemmery.values.launches import (
    TENSOR_MAP_BYTES,
    Address,
    CudaStep,
    Parameter,
    Steps,
    TensorMap,
    TritonStep,
)

_SWIZZLE_128_BYTES = 3  # of CUtensorMapSwizzle
_STRUCT_CODES = {"i32": "i", "i64": "q"}
_SMALL_TENSOR_BYTES = 128 << 10


class Compiled(NamedTuple):
    code: bytes

    def cubin(self) -> bytes:
        return self.code


def _needs_bit_85_cleared(x: Descriptor, element_bytes: int, gpu: Gpu) -> bool:
    """Whether the driver may encode this tensor map so that Blackwell faults now and then.

    The remedy is NVIDIA's, from the known issues of driver 595.71.05. It does not ask for the driver's
    version, since forward-compatibility drivers report newer ones and still have the fault.
    """
    last_byte = element_bytes * sum(
        (size - 1) * stride for size, stride in zip(x.shape, x.strides, strict=True)
    )
    return 100 <= gpu.generation < 130 and last_byte + 1 < _SMALL_TENSOR_BYTES


def _tensor_map(x: Descriptor, address: Address, layout: dict[str, Any], gpu: Gpu) -> TensorMap:
    """With boxes as the compiler has laid them out."""
    size, (_, rows, cols) = layout["elem_size"], layout["block_size"]
    if layout["swizzle"] != _SWIZZLE_128_BYTES:
        raise RuntimeError(f"Triton has laid out a box in an unknown way: {layout}")
    strides_bytes, faulty = (x.strides[1] * size, x.strides[0] * size), _needs_bit_85_cleared(x, size, gpu)
    return TensorMap(address, f"UINT{8 * size}", x.shape[::-1], strides_bytes, (cols, rows, 1), faulty)


def _step(step: TritonStep, gpu: Gpu) -> CudaStep:
    call = step.call
    facts, code = cubin(call, gpu)
    values: list[tuple[str, Any]] = [("P", x) for x in step.addresses]
    values += [(x.code, x) for x in step.scalars]
    sizes = zip(size_types(call), call.sizes, strict=True)
    values += [(_STRUCT_CODES[name], size) for (name, _), size in sizes if name != "constexpr"]
    for x, layout in zip(call.descriptors, facts["descriptors"], strict=True):
        values.append((f"{TENSOR_MAP_BYTES}s", _tensor_map(x, step.addresses[x.tensor], layout, gpu)))
        values += zip("iiiqqq", (*x.shape, *x.strides), strict=True)
    # Triton appends pointers to scratch memory, which these kernels do not use.
    values += [("P", 0)] * (facts["parameters"] - len(values))
    launch = call.grid, gpu.lanes * call.warps, tuple(Parameter.of(*x) for x in values), facts["shared_bytes"]
    return CudaStep(Compiled(code), call.name, *launch, overlaps=overlaps(gpu))


def for_driver(steps: Steps, gpu: Gpu) -> list[CudaStep]:
    return [_step(x, gpu) if isinstance(x, TritonStep) else x for x in steps]
