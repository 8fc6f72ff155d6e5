"""Triton's interpreter, which runs the portable kernels on a machine without a GPU.

It must be switched on before Triton is imported, so it is a mode of the whole process.

It gives a comparison of scalars their dtype when it broadcasts it, and Triton 3.9 refuses that as a mask. So
kernels write `x[None] < y` in a block's mask, which compiles to the same code.
"""

import os
import sys
import threading

# The interpreter keeps the program's index in a global, and patches Triton while it runs.
lock = threading.Lock()


def active() -> bool:
    return os.environ.get("TRITON_INTERPRET") == "1"


def switch_on() -> bool:
    """Whether the interpreter is on, after switching it on if that is still possible."""
    if sys.modules.get("triton") is None:
        os.environ["TRITON_INTERPRET"] = "1"
    return active()


def switch_off() -> bool:
    """Whether Triton will compile, after switching the interpreter off if that is still possible."""
    if sys.modules.get("triton") is None:
        os.environ.pop("TRITON_INTERPRET", None)
    return not active()
