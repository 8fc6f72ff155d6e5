"""The planner, for GPUs that need not be present."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from helpers import DEVICE, H100
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import gemmery
from gemmery import planner
from gemmery.bench.cases import LAYOUTS, Case
from gemmery.families import hopper
from gemmery.families.hopper import packing, source
from gemmery.families.hopper.arguments import arguments, grid, shared_bytes
from gemmery.families.hopper.model import SPARE_SMS
from gemmery.families.hopper.slabs import slabs
from gemmery.families.hopper.tiling import Tiling
from gemmery.planner import policy
from gemmery.runtime import nvrtc
from gemmery.search.bound import lower_bound
from gemmery.values.gpu import known_gpus

pytestmark = pytest.mark.skipif(not nvrtc.version(), reason="needs NVRTC")
sizes = st.one_of(st.integers(1, 300), st.integers(1, 400).map(lambda x: 64 * x), st.integers(1, 70_000))


def problem_of(line):
    return Case.parse(line).problem


@settings(max_examples=150)
@given(
    st.sampled_from(
        [
            "matmul bf16",
            "matmul int8",
            "scaled fp8",
            "matmul bf16x6",
            "matmul fp64",
            "gated_linear fp16",
            "gemm fp16x3",
        ]
    ),
    st.sampled_from(LAYOUTS),
    st.tuples(sizes, sizes, sizes),
    st.randoms(),
)
def test_every_problem_has_hopper_plans_and_they_fit(kind, layout, shape, rng):
    problem = problem_of(f"{kind} {layout} {'x'.join(map(str, shape))}")
    assume(hopper.packed_bytes(problem) < 16 << 30)  # the family's limit
    plans = [plan for plan in planner.ranking(problem, H100) if plan.family == "hopper"]
    assert plans and all(0 < plan.estimate_us < np.inf for plan in plans)
    for plan in [plans[0], *rng.sample(plans, min(8, len(plans)))]:
        launched, tiling = hopper.as_launched(problem, H100, plan.config)
        values = arguments(launched, H100, tiling)
        assert shared_bytes(values) <= H100.shared_bytes >> tiling.halved
        assert values.pipeline.stages >= min(2, tiling.steps) and tiling.splits <= values.k_blocks
        assert values.pipeline.a_bytes % 1024 == values.pipeline.b_bytes % 1024 == 0  # whole swizzles
        assert all(blocks % size == 0 for blocks, size in zip(grid(tiling), tiling.cluster, strict=True))
        assert tiling.partials_bytes <= 32 << 20
        if values.load.prefetch_gaps:  # the last run must still lie within the block's own part of K
            last = values.load.prefetch_stages - 1
            assert 2 * last < tiling.k_blocks // tiling.splits
        if problem.mma.planes == 1 and hopper.packed_bytes(problem):
            assert tiling.partials_bytes == 0


@pytest.mark.parametrize(
    ("shape", "count"), [("8192x768x3072", 2), ("8192x50257x768", 4), ("4096", 1), ("1024x64x65536", 1)]
)
def test_a_lopsided_workspace_is_cut_into_slabs_unless_that_costs_waves(shape, count):
    problem = problem_of(f"matmul bf16x6 nt {shape}")
    config = dict.fromkeys(hopper.space(problem, H100).names, 0)
    config |= {"warpgroups": 2, "width": 96, "cluster_m": 2, "cluster_n": 1, "cluster_k": 1}
    pieces = slabs(*hopper.as_launched(problem, H100, config))
    assert len(pieces) == count
    assert sum(slab.problem.m * slab.problem.n for slab in pieces) == problem.m * problem.n
    assert not any(x.offset_bytes % 16 for slab in pieces for x in slab.places.values())


@pytest.mark.parametrize("gpu", [H100, known_gpus()["NVIDIA H200"]], ids=["H100", "H200"])
@pytest.mark.parametrize(
    "weight",
    [
        "nt {}x4096x4096",
        "nt {}x28672x4096",
        "nt {}x4096x14336",
        "nn {}x3072x768",
        "nt {}x50257x768",
        "nt {}x1000x4001",
    ],
)
def test_every_number_of_rows_takes_at_most_a_dozen_kernels(weight, gpu):
    first, kernels = problem_of("matmul bf16 " + weight.format(2)), set()
    for m in [*range(2, 200, 3), *range(200, 4097, 16)]:
        problem = replace(first, m=m)
        plan = planner.own_plan(problem, gpu)
        if plan.family == "hopper":
            kernels.add(source.gemm(*hopper.as_launched(problem, gpu, plan.config)))
            kernels |= {packing.kernel_source(problem)} if hopper.packed_bytes(problem) else set()
        else:
            kernels.add((*list(plan.config.values())[:3], plan.config["splits"] > 1))
    assert len(kernels) <= 12


@pytest.mark.parametrize("name", ["bf16", "fp32", "fp64"])
def test_batch_invariance_fixes_the_method_and_never_splits(name):
    methods = set()
    for m in (1, 7, 64, 3000):
        problem = replace(problem_of(f"matmul {name} nt {m}x256x32768"), batch_invariant=True)
        assert policy.untuned(problem, H100, "auto").family != planner.VENDOR
        for plan in planner.ranking(problem, H100):
            methods.add((plan.family, plan.precision, plan.config["cluster_k"], plan.config["sliced"]))
    assert len(methods) == 1


@pytest.mark.parametrize(("n", "halved", "lead"), [(6144, 1, 64), (4096, 1, 19), (6144, 0, 27)])
def test_a_long_read_with_room_beside_it_lets_the_next_kernel_start_at_once(n, halved, lead):
    problem = problem_of(f"matmul bf16 nt 16x{n}x4096")
    config = dict.fromkeys(hopper.space(problem, H100).names, 0)
    config |= {"warpgroups": 1, "width": 48, "cluster_m": 1, "cluster_n": 1, "cluster_k": 1, "halved": halved}
    gpu = known_gpus()["NVIDIA H200"]
    launched, tiling = hopper.as_launched(problem, gpu, config)
    assert arguments(launched, gpu, tiling).load.lead_stages == lead


def test_the_model_knows_the_regimes():
    def pick(line):
        return planner.own_plan(problem_of(f"matmul {line}"), H100)

    assert pick("bf16 nt 8192").config["warpgroups"] >= 2 and pick("bf16 nt 8192").config["width"] >= 192
    assert pick("bf16 nt 128x128x131072").config["sliced"]
    assert pick("bf16 nt 4x4096x4096").config["warpgroups"] == 1
    assert (pick("fp32 nn 4096").family, pick("fp32 nn 4096").precision) == ("hopper", "bf16x6")
    assert pick("fp32 nn 32x32x16").precision == "ieee"


@pytest.mark.parametrize("name", ["NVIDIA H100 80GB HBM3", "NVIDIA H200"])
def test_pytorch_keeps_large_float64_gemms_that_fuse_nothing(name):
    def family(line):
        return policy.choose(Case.parse(line).problem, known_gpus()[name], "auto").family

    shapes = "2048", "4096", "6144", "8192", "8192x8192x1024"
    assert {family(f"{op} fp64 nt {shape}") for op in ("matmul", "addmm") for shape in shapes} == {"vendor"}
    assert family("linear fp64 nt 2816x1920x2112") != "vendor"


def test_bounds_name_their_bottleneck():
    cube, row = (
        lower_bound(problem_of(f"matmul bf16 nt {shape}"), H100) for shape in ("4096", "1x131072x4096")
    )
    assert cube == (pytest.approx(2 * 4096**3 / (132 * 4096 * 1980), rel=1e-3), "tensor cores")
    assert row.bottleneck == "DRAM" and 280 < row.time_us < 2**30 / H100.dram_bytes_per_us


def test_a_gpu_record_checks_itself():
    with pytest.raises(ValueError, match=r"no source for .*l2_bytes"):
        replace(H100, sources={"arch": "a manual"})
    with pytest.raises(ValueError, match="clusters"):
        replace(H100, sms=100)


def test_explain_says_what_runs_and_why():
    a = torch.ones(3, 40, 24, device=DEVICE)
    text = repr(gemmery.explain(a, a[0].T))
    assert "float32 nt 120x40x24" in text and "the model ranks it first" in text and "lower bound" in text
    with gemmery.options(backend="vendor"):
        assert "the backend is 'vendor'" in repr(gemmery.explain(a, a[0].T))


@pytest.mark.parametrize("gpu", [H100, known_gpus()["NVIDIA H200"]], ids=lambda gpu: gpu.name)
@pytest.mark.parametrize("shape", ["16x4096x4096", "1x4096x4096", "4x2048x8192", "16x28672x4096"])
def test_decoding_leaves_sms_for_a_collective(shape, gpu):
    problem = Case.parse(f"matmul bf16 nt {shape}").problem
    tiling = Tiling(problem, gpu, planner.own_plan(problem, gpu).config)
    assert not gpu.sms - SPARE_SMS < tiling.tiles * tiling.cluster_size * tiling.slices <= gpu.sms


@pytest.mark.parametrize("m", [1, 128, 640, 4096])
def test_auto_takes_block_scales_at_any_number_of_rows(m):
    assert policy.untuned(problem_of(f"block_scaled fp8 nt {m}x4096x7168"), H100, "auto").family == "hopper"


@pytest.mark.parametrize("shape", ["100x1000x4112", "2048x4096x128", "2048x4096x1024", "4096x4096x8192"])
def test_block_scales_fit_beside_the_stages_and_staging_buffers(shape):
    problem = problem_of(f"block_scaled fp8 nt {shape}")
    for config in hopper.space(problem, H100):
        launched, tiling = hopper.as_launched(problem, H100, config)
        values = arguments(launched, H100, tiling)
        stages_bytes = values.pipeline.stages * (tiling.stage_bytes + tiling.scale_bytes)
        assert stages_bytes + values.store.staging_buffers * tiling.tail_bytes <= values.pipeline.barriers_at
        assert shared_bytes(values) <= H100.shared_bytes >> tiling.halved
