"""GEMMs (matrix multiplications) for PyTorch that are faster than cuBLAS, with no tuning pause.

Start with `accelerate(model)` for a model, `enable()` for a whole program, or `matmul` and `linear` in your
own code. `explain(a, b)` says which kernel runs, and why.
"""

from gemmery import migrations, nn
from gemmery.bench.benchmark import benchmark
from gemmery.integration import quantized_tools  # noqa: F401  (it registers itself)
from gemmery.integration.accelerate import accelerate
from gemmery.integration.enable import disable, enable
from gemmery.integration.fused_mm import fused_mm
from gemmery.integration.pretrained import from_pretrained
from gemmery.ops.axpy import axpy
from gemmery.ops.experts.grouped import grouped_mm
from gemmery.ops.experts.moe import moe
from gemmery.ops.explain import explain
from gemmery.ops.gated import gated_linear
from gemmery.ops.gemm import gemm, gemv, linear, matmul
from gemmery.ops.gesummv import gesummv
from gemmery.ops.loss import linear_cross_entropy
from gemmery.ops.multi import multi_linear
from gemmery.ops.options import options
from gemmery.ops.quantized.tensor import Quantized, quantize
from gemmery.tuning import matmul_autotuned, tune
from gemmery.workloads import record

migrations.register()

__all__ = [
    "Quantized",
    "accelerate",
    "axpy",
    "benchmark",
    "disable",
    "enable",
    "explain",
    "from_pretrained",
    "fused_mm",
    "gated_linear",
    "gemm",
    "gemv",
    "gesummv",
    "grouped_mm",
    "linear",
    "linear_cross_entropy",
    "matmul",
    "matmul_autotuned",
    "moe",
    "multi_linear",
    "nn",
    "options",
    "quantize",
    "record",
    "tune",
]
