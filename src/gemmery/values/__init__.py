"""Plain values that every other layer shares. Nothing here knows PyTorch, Triton or CUDA."""
