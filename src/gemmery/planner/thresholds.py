"""Every number by which `policy.py` chooses between gemmery and PyTorch. They were measured on an H100."""

# Forecasts from calibration data. `python benchmarks/planner judge` shows what these cost and prevent.
LEAST_SPEEDUP = 0.98  # measurements of large GEMMs scatter by this much
LEAST_BORROWED_SPEEDUP = 1.02  # by data from another GPU
WORTHWHILE_SPEEDUP, WORTHWHILE_RISK = 1.05, 0.02  # where that is likely, both of those are this much lower
# PyTorch's call takes the host about this long, and ours half of it. A shorter GEMM need only be as fast.
LAUNCH_BOUND_US, LEAST_LAUNCH_BOUND_SPEEDUP = 20, 0.97
# Benchmarks are short bursts. At the power limit gemmery's long GEMMs gain a little, and float8 ones lose.
LONG_US, LONG_GAIN = 100, 1.02
LONG_FLOAT8_US, LONG_FLOAT8_GAIN = 20, 0.94

# Eager training, where autograd in Python costs up to 0.4 ms a layer more than PyTorch's. PyTorch trains a
# layer of this much arithmetic in about 0.6 ms with tensor cores. Without, a new length costs the host more.
GPU_BOUND_FLOPS, GPU_BOUND_FLOAT32_FLOPS = 2**37, 2**34
LEAST_NODE_ROWS = 256  # fewer would need kernels of their own
LEAST_SHARING_US = 20  # about what sharing a float32 gradient's planes costs the host
# Fewer rows are a model that decodes with gradients on. A larger weight's values are never held whole.
LEAST_DEQUANTIZED_ROWS, MOST_DEQUANTIZED_ELEMENTS = 17, 2**28

# Layers in float8. Each element that is cast must be in this many terms of a GEMM. Narrower ones are padded.
LEAST_FLOAT8_REUSE, LEAST_FLOAT8_WIDTH = 640, 128
GPU_BOUND_FLOAT8_FLOPS = 2**36
LEAST_FLOAT8_GATE_WAVES = 8  # with fewer, the last one's padding costs more than the cast's pass

# Epilogues on Hopper, for which the tensor cores wait. A separate pass moves a 16-bit element in the time of
# this many instructions, and an epilogue takes about half as long to read one.
ELEMENT_INSTRUCTIONS = 18
LEAST_OVERLAP_K = 512  # a shallower tile has too few stages to hide an epilogue's steps behind
SAVED_SHARE = 0.5  # of a separate pass's time. The rest is traffic that the epilogue has too.
REACHED_SHARE = 0.7  # of the tensor cores' peak

LEAST_GRAM_K = 512  # below it, writing the output takes the time, and a triangle saves none of that
LEAST_GRAM_FLOPS = 2.5e9  # where it does not fill the GPU. A shorter GEMM is mostly latency.
LARGE_FLOAT64_FLOPS = 1e10  # cuBLAS wins these by up to a tenth, and most are larger than any benchmark

# With less reuse of each element, making and combining the residues costs more than int8 saves.
LEAST_OZAKI_REUSE, LEAST_COMPLEX_OZAKI_REUSE = 900, 650
LEAST_COMPLEX_BREADTHS = {None: 192, "bf16x6": 192, "fp16x3": 512}  # m * n / (m + n), by precision
LEAST_COMPLEX_K, LEAST_COMPLEX_FLOPS = 64, 2e9
