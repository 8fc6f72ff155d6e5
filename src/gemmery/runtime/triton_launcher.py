"""The two ways to launch a Triton kernel.

On NVIDIA GPUs it becomes a step for the driver, which takes a third of the host time of Triton's launcher and
needs no C compiler. Elsewhere Triton launches it, or interprets it.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from gemmery.runtime import device as devices
from gemmery.runtime import interpreter
from gemmery.runtime.triton_compiler import compiled, cubin
from gemmery.runtime.triton_kernel import Descriptor, function_of, overlaps, size_types
from gemmery.values.gpu import Gpu
from gemmery.values.launches import (
    TENSOR_MAP_BYTES,
    Address,
    CudaStep,
    Parameter,
    TensorMap,
    TritonStep,
    without,
)

_SWIZZLE_128_BYTES = 3  # of CUtensorMapSwizzle
_STRUCT_CODES = {"i32": "i", "i64": "q"}
_SMALL_TENSOR_BYTES = 128 << 10


class _Compiled(NamedTuple):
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


def uses_driver(gpu: Gpu) -> bool:
    return bool(gpu.generation) and devices.has_cuda_bindings() and not interpreter.active()


def for_driver(step: TritonStep, gpu: Gpu) -> CudaStep:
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
    return CudaStep(_Compiled(code), call.name, *launch, overlaps=overlaps(gpu))


def _pointer(x: Tensor, offset_bytes: int, dtype: torch.dtype) -> Tensor:
    """Triton takes an address and its type from a tensor."""
    if x.dtype == dtype and not offset_bytes:
        return x
    first = (x.storage_offset() * x.itemsize + offset_bytes) // dtype.itemsize
    return x.new_empty(0, dtype=dtype).set_(x.untyped_storage(), first, (min(x.numel(), 1),), (1,))


class ByTriton:
    """A step for Triton's own launcher or interpreter. Its buffers are indices among a replay's tensors."""

    def __init__(self, step: TritonStep, gpu: Gpu, missing_rows: int) -> None:
        self._step, call, self._interpreted = step, step.call, interpreter.active()
        kernel = function_of(call) if self._interpreted else compiled(call, gpu)
        self._start = kernel[without(missing_rows, call.grid)]
        dtypes = (getattr(torch, x.dtype) for x in call.tensors)
        self._pointers = [(*x, dtype) for x, dtype in zip(step.addresses, dtypes, strict=True)]
        self._sizes = tuple(map(int, without(missing_rows, call.sizes)))

    def launch(self, tensors: Sequence[Tensor], scalars: Sequence[float]) -> None:
        from triton.tools.tensor_descriptor import TensorDescriptor

        call = self._step.call
        own = tuple([_pointer(tensors[i], at, dtype) for i, at, dtype in self._pointers])
        numbers = tuple([float(scalars[x.position]) for x in self._step.scalars])
        described = (TensorDescriptor(own[i], *map(list, layout)) for i, *layout in call.descriptors)
        if not self._interpreted:
            self._start(own, numbers, self._sizes, call.form, *described)
            return
        with interpreter.lock, np.errstate(all="ignore"):  # its NumPy would warn of each NaN
            self._start(own, numbers, self._sizes, call.form, *described)
