"""Programmatic dependent launch, for every Triton family."""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


@triton.jit
def wait_for_previous_kernel(form: tl.constexpr) -> None:
    """Waits for the previous kernel, and lets the next one start. No memory may be touched before this."""
    if form.overlaps:
        gdc_wait()
        gdc_launch_dependents()
