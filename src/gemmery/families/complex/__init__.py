"""Complex GEMMs on any GPU, as a plan of plans: see `embedding.py`."""

from collections.abc import Sequence

from gemmery.families.complex.embedding import embedding
from gemmery.runtime.triton_kernel import missing as missing
from gemmery.search.cost import SERIAL, Work
from gemmery.values import dtypes
from gemmery.values.children import EmbeddedGemm
from gemmery.values.gpu import Gpu
from gemmery.values.launches import Step, Steps, Workspace, rebound, sparing
from gemmery.values.problem import SWAPPED_ROLES, Gemm, Problem
from gemmery.values.space import Choices, Config, Space

NAME = "complex"
# From where on it beats cuBLAS on an H100. Each packed element must serve enough outputs, and the GEMM
# must outlast the host's time for it.


def accepts(problem: Problem, gpu: Gpu) -> bool:
    return type(problem) is EmbeddedGemm or (type(problem) is Gemm and problem.a.dtype in dtypes.PARTS)


def children(problem: Problem, gpu: Gpu) -> Sequence[Problem]:
    return [embedding(problem).product]


def space(problem: Problem, gpu: Gpu) -> Space:
    return Space.of(("copies",), [(len(embedding(problem).copies),)])


def work(problem: Problem, gpu: Gpu, choices: Choices) -> Work:
    time_us = 2 * choices["copies"] + embedding(problem).traffic_bytes / gpu.dram_bytes_per_us
    return {SERIAL: {"estimate": time_us}}


def build(problem: Problem, gpu: Gpu, config: Config, *inner: Steps) -> Steps:
    transposed, product, copies = embedding(problem)
    stand_ins = {role: Workspace(length * product.a.element_bytes) for role, (length, _) in copies.items()}
    calls = {role: copy.call(gpu) for role, (_, copy) in copies.items() if copy.written}
    steps: list[Step] = [call.on(role, stand_ins[role]) for role, call in calls.items() if role != "out"]
    steps += rebound(inner[0], stand_ins)
    if "out" in calls:
        steps.append(calls["out"].on(stand_ins["out"], "out"))
    return sparing(0, rebound(steps, SWAPPED_ROLES)) if transposed else steps  # the child's M is then N
