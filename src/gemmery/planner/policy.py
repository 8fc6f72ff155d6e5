"""The one place that chooses between gemmery's kernels and PyTorch's. `explain` shows each of its answers.

In order: the backend, a search's result from the lockfile or the store, a family's rule, then the calibration
data. The last functions are for callers that weigh the host's time too.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from gemmery import planner
from gemmery.families import FAMILIES
from gemmery.families.hopper.kernels import Kind
from gemmery.families.hopper.operands import packed_bytes
from gemmery.planner import VENDOR, Plan, speedups, stored
from gemmery.planner import thresholds as t
from gemmery.values import dtypes
from gemmery.values.gpu import Gpu
from gemmery.values.problem import Problem
from gemmery.values.space import ceil_div, round_up


class Rule(NamedTuple):
    """Where a family beats PyTorch on problems that have no calibration data."""

    holds: bool
    needs: str = ""


def _overlap_pays(problem: Problem, gpu: Gpu, warpgroups: int, width: int) -> bool:
    """Whether the pass that it saves outweighs the padding of its one tile, and of its last wave."""
    tiles = ceil_div(problem.m, 64 * warpgroups) * ceil_div(problem.n * problem.b_tiles, width)
    padded_flops = round_up(tiles, gpu.sms) * 2 * 64 * warpgroups * width * problem.k
    lost_us = (padded_flops - problem.flops) / (t.REACHED_SHARE * gpu.flops_per_us("float16"))
    pass_us = sum(map(problem.size_bytes, problem.tile_operands + problem.outputs)) / gpu.dram_bytes_per_us
    return problem.k >= t.LEAST_OVERLAP_K and lost_us < t.SAVED_SHARE * pass_us


def _hopper(p: Problem, gpu: Gpu) -> Rule | None:
    kind = Kind.of(p)
    if len(p.by_output) + len(p.by_depth) > 2 and p.a.dtype in dtypes.HALVES:
        return Rule(True)  # one launch, against PyTorch's one for each weight
    most_instructions = t.ELEMENT_INSTRUCTIONS * (1 + len(p.outputs) + len(p.tile_operands) / 2)
    if p.formula.instructions > most_instructions and kind.finish != "staged_operands":
        return Rule(False, f"an epilogue of at most {most_instructions:g} instructions")
    if kind.overlaps and kind.sole_tile:
        return Rule(_overlap_pays(p, gpu, *kind.sole_tile), f"K ≥ {t.LEAST_OVERLAP_K} and nearly full waves")
    if p.block_scaled:
        return Rule(True)  # it ties with cuBLAS at worst, from one row to thousands
    by_rows = p.mma.unit == "float8" and all(x.scales and any(x.scales.values.strides) for x in (p.a, p.b))
    if by_rows and p.flops / gpu.flops_per_us("float8") > t.LONG_FLOAT8_US and not packed_bytes(p):
        return Rule(True)  # cuBLAS's kernel for such scales is slower under load too
    if p.SYMMETRIC:
        large = p.batch * p.m * p.n > gpu.sms * 128 * 128 or p.flops >= t.LEAST_GRAM_FLOPS
        return Rule(large and p.k >= t.LEAST_GRAM_K, f"K ≥ {t.LEAST_GRAM_K} and a large result")
    return None


def _portable(p: Problem, gpu: Gpu) -> Rule | None:
    unfused = p.a.dtype == "float64" and speedups.Kind.of(p).epilogue in ("plain", "biased")
    large = p.flops >= t.LARGE_FLOAT64_FLOPS
    return Rule(False, "a smaller float64 GEMM, or something to fuse") if unfused and large else None


def _ozaki(p: Problem, least_reuse: int) -> Rule:
    needs = f"precision='ozaki', and {least_reuse} uses of each element"
    return Rule(p.precision == "ozaki" and p.reuse >= least_reuse, needs)


def _complex(p: Problem, gpu: Gpu) -> Rule:
    if p.a.dtype == "complex128":
        return _ozaki(p, t.LEAST_COMPLEX_OZAKI_REUSE)
    broad = p.m * p.n >= t.LEAST_COMPLEX_BREADTHS.get(p.precision, math.inf) * (p.m + p.n)
    return Rule(broad and p.k >= t.LEAST_COMPLEX_K and p.flops >= t.LEAST_COMPLEX_FLOPS, "a larger GEMM")


def _direct_experts(p: Problem, gpu: Gpu) -> Rule:
    """PyTorch takes over ten launches. Rows that are not aligned have not been measured."""
    aligned = all(p.operands[role].transposed().rows_aligned_to(16) for role in ("b", "b2"))
    return Rule(aligned and p.a.dtype in dtypes.HALVES and not (p.n % 8 or p.k % 8), "aligned 16-bit rows")


def _sorted_experts(p: Problem, gpu: Gpu) -> Rule:
    """It has been measured where both GEMMs run on Hopper's own kernels, which read only such operands."""
    matrices = p.a, p.b.transposed(), p.operands["b2"].transposed()
    aligned = all(x.col_stride == 1 and x.rows_aligned_to(16) for x in matrices)
    stacked = p.b.batch_stride == 2 * p.n * p.b.col_stride
    holds = gpu.generation == 90 and aligned and stacked and _direct_experts(p, gpu).holds
    return Rule(holds, "Hopper, and contiguous 16-bit weights with aligned rows")


# By family. They count only on GPUs that have shipped data, and None leaves the choice to that data.
RULES: dict[str, Callable[[Problem, Gpu], Rule | None]] = {
    "hopper": _hopper,
    "hopper-grouped": lambda *_: Rule(True),  # PyTorch's kernel has one tile for all groups
    "portable": _portable,
    "portable-quantized": lambda *_: Rule(False, "to multiply float8 without widening it"),
    "ozaki": lambda p, gpu: _ozaki(p, t.LEAST_OZAKI_REUSE),
    "complex": _complex,
    "experts-direct": _direct_experts,
    "experts-sorting": _sorted_experts,
}


def _gain_under_load(problem: Problem, gpu: Gpu) -> float:
    arithmetic_us = problem.flops / gpu.flops_per_us(problem.mma.unit)
    if problem.mma.unit == "float8":
        long = arithmetic_us > max(t.LONG_FLOAT8_US, problem.total_bytes / gpu.dram_bytes_per_us)
        return t.LONG_FLOAT8_GAIN if long else 1
    return t.LONG_GAIN if arithmetic_us > t.LONG_US else 1


def is_safe(likely: float, cautious: float, borrowed: bool = False) -> bool:
    """Whether `auto` takes a GEMM with this forecast of its speed-up."""
    least = t.LEAST_BORROWED_SPEEDUP if borrowed else t.LEAST_SPEEDUP
    return cautious >= (least - t.WORTHWHILE_RISK if likely >= t.WORTHWHILE_SPEEDUP else least)


def functions_take_ties(problem: Problem) -> bool:
    """Not where A is transposed, as for a weight's gradient, which needs a new launch list for each K."""
    return problem.a.col_stride <= 1


def _against_vendor(problem: Problem, gpu: Gpu, plan: Plan) -> Plan:
    """This plan, or PyTorch's with the reason why."""
    if speedups.failed(problem, gpu):
        return Plan(VENDOR, f"`gemmery calibrate` found a fault in such GEMMs ({speedups.Kind.of(problem)})")
    if plan.family in RULES and speedups.shipped_for(gpu) and (rule := RULES[plan.family](problem, gpu)):
        return (
            plan if rule.holds else Plan(VENDOR, f"to beat it, the {plan.family} family needs {rule.needs}")
        )
    if (found := speedups.forecast(problem, gpu, plan)) is None:
        kind = speedups.Kind.of(problem)
        return Plan(VENDOR, f"gemmery's kernels have not been measured on such GEMMs ({kind})")
    *measured, saving, borrowed = found
    likely, cautious = (_gain_under_load(problem, gpu) * x + saving for x in measured)
    if is_safe(likely, cautious, borrowed):
        return plan
    reason = f"on similar shapes gemmery runs at about {likely:.2f}× its speed, and at times {cautious:.2f}×"
    launch_bound = problem.batch == 1 and (plan.estimate_us or math.inf) < t.LAUNCH_BOUND_US
    if launch_bound and likely >= t.LEAST_LAUNCH_BOUND_SPEEDUP:
        callers = "in accelerated layers, under `enable`"
        callers += ", and in any call outside a CUDA graph" if functions_take_ties(problem) else ""
        reason += f"; gemmery's kernel is quicker to launch, and still runs {callers}"
        return Plan(VENDOR, reason, if_eager=plan)
    return Plan(VENDOR, reason)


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
    contested = problem.RIVALLED and backend == "auto" and not problem.batch_invariant
    contested = contested and (rival or not speedups.shipped_for(gpu))
    if contested and not speedups.exist_for(gpu):
        unknown = f"gemmery's kernels have not been measured on {gpu.name}; `gemmery calibrate` does that"
        return Plan(VENDOR, unknown, uncalibrated=True)
    if found := (ranking or planner.Ranking(problem, gpu, only)).best:
        if contested and (found := _against_vendor(problem, gpu, found)).family == VENDOR:
            return found
        return found if rival else replace(found, reason=f"PyTorch has no kernel for it, and {found.reason}")
    lacking = sorted(
        {need for x in FAMILIES.values() if x.accepts(problem, gpu) and (need := x.missing(gpu))}
    )
    return Plan(VENDOR, f"this machine lacks {' and '.join(lacking)}" if lacking else "no kernel takes it")


def premises(gpu: Gpu) -> object:
    """All that `untuned` depends on, beside its arguments and gemmery's own files."""
    return speedups.local(gpu), stored.knows(gpu), [x.missing(gpu) for x in FAMILIES.values()]


def may_choose_own(gpu: Gpu | None, backend: str, batch_invariant: bool) -> bool:
    """False if `choose` would give every problem to PyTorch, so that callers need not describe any."""
    if gpu is None or backend == VENDOR:
        return False
    return backend == "own" or batch_invariant or speedups.exist_for(gpu) or stored.knows(gpu)


def is_gpu_bound(flops: int, on_tensor_cores: bool) -> bool:
    """Whether a GEMM is long enough to hide autograd in Python. A lockfile's plans always run."""
    return flops >= (t.GPU_BOUND_FLOPS if on_tensor_cores else t.GPU_BOUND_FLOAT32_FLOPS) or stored.locked()


def plans_batches(flops: int, on_tensor_cores: bool, gpu: Gpu | None) -> bool:
    """Whether `enable` plans a batched GEMM. That takes milliseconds, and attention's vary in shape."""
    return gpu is None or is_gpu_bound(flops, on_tensor_cores) or stored.knows(gpu)


@functools.cache
def least_trained_rows(weight: tuple[int, ...], on_tensor_cores: bool, alone: bool) -> float:
    """From which on `auto` takes a layer in eager training. An aligned one gains too little `alone`."""
    if alone and on_tensor_cores and math.gcd(8, *weight) == 8:
        return math.inf
    return (t.GPU_BOUND_FLOPS if on_tensor_cores else t.GPU_BOUND_FLOAT32_FLOPS) / (
        2 * math.prod(weight) or 1
    )


def rows_as_one_node(weight: tuple[int, ...], gpu: Gpu) -> range:
    """At which `auto` runs all three GEMMs of a 16-bit layer that trains eagerly, to save the host's time.

    On such shapes Hopper's kernels tie with PyTorch's or better, on average.
    """
    if not (gpu.arch == "sm_90" and speedups.shipped_for(gpu) and math.gcd(8, *weight) == 8 and min(weight)):
        return range(0)
    return range(t.LEAST_NODE_ROWS, math.ceil(least_trained_rows(weight, True, False)))


def shares_planes(plan: Plan) -> bool:
    """Whether a layer's two backward GEMMs are long enough to gain from splitting their gradient once."""
    return plan.precision is not None and (plan.estimate_us or math.inf) >= t.LEAST_SHARING_US


def trains_dequantized(rows: int, elements: int, adapted: bool) -> bool:
    """Whether `auto` has PyTorch multiply the values of such a quantized weight in eager training."""
    trains = adapted or rows >= t.LEAST_DEQUANTIZED_ROWS
    return trains and elements <= t.MOST_DEQUANTIZED_ELEMENTS and not stored.locked()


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


def multiplies_float8(gpu: Gpu, backend: str) -> bool:
    """Elsewhere Triton has no float8, or `auto` would have PyTorch widen a block-scaled GEMM."""
    measured = backend == "own" or speedups.shipped_for(gpu)
    return gpu.arch == "interpreter" or (gpu.generation >= 89 and measured)


def rounds_in_gate(elements: float, gpu: Gpu | None) -> bool:
    """Whether a block-scaled gate is to write float8. Its kernel has one tile, of 128 x 128 elements."""
    return bool(gpu and gpu.arch == "sm_90" and elements >= t.LEAST_FLOAT8_GATE_WAVES * gpu.sms * 128 * 128)


def float8_break_even_rows(n: int, k: int, backend: str) -> float:
    """From how many rows on a layer's GEMMs gain more from float8 than their casts take."""
    if min(n, k) < t.LEAST_FLOAT8_WIDTH:
        return math.inf
    spare = 1 / t.LEAST_FLOAT8_REUSE - 1 / n - 1 / k
    return 0 if backend == "own" else math.ceil(1 / spare) if spare > 0 else math.inf


def least_float8_rows(n: int, k: int, gpu: Gpu | None, backend: str, compiling: bool) -> float:
    """From which on a layer with `precision="float8"` runs in it. Eagerly, it must also be GPU-bound."""
    if gpu is None or backend == VENDOR or not multiplies_float8(gpu, backend):
        return math.inf
    rows = float8_break_even_rows(n, k, backend)
    return rows if compiling or backend == "own" else max(rows, t.GPU_BOUND_FLOAT8_FLOPS / (2 * n * k or 1))


def may_retreat(backend: str, batch_invariant: bool) -> bool:
    """Whether PyTorch may take over a GEMM whose workspace does not fit in memory."""
    return backend == "auto" and not batch_invariant
