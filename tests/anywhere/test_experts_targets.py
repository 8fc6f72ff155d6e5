"""The kernels of grouped products and of experts compile for each kind of target, with no GPU at hand."""

import json

import pytest
from helpers import H100, gemm_source, python

from gemmery import planner
from gemmery.bench.cases import Case
from gemmery.families.hopper import grouped, source
from gemmery.runtime import nvrtc

COMPILE = """
import json, sys
from gemmery.bench import inspection
from gemmery.bench.cases import Case

gpu = inspection.parse_target(sys.argv[1])
for line in sys.argv[2:]:
    print(json.dumps(inspection.kernels(Case.parse(line), gpu)))
"""


@pytest.mark.parametrize(
    "arch, lines",
    [
        ("sm_80", ["moe bf16 nt 64x64x768x2048"]),
        ("gfx942", ["moe bf16 nt 64x1x768x2048", "grouped_mm fp16 tn 8x256x256x100"]),
    ],
)
def test_default_plans_do_not_spill(arch, lines, tmp_path):
    done = python("-c", COMPILE, arch, *lines, XDG_CACHE_HOME=tmp_path, TRITON_CACHE_DIR=tmp_path / "triton")
    assert done.returncode == 0, done.stderr
    for _, report in zip(lines, map(json.loads, done.stdout.splitlines()), strict=True):
        for kernel in (report, *report["other_kernels"]):
            assert kernel["spills"] == 0 < kernel["registers"], report["plan"]


@pytest.mark.skipif(grouped.missing(H100) is not None, reason="needs NVRTC")
def test_hoppers_gathering_kernel_neither_spills_nor_serialises():
    problem = Case.parse("moe bf16 nt 128x4096x768x2048").problem.products[0]
    found = gemm_source(planner.own_plan(problem, H100).launches(problem, H100))
    _, log = nvrtc.run(found.main, found.files, (*nvrtc.flags(source.ARCH), "--ptxas-options=-v"))
    assert " 0 bytes spill stores" in log and "serialized" not in log and "warning" not in log, log


def test_the_width_of_a_tile_follows_the_size_of_a_group():
    problems = (Case.parse(f"grouped_mm bf16 nt 64x{rows}x2048x2048").problem for rows in (1, 1024))
    few, many = (planner.own_plan(problem, H100) for problem in problems)
    assert few.family == many.family == grouped.NAME
    assert few.config["width"] <= 64 < many.config["width"]
