"""A GEMM with any pointwise epilogue. `lowering` and `tracing` make the formulas that `operation` runs."""
