"""Compiling, caching, launching and timing kernels. Nothing here chooses between them."""
