"""The routing steps around a layer's GEMMs, each one launch of a kernel in `row_kernels.py`."""

from dataclasses import dataclass

from gemmery.families.portable import missing as missing
from gemmery.families.portable import printing
from gemmery.runtime.triton_kernel import Call, Varying, overlaps
from gemmery.search.cost import SERIAL, Work
from gemmery.values.gpu import Gpu
from gemmery.values.grouped import RoutingStep, weighted_gate, weighted_gate_gradients
from gemmery.values.launches import Rows, Steps, sparing
from gemmery.values.problem import Problem
from gemmery.values.space import Choices, Config, Space, ceil_div

NAME = "experts-routing"

PAIR_LIMIT = 2**24  # so that pairs, and the programs that cover their rows, are counted in 32 bits
_MODULE = "gemmery.families.portable.experts.row_kernels"
_COLUMNS = 1024  # of a row, for each program or loop iteration
_LAUNCH_US = 2.5
_TENSORS = {  # of each kernel, by role
    "sort": ("a", "out", "out2", "out3"),
    "spread": ("a", "places", "out"),
    "collect": ("a", "places", "experts", "out", "scale"),
    "gate": ("a", "scale", "b", "out"),
    "gate_gradients": ("a", "scale", "b", "grad", "out", "out2"),
}


@dataclass(frozen=True)
class Form:
    """What is constant in a compiled kernel."""

    block: int
    overlaps: bool
    top: int = 0
    formula: printing.Printed | None = None
    unsorted: bool = False


def accepts(problem: Problem, gpu: Gpu) -> bool:
    return type(problem) is RoutingStep and 0 < problem.m * problem.top < PAIR_LIMIT


def sort_block(pairs: int) -> int:
    return 512 if pairs <= 1024 else 8192


def space(problem: Problem, gpu: Gpu) -> Space:
    assert isinstance(problem, RoutingStep)
    block = sort_block(problem.m * problem.top) if problem.step == "sort" else _COLUMNS
    return Space.of(("block",), [(block,)])


def launch(problem: RoutingStep, gpu: Gpu) -> Steps:
    """For a plan of which it is a step."""
    return build(problem, gpu, space(problem, gpu)[0])


def work(problem: Problem, gpu: Gpu, choices: Choices) -> Work:
    return {SERIAL: {"estimate": _LAUNCH_US}}  # there is nothing to rank it against


def build(problem: Problem, gpu: Gpu, config: Config) -> Steps:
    assert isinstance(problem, RoutingStep)
    p, block, top, formula = problem, config["block"], 0, None
    sizes: tuple[int, ...]
    if p.step == "sort":
        sizes, programs, top = (Rows(p.m), Varying(p.batch)), p.batch + 1, p.top
    elif p.step in ("spread", "collect"):
        sizes, top = (p.n, p.a.row_stride, p.a.col_stride), p.top
        sizes += (Varying(p.batch), Varying(p.m)) if p.experts else ()
        programs = Rows(p.m, lambda m: m * ceil_div(p.n, block))
    else:
        sizes, programs, activation = (p.n,), Rows(p.m, lambda m: m * p.top), p.epilogue.activation
        if p.step == "gate":
            formula = printing.function(weighted_gate(activation), "gate", "up", "scale")
        else:
            formula = printing.function(weighted_gate_gradients(activation), "gate", "up", "scale", "grad")
    tensors = {role: p.operands[role] for role in _TENSORS[p.step] if role in p.operands}
    form, warps = Form(block, overlaps(gpu), top, formula, bool(p.experts)), 4 if block <= _COLUMNS else 16
    call = Call(_MODULE, p.step, tuple(tensors.values()), sizes, form, (programs, 1, 1), warps, 1)
    return sparing(0 if p.experts else p.m - 1, [call.on(*tensors)])
