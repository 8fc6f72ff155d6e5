"""A bound is tested as a bound: it never falls as choices are fixed, and no measured time is below it."""

import gzip
import json
from dataclasses import replace

import numpy as np
import pytest
from helpers import H100
from hypothesis import given, settings
from hypothesis import strategies as st

from gemmery.bench.cases import Case
from gemmery.families import FAMILIES
from gemmery.planner import Plan
from gemmery.planner.calibration import FOLDER
from gemmery.planner.candidates import bound, candidates
from gemmery.search.bound import cold_dram_floor, lower_bound
from gemmery.values.gpu import identify, known_gpus

KINDS = [
    "matmul bf16",
    "matmul fp32",
    "matmul fp64",
    "scaled fp8",
    "gated_linear fp16",
    "gemv fp32",
    "axpy bf16",
]
sizes = st.integers(0, 13).flatmap(lambda bits: st.integers(1 << bits, 2 << bits))


def bound_us(problem, gpu, plan):
    """Of one plan, from its family alone."""
    family = FAMILIES[plan.family]
    floors = family.floors(plan.applied_to(problem), gpu, plan.config) if hasattr(family, "floors") else {}
    return float(max([0, *floors.values(), *cold_dram_floor(problem, gpu).values()]))


@settings(max_examples=25)
@given(st.sampled_from(KINDS), st.sampled_from(["nt", "tn"]), sizes, sizes, sizes, st.randoms())
def test_a_partial_choices_bound_holds_for_each_plan_that_completes_it(kind, layout, m, n, k, random):
    problem = Case.parse(f"{kind} {layout} {m}x{n}x{k}").problem
    plans, table = candidates(problem, H100)
    plan = random.choice(plans)
    choices = [("family", plan.family), ("precision", plan.precision), *plan.config.items()]
    random.shuffle(choices)
    path_us = [table.bound(table.under(dict(choices[:count]))).time_us for count in range(len(choices) + 1)]
    assert path_us == sorted(path_us) and path_us[-1] == pytest.approx(bound_us(problem, H100, plan))
    # The roofline knows no family, so it is a check on the family's own count of the arithmetic.
    if problem.op != "axpy":
        assert path_us[-1] >= lower_bound(plan.applied_to(problem), H100).time_us * (1 - 1e-9)


def test_no_shipped_measurement_beats_its_bound():
    """Every plan of each sampled problem counts, whether or not its family still offers it."""
    _, *lines = gzip.decompress((FOLDER / "measurements.jsonl.gz").read_bytes()).splitlines()
    shares = []
    for line in map(json.loads, lines[::10]):
        problem, gpu, unset = Case.parse(line["case"]).problem, known_gpus()[line["gpu"]], {}
        for family, precision, config, time_us in line["timed"]:
            if family not in unset:  # a choice that is newer than a measurement was off in it
                unset[family] = dict.fromkeys(
                    FAMILIES[family].space(replace(problem, precision=precision), gpu).names, 0
                )
            shares.append(
                bound_us(problem, gpu, Plan(family, "", unset[family] | config, precision)) / time_us
            )
    assert 0.8 < max(shares) <= 1


@pytest.mark.parametrize(
    "line, bottleneck",
    [
        ("matmul bf16 nt 4096x4096x4096", "tensor cores"),
        ("matmul ieee nt 4096x4096x4096", "FMA units"),
        ("matmul bf16 nt 1x16384x8192", "DRAM"),
    ],
)
def test_a_bound_names_its_bottleneck(line, bottleneck):
    assert bound(Case.parse(line).problem, H100).bottleneck == bottleneck


def test_narrow_tiles_are_held_back_by_shared_memory():
    _, table = candidates(Case.parse("matmul bf16 nt 256x256x8192").problem, H100)
    narrow = table.under({"family": "hopper", "width": 32, "cluster_k": 1, "sliced": 0})
    assert table.bound(narrow).bottleneck == "shared memory"


def test_bounds_prune_the_plans_that_leave_the_gpu_idle():
    _, table = candidates(Case.parse("matmul bf16 nt 256x256x65536").problem, H100)
    assert np.mean(table.bounds_us > table.estimates_us.min()) > 0.5


def test_overlapping_elements_are_fetched_once():
    problem = Case.parse("matmul bf16 nt 65536x8x8192").problem
    windows = replace(problem, a=problem.a._replace(row_stride=8))
    assert cold_dram_floor(windows, H100)["DRAM"] < 1 < 300 < cold_dram_floor(problem, H100)["DRAM"]


def test_a_gpu_without_a_record_has_no_bounds():
    gpu = identify("unheard of", "sm_86", 80, 100 << 10, 6 << 20)
    assert bound(Case.parse("matmul bf16 nt 4096x4096x4096").problem, gpu) == (0, "nothing")
