"""Triton kernels for any GPU, dtype and strides. Start at `kernels.py`; `persistent.py` is a special case."""

from gemmery.families.portable.bound import floors
from gemmery.families.portable.calls import build
from gemmery.families.portable.menus import accepts, space
from gemmery.families.portable.model import work
from gemmery.runtime.triton_kernel import missing

__all__ = ["NAME", "accepts", "build", "floors", "missing", "space", "work"]

NAME = "portable"
