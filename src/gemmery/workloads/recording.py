"""Collects the GEMMs that a program runs, by watching PyTorch's dispatcher."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from gemmery.ops import lora
from gemmery.ops.float8 import casts
from gemmery.ops.loss import operators as loss
from gemmery.ops.loss.call import Call
from gemmery.ops.loss.passes import dry_run
from gemmery.ops.operation import Operation
from gemmery.ops.operator import unpack
from gemmery.ops.options import current_options
from gemmery.ops.product import OPERATIONS, Product, Skip
from gemmery.planner.ranges import with_rows
from gemmery.runtime.torch_private import FakeTensor, TorchDispatchMode, run_composite, tf32_allowed
from gemmery.values.concat import ConcatGemm
from gemmery.values.fused import FusedDualGemm, FusedGemm
from gemmery.values.quantized import Dequantization
from gemmery.workloads import aten
from gemmery.workloads.workload import Workload

# Autograd breaks these up into the operators that do the work. In inference mode they arrive whole.
_COMPOSITES = (
    *("linear", "matmul", "einsum", "tensordot", "inner"),
    *("chain_matmul", "linalg_matmul", "linalg_multi_dot"),
    *("lstm", "gru", "rnn_tanh", "rnn_relu", "lstm_cell", "gru_cell", "rnn_tanh_cell", "rnn_relu_cell"),
    *("scaled_dot_product_attention", "conv1d", "conv2d", "conv3d", "bilinear"),
)
_WITHOUT_ROWS = (
    FusedGemm,
    FusedDualGemm,
    ConcatGemm,
    Dequantization,
)  # a row describes less than their kernels do


def _of_pytorch(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Product]:
    precision = "tf32" if args[0].is_cuda and tf32_allowed() else None
    return [x._replace(precision=precision) for x in aten.products_of_call(func, args, kwargs)]


def _of_gemmery(func: Any, args: tuple[Any, ...], workload: Workload) -> list[Product]:
    if func is loss.OPERATOR:
        gemms = dry_run(Call(*args))
        return [x for call in gemms for x in call.describe(current_options()).products()]
    if func is lora.OPERATOR:
        workload.adapters[lora.facts_of(*args[:5])] = None
        raise Skip("LoRA's adapters have kernels of their own, with nothing to tune")
    if func is casts.OPERATOR:
        workload.casts[casts.described(args[0], *args[2:])] = None
        return []
    call = Operation.of(*unpack(args)[:2])
    description = call.describe(current_options())
    if isinstance(description.problem, _WITHOUT_ROWS):
        workload.problems.setdefault(with_rows(description.problem, 2), description.problem)
    if not call.IS_PRODUCT:
        raise Skip(f"{call.settings.function} is not a matrix product")
    return description.products()


class _Recorder(TorchDispatchMode):
    def __init__(self, workload: Workload) -> None:
        super().__init__()
        self.workload = workload
        self._lock = threading.Lock()  # each GPU's backward pass has a thread of its own

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        namespace, name = func.namespace, func.overloadpacket.__name__
        is_product = namespace == "aten" and name in aten.PRODUCTS
        ours = namespace == "gemmery" and any(name == kind.OPERATOR for kind in OPERATIONS.values())
        ours |= func in (loss.OPERATOR, lora.OPERATOR, casts.OPERATOR)
        hides = not (ours or is_product) and aten.hides_products(f"{namespace}::{name}")
        if not (is_product or hides or ours or (namespace == "aten" and name in _COMPOSITES)):
            return func(*args, **kwargs)
        if any(kind not in (Tensor, FakeTensor) for kind in types):
            return NotImplemented  # a subclass, such as DTensor, comes back here with its plain tensors
        if name in _COMPOSITES and func.has_kernel_for_dispatch_key("CompositeImplicitAutograd"):
            with self:
                return run_composite(func, *args, **kwargs)
        result = func(*args, **kwargs)
        with self._lock:
            try:
                if hides:
                    raise aten.hidden_in(f"{namespace}::{name}")
                for product in (
                    _of_pytorch(func, args, kwargs) if is_product else _of_gemmery(func, args, self.workload)
                ):
                    self.workload.add(product)
            except Skip as reason:
                self.workload.skip(reason)
        return result


@contextlib.contextmanager
def recording() -> Iterator[Workload]:
    workload = Workload("gemmery.record")
    workload.kind = "recording"
    # A compiled function that met the recorder unawares would never be compiled afterwards.
    with torch.compiler.set_stance("force_eager"), _Recorder(workload):
        yield workload
