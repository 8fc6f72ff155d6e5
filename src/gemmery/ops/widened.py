"""A GEMM in PyTorch whose accumulators are not rounded, for calls that PyTorch has no kernel for."""

import torch
from torch import Tensor

from gemmery.runtime import torch_private

_STRIP_ELEMENTS = 1 << 19  # as float32, they stay in a CPU's cache


def suits_int_mm(a: Tensor, b: Tensor) -> bool:
    """Whether cuBLAS takes these int8 operands, once K runs along the rows of both."""
    matrices = a.is_cuda and a.ndim == b.ndim == 2
    return bool(matrices and len(a) > 16 and b.numel() and not (b.shape[0] % 16 or b.shape[1] % 8))


def _integer_product(a: Tensor, b: Tensor) -> Tensor:
    if a.device.type == "cpu":
        return a.int() @ b.int()
    if suits_int_mm(a, b):
        a, b = a.contiguous(), b.mT.contiguous().mT
        if not (a.data_ptr() % 16 or b.data_ptr() % 16):
            return torch_private.int_mm(a, b)
    return (a.double() @ b.double()).long().int()  # exact: no sum comes near 2^53


def multiply(a: Tensor, b: Tensor, through_float64: bool = False) -> Tensor:
    if a.dtype == torch.int8:
        return _integer_product(a, b)
    if through_float64:
        wide = torch.promote_types(a.dtype, torch.float64)
        return (a.to(wide) @ b.to(wide)).to(a.dtype)
    if a.itemsize >= 4:
        return a @ b
    differentiated = torch.is_grad_enabled() and (a.requires_grad or b.requires_grad)
    if a.is_cuda and b.ndim == 2 and a.numel() and not differentiated:
        a, b = (x.bfloat16() if x.itemsize == 1 else x for x in (a, b))
        return torch.mm(a.reshape(-1, len(b)), b, out_dtype=torch.float32).view(*a.shape[:-1], b.shape[1])
    if a.device.type == "cpu" and b.ndim == 2 and b.numel() > max(_STRIP_ELEMENTS, 16 * a.numel()):
        # Few rows against a large weight: widening all of it at once would take most of the time.
        rows, strips = a.float(), b.split(max(1, _STRIP_ELEMENTS // len(b)), 1)
        return torch.cat([rows @ strip.float() for strip in strips], -1)
    return a.float() @ b.float()
