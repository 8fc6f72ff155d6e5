"""The kernels that a GEMM would run on a GPU that need not be present, and AMD's instructions."""

import re
from typing import Any

from gemmery import planner
from gemmery.bench.cases import Case, CaseFlags, parse_shape
from gemmery.bench.provenance import versions
from gemmery.bench.results import VERSION
from gemmery.families import FAMILIES
from gemmery.ops.options import check_choice
from gemmery.planner import policy
from gemmery.runtime import device as devices
from gemmery.runtime import interpreter, listing
from gemmery.search.bound import lower_bound
from gemmery.values import dtypes, mfma
from gemmery.values.binary import Binary
from gemmery.values.gpu import Gpu, known_gpus
from gemmery.values.problem import Problem
from gemmery.values.space import ceil_div
from gemmery.values.target import SIMDS, TARGETS, example_gpu, is_cdna, matrix_instructions


def _short_name(name: str) -> str:
    """Such as A100 or RTX 4090."""
    return re.sub(r"^(NVIDIA|AMD) (GeForce |Instinct )?|[- ](SXM|\d+GB).*", "", name)


def known_targets() -> dict[str, Gpu]:
    """Architectures, each by the GPU that stands for it, and then GPUs."""
    gpus = known_gpus()
    return {arch: example_gpu(arch) for arch in TARGETS} | {_short_name(x): gpus[x] for x in gpus}


def parse_target(text: str | None, flag: str = "--target") -> Gpu:
    """An architecture or a GPU by name, or else this machine's GPU."""
    targets = known_targets()
    choices = f"use one of {', '.join(targets)}"
    if text is None:
        gpu = devices.gpu_of(devices.default())
        if gpu is None or gpu.arch not in TARGETS:
            raise ValueError(f"give {flag}, since this machine has no GPU of a known architecture; {choices}")
        return gpu
    for name, gpu in (targets | known_gpus()).items():
        if re.sub(r"[\W_]", "", name).lower() == re.sub(r"[\W_]", "", text).lower():
            return gpu
    raise ValueError(f"unknown target {text!r}; {choices}")


def parse_case(flags: CaseFlags, shape: str) -> Case:
    case = flags.case(*parse_shape(shape))
    try:
        case.check_dtypes()
    except RuntimeError:  # PyTorch counts a tensor's bytes in 64 bits
        raise ValueError(f"{case.shape} is too large for any tensor") from None
    return case


def _plan(problem: Problem, gpu: Gpu, family: str | None) -> planner.Plan:
    check_choice("family", family, tuple(FAMILIES))
    plan = policy.untuned(problem, gpu, "own", family) if family else policy.choose(problem, gpu, "own")
    if plan.family == planner.VENDOR:
        whose = f"the {family} family" if family else "gemmery"
        raise ValueError(f"{whose} has no plan for {problem} on {gpu.arch}: {plan.reason}")
    return plan


def _kernel(binary: Binary, gpu: Gpu, assembly: bool) -> dict[str, Any]:
    found, target, warps = listing.read(binary), TARGETS[gpu.arch], ceil_div(binary.threads, gpu.lanes)
    limits = target.resident_blocks(warps, found.registers, found.shared_bytes)
    blocks = int(min(limits.values()))
    occupancy = {
        "blocks": blocks,
        "warps": blocks * warps,
        "most_warps": SIMDS * target.warps,
        "limited_by": [name for name, count in limits.items() if count == blocks],
    }
    facts = {"name": binary.name, "threads": binary.threads, **found._asdict(), "occupancy": occupancy}
    return {key: value for key, value in facts.items() if assembly or key != "assembly"}


def _notes(problem: Problem, gpu: Gpu, plan: planner.Plan) -> list[str]:
    notes = []
    if (default := policy.choose(problem, gpu, "auto")).family == planner.VENDOR:
        notes.append(
            f"This runs with GEMMERY_BACKEND=own. By default PyTorch's kernel does: {default.reason}."
        )
    found = matrix_instructions(plan.applied_to(problem), gpu) if is_cdna(gpu) else ()
    if found and problem.mma.unit == "float8" and problem.a.dtype not in found[0].a:
        own = [name for name in dtypes.FLOAT8S if mfma.find(gpu.arch, name, name)]
        notes.append(
            f"It is widened to float16, since {gpu.arch} multiplies {' and '.join(own) or 'no float8'}."
        )
    return notes


def kernels(case: Case, gpu: Gpu, family: str | None = None, assembly: bool = False) -> dict[str, Any]:
    """Compiles the case's plan. The GEMM's kernel stands at the top level, and any others beside it."""
    plan = _plan(case.problem, gpu, family)
    if not interpreter.switch_off():
        raise ValueError("Triton cannot compile in a process that already uses its interpreter")
    problem = plan.applied_to(case.problem)
    product, *others = (_kernel(binary, gpu, assembly) for binary in plan.compile(problem, gpu))
    return {
        "version": VERSION,
        "versions": versions(),
        "target": gpu.arch,
        "gpu": gpu.name,
        "problem": str(problem),
        "plan": plan.as_json() | {"reason": plan.reason},
        **product,
        "shared_limit_bytes": gpu.shared_bytes,
        "bound": lower_bound(problem, gpu)._asdict() if gpu.known else None,
        "other_kernels": others,
        "notes": _notes(case.problem, gpu, plan),
    }


def instruction(name: str) -> dict[str, Any]:
    """An MFMA instruction's shape, formats and rates, and the place of every element of its operands."""
    wanted = name.strip().lower().removeprefix("v_mfma_")
    found = [x for x in mfma.instructions() if x.name == f"v_mfma_{wanted}"]
    if not found:
        names = dict.fromkeys(x.name for x in mfma.instructions())
        choices = [x for x in names if wanted.replace("_", "") in x.replace("_", "")] or names
        raise ValueError(
            f"--layout takes nn, nt, tn, tt or an instruction, not {name!r}; try {', '.join(choices)}"
        )
    first = found[0]

    def operand(layout: mfma.Layout, dtypes: tuple[str, ...]) -> dict[str, Any]:
        places = sorted((layout.element(place), place) for place in layout.places())
        return {
            "shape": layout.shape,
            "formats": dtypes,
            "bits": layout.bits,
            "registers": layout.registers,
            "elements": [{"row": row, "col": col, **place._asdict()} for (row, col), place in places],
        }

    dtypes = dict(zip(mfma.OPERANDS, (first.a, first.b, (first.c,)), strict=True))
    return {
        "version": VERSION,
        "instruction": first.name,
        "shape": (first.size, first.size, first.k),
        "rates": {x.arch: {"cycles": x.cycles, "flops_per_cycle": x.flops_per_cycle} for x in found},
        "operands": {letter: operand(first.layout(letter), dtypes[letter]) for letter in dtypes},
    }
