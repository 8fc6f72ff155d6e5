"""What `torch.autocast` does to a GEMM's operands, for callers that bypass PyTorch's own GEMM."""

from typing import Any

import torch
from torch import Tensor

from gemmery.runtime import torch_private
from gemmery.runtime.torch_private import autocasting

NARROWABLE = torch.float16, torch.bfloat16, torch.float32


def dtype_on(device_type: str) -> torch.dtype | None:
    """What autocast has a GEMM run in, if it is on."""
    # PyTorch 2.11's compiler cannot trace `is_autocast_available`.
    enabled = device_type != "meta" and torch.is_autocast_enabled(device_type)
    return torch.get_autocast_dtype(device_type) if enabled else None


def autocast_dtype(x: Any) -> torch.dtype | None:
    """The same on x's device, after a quick check that overlooks MPS. None for what is no tensor."""
    if not (autocasting() and isinstance(x, Tensor)):
        return None
    return dtype_on("cuda" if x.is_cuda else x.device.type)


def gemm_dtype(x: Tensor) -> torch.dtype:
    """The dtype in which a GEMM gets this operand."""
    return (dtype_on(x.device.type) if x.dtype in NARROWABLE else None) or x.dtype


def must_narrow(x: Tensor | None, dtype: torch.dtype | None) -> bool:
    return x is not None and dtype is not None and x.dtype != dtype and x.dtype in NARROWABLE


def narrow(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Autocast keeps its copy of a parameter and hands it to einsum. This einsum returns a view of it."""
    return torch_private.einsum("...", (x,)) if x.requires_grad and x.is_leaf else x.to(dtype)
