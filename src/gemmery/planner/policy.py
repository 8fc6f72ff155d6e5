"""The one place that chooses between gemmery's kernels and PyTorch's. `explain` shows each of its answers.

In order: the backend, a search's result from the lockfile or the store, then the calibration data.
"""

import math
from collections.abc import Iterable
from dataclasses import replace

from gemmery import planner
from gemmery.families import FAMILIES
from gemmery.planner import VENDOR, Plan, speedups, stored
from gemmery.values.gpu import Gpu
from gemmery.values.problem import Problem

# The arithmetic of a layer that PyTorch trains in about 0.6 ms on an H100: with tensor cores, and without.
_LONG_FLOPS, _LONG_FLOAT32_FLOPS = 2**37, 2**33


def choose(problem: Problem, gpu: Gpu | None, backend: str, rival: bool = True) -> Plan:
    """`rival` is whether PyTorch has a kernel for the problem. Without one it upcasts, and is slower."""
    ranking = planner.Ranking(problem, gpu) if gpu else None
    if ranking and backend != VENDOR and not problem.empty and (found := stored.searched(ranking)):
        plan, record = found
        yields = backend == "auto" and record.prefers_vendor and not problem.batch_invariant
        return Plan(VENDOR, plan.reason) if yields else plan
    return untuned(problem, gpu, backend, rival=rival, ranking=ranking)


def untuned(
    problem: Problem,
    gpu: Gpu | None,
    backend: str,
    only: str | None = None,
    rival: bool = True,
    ranking: planner.Ranking | None = None,
) -> Plan:
    """The choice where nothing has been searched. `only` names a family."""
    if backend == VENDOR:
        return Plan(VENDOR, "the backend is 'vendor'")
    if gpu is None:
        return Plan(VENDOR, "the operands are not on a GPU")
    if problem.empty:
        return Plan(VENDOR, "the result is empty")
    if problem.AUXILIARY and not may_choose_own(gpu, backend, problem.batch_invariant):
        return Plan(VENDOR, f"PyTorch runs every GEMM on {gpu.name}")
    # The vendor promises no invariance, so it is no rival there.
    contested = (
        problem.RIVALLED
        and backend == "auto"
        and not problem.batch_invariant
        and (rival or not speedups.shipped_for(gpu))
    )
    if contested and not speedups.exist_for(gpu):
        return Plan(
            VENDOR, f"gemmery's kernels have not been measured on {gpu.name}; `gemmery calibrate` does that"
        )
    if found := (ranking or planner.Ranking(problem, gpu, only)).best:
        if contested and (reason := speedups.case_for_vendor(problem, gpu, found)):
            return Plan(VENDOR, reason)
        return found if rival else replace(found, reason=f"PyTorch has no kernel for it, and {found.reason}")
    lacking = {
        need for family in FAMILIES.values() if family.accepts(problem, gpu) and (need := family.missing(gpu))
    }
    return Plan(
        VENDOR, f"this machine lacks {' and '.join(sorted(lacking))}" if lacking else "no kernel takes it"
    )


def may_choose_own(gpu: Gpu | None, backend: str, batch_invariant: bool) -> bool:
    """False if `choose` would give every problem to PyTorch, so that callers need not describe any."""
    if gpu is None or backend == VENDOR:
        return False
    return backend == "own" or batch_invariant or speedups.exist_for(gpu) or stored.knows(gpu)


def hides_host(flops: int, on_tensor_cores: bool) -> bool:
    """Whether a layer is long enough for `auto` to take it in eager training, or under autocast.

    Autograd in Python costs up to 0.4 ms a layer more than PyTorch's. A lockfile's plans are always followed.
    """
    return flops >= (_LONG_FLOPS if on_tensor_cores else _LONG_FLOAT32_FLOPS) or stored.locked()


def gains_little(sizes: Iterable[int], on_tensor_cores: bool) -> bool:
    """Whether a layer of these sizes, with nothing to fuse, gains too little for `auto` in eager training."""
    return on_tensor_cores and math.gcd(8, *sizes) == 8 and not stored.locked()


def for_model_experts(plan: Plan, rival: bool, by_default: bool) -> Plan:
    """Where only the portable kernel takes a model's grouped GEMMs, `auto` keeps the model's own loop."""
    if plan.family == "portable-grouped" and not rival and by_default:
        return Plan(VENDOR, "gemmery has not been measured against PyTorch's loop over such experts")
    return plan


def takes_whole_loss(gpu: Gpu | None, element_bytes: int) -> bool:
    """Whether `auto` gives gemmery all GEMMs of a fused loss: in 16 bits, on GPUs where it was benchmarked.

    PyTorch's would need a copy to fill padded rows, and two more passes to add to float32 accumulators.
    """
    return element_bytes == 2 and gpu is not None and speedups.shipped_for(gpu)


def may_retreat(backend: str, batch_invariant: bool) -> bool:
    """Whether PyTorch may take over a product whose workspace does not fit in memory."""
    return backend == "auto" and not batch_invariant
