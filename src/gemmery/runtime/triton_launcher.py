"""Has Triton launch a kernel, or interpret it, where `triton_driver.py` does not apply."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from gemmery.runtime import device as devices
from gemmery.runtime import interpreter
from gemmery.runtime.triton_compiler import compiled
from gemmery.runtime.triton_kernel import function_of
from gemmery.values.gpu import Gpu
from gemmery.values.launches import TritonStep, without


def uses_driver(gpu: Gpu) -> bool:
    return bool(gpu.generation) and devices.has_cuda_bindings() and not interpreter.active()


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
