"""PyTorch's own GEMMs as calls of gemmery's operations. `enable` and the Inductor pass read this."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gemmery.ops.operation import Inputs, Settings

_MATMUL, _GEMM, _GEMM_WITH_ALPHA = Settings("matmul"), Settings("gemm"), Settings("gemm", has_alpha=True)


class Translation(NamedTuple):
    settings: Settings
    inputs: Inputs
    alpha: float = 1
    beta: float = 1


Translator = Callable[..., Translation | None]


def _sound(dims: tuple[int, int], a: Tensor, b: Tensor) -> bool:
    """gemmery's operations broadcast, and take dtypes, that these operators refuse."""
    return (a.ndim, b.ndim) == dims and a.dtype.itemsize > 1 and (a.ndim < 3 or a.shape[0] == b.shape[0])


def _product(dims: tuple[int, int], a: Tensor, b: Tensor) -> Translation | None:
    return Translation(_MATMUL, (a, b)) if _sound(dims, a, b) else None


def _sum(
    dims: tuple[int, int], c: Tensor, a: Tensor, b: Tensor, *, beta: Any = 1, alpha: Any = 1
) -> Translation | None:
    # A zero makes PyTorch skip an operand, NaN and all.
    plain = type(alpha) in (int, float) and type(beta) in (int, float) and alpha and beta
    if not (plain and c.dtype == a.dtype and _sound(dims, a, b)):
        return None
    addends = (None, c) if beta == 1 and c.ndim == 1 and b.ndim > 1 else (c,)
    settings = _GEMM if alpha == 1 else _GEMM_WITH_ALPHA
    return Translation(settings, (a, b, None, None, None, *addends), alpha, beta)


def _activated(
    bias: Tensor, a: Tensor, b: Tensor, *, use_gelu: bool = False, **scalars: Any
) -> Translation | None:
    """Which GELU PyTorch computes depends on the kernel that it picks, so that is left to it."""
    found = None if use_gelu else _sum((2, 2), bias, a, b, **scalars)
    return found and found._replace(settings=found.settings._replace(activation="relu"))


def _int_mm(a: Tensor, b: Tensor) -> Translation | None:
    return Translation(_MATMUL, (a, b)) if a.ndim == b.ndim == 2 and a.dtype == torch.int8 else None


def _scaled_mm(
    a: Tensor,
    b: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    bias: Tensor | None = None,
    scale_result: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    use_fast_accum: bool = False,
) -> Translation | None:
    """Only what cuBLAS takes too. Its fast mode gives up accuracy that gemmery's kernels keep."""
    if use_fast_accum or scale_result is not None or out_dtype != torch.bfloat16:
        return None
    if a.ndim != 2 or b.ndim != 2:
        return None
    (m, k), n = a.shape, b.shape[1]
    scales = [tuple(scale_a.shape), tuple(scale_b.shape)]
    sound = (
        a.dtype == b.dtype == torch.float8_e4m3fn
        and (a.stride(), b.stride(), k % 16, n % 16) == ((k, 1), (1, k), 0, 0)
        and (scales == [(m, 1), (1, n)] or scale_a.numel() == scale_b.numel() == 1)
        and (bias is None or (bias.shape, bias.dtype) == ((n,), out_dtype))
    )
    return Translation(_GEMM, (a, b, None, scale_a, scale_b, None, bias)) if sound else None


def _grouped_mm(
    a: Tensor, b: Tensor, offs: Any = None, bias: Any = None, out_dtype: Any = None
) -> Translation | None:
    """An expert's GEMM and its gradients, in 16 bits. PyTorch pads other widths, and refuses a bias."""
    plain = offs is not None and bias is None and out_dtype in (None, a.dtype)
    if not (plain and a.ndim == 2 and b.ndim in (2, 3)):
        return None
    laid_out = a.stride(1) == 1 if b.ndim == 3 else a.stride(0) == b.stride(1) == 1
    taken = laid_out and a.dtype.itemsize == 2 and b.shape[-1] % 8 == 0
    return Translation(Settings("grouped_mm"), (a, b, offs, None)) if taken else None


# By overload. Each takes its arguments but `out`, and gives None for what is PyTorch's to run or to refuse.
TRANSLATORS: dict[str, Translator] = {
    "mm": partial(_product, (2, 2)),
    "bmm": partial(_product, (3, 3)),
    "mv": partial(_product, (2, 1)),
    "addmm": partial(_sum, (2, 2)),
    "baddbmm": partial(_sum, (3, 3)),
    "addmv": partial(_sum, (2, 1)),
    "_addmm_activation": _activated,
    "_int_mm": _int_mm,
    "_grouped_mm": _grouped_mm,
    "_scaled_mm": _scaled_mm,
}
