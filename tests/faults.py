"""Plans that misbehave inside a search's worker. A plan's `reason` says how."""

import functools
import os
import signal
import time

import torch

from gemmery.runtime import cache
from gemmery.tuning import harness


def _misbehave(fault, call, inputs):
    out = harness._harness.out
    if fault == "crashes":
        os.kill(os.getpid(), signal.SIGKILL)
    if fault == "hangs":
        torch.cuda._sleep(20 * 10**9) if out.is_cuda else time.sleep(600)
    if fault == "writes nothing":
        return
    call(*inputs)
    if fault == "is slightly wrong":
        out[0, -1, -1] += 0.05
    if fault == "overruns":
        out.as_strided((1,), (1,), out.storage_offset() + out.numel()).zero_()
    if fault == "spoils its input":
        inputs[0].zero_()
        out.zero_()


def load(plan):
    """Stands in for `harness.load`."""
    honest = harness.Harness.call(harness._harness, plan)
    harness._harness.call = lambda other: (
        (lambda *inputs: _misbehave(plan.reason, honest, inputs))
        if other == plan
        else harness.Harness.call(harness._harness, other)
    )


def compile(plan, problem, gpu):
    """Stands in for `Plan.compile`."""
    if plan.reason == "crashes":
        cache.fetch(("a compiler that crashes",), functools.partial(os._exit, 1))
    if plan.reason == "is refused":
        raise RuntimeError("too much shared memory")
