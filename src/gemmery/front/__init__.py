"""What users call: the PyTorch API, benchmarks and reports."""
