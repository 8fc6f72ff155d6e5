"""Every target's default plans compile to sound kernels, with no GPU at hand."""

import json
import math
import re
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from helpers import H100, python
from hypothesis import given, settings
from hypothesis import strategies as st

from gemmery import planner
from gemmery.bench.cases import LAYOUTS, Case
from gemmery.bench.inspection import parse_target
from gemmery.families import portable
from gemmery.families.portable.tiling import Tiling
from gemmery.planner import policy
from gemmery.runtime import device as devices
from gemmery.runtime import nvrtc, triton_driver
from gemmery.runtime.triton_kernel import Descriptor
from gemmery.search.bound import lower_bound
from gemmery.values import mfma
from gemmery.values.gpu import identify, known_gpus
from gemmery.values.launches import Address
from gemmery.values.target import TARGETS, matrix_instructions

pytest.importorskip("triton")
CDNA = [arch for arch in TARGETS if arch.startswith("gfx9")]
SHARED_KIB = dict(sm_80=163, sm_89=99, sm_90=227, sm_100=227, gfx908=64, gfx90a=64, gfx942=64, gfx950=160)  # noqa: C408
# A few plans stand for these, since each shares its tiles with a target above.
CONSUMERS = {"sm_86": 99, "sm_120": 99, "gfx1100": 64, "gfx1201": 64}
SHARED_KIB |= CONSUMERS
DTYPES = ("int8", "bf16", "fp16", "fp32")
# Each dtype at both sizes, and in both layouts.
DEFAULTS = [
    f"matmul {name} {('nn', 'nt')[(i + j) % 2]} {size}"
    for i, name in enumerate(DTYPES)
    for j, size in enumerate((1024, 4096))
]

# A line is a case, and may end in choices that the plan must have.
INSPECT = """
import json, sys
from unittest import mock
from gemmery import planner
from gemmery.bench import inspection
from gemmery.bench.cases import Case

gpu = inspection.parse_target(sys.argv[1])
for line in sys.argv[2:]:
    case, wanted = Case.parse(" ".join(line.split()[:4])), json.loads("".join(line.split()[4:]) or "{}")
    plans = [plan for plan in planner.ranking(case.problem, gpu) if wanted.items() <= plan.config.items()]
    with mock.patch.object(inspection, "_plan", (lambda *_: plans[0]) if wanted else inspection._plan):
        print(json.dumps(inspection.kernels(case, gpu, assembly=True)))
"""


def inspected(arch, lines, folder):
    """In a process of its own, since this one may be interpreting."""
    done = python("-c", INSPECT, arch, *lines, XDG_CACHE_HOME=folder, TRITON_CACHE_DIR=folder / "triton")
    assert done.returncode == 0, done.stderr
    reports = dict(zip(lines, map(json.loads, done.stdout.splitlines()), strict=True))
    for line, report in reports.items():
        for kernel in (report, *report["other_kernels"]):
            assert kernel["spills"] == 0 < kernel["registers"], (line, report["plan"])
            assert kernel["shared_bytes"] <= SHARED_KIB[arch] << 10 and kernel["occupancy"]["blocks"], line
    return reports


@pytest.mark.parametrize("arch", [arch for arch in TARGETS if arch not in (*CDNA, *CONSUMERS)])
def test_nvidias_default_plans(arch, tmp_path):
    for line, report in inspected(arch, DEFAULTS, tmp_path).items():
        assert report["plan"]["family"] == ("hopper" if arch == "sm_90" and nvrtc.version() else "portable")
        if report["plan"]["precision"] == "ieee":
            assert "FFMA" in report["assembly"] and not report["instructions"]
        else:
            wanted = "(UTC)?IG?MMA" if "int8" in line else "(UTC)?HG?MMA"
            assert report["instructions"] and all(re.match(wanted, name) for name in report["instructions"])


@pytest.mark.parametrize("arch", CONSUMERS)
def test_consumer_cards_default_plans(arch, tmp_path):
    lines = ["matmul int8 nn 1024", "matmul bf16 nt 4096", "matmul fp32 nn 1024"]
    for line, report in inspected(arch, lines, tmp_path).items():
        assert (report["bound"] is None) == arch.startswith("gfx"), "only NVIDIA's rates are on record"
        if report["plan"]["precision"] != "ieee":
            wanted = "v_wmma_" if arch.startswith("gfx") else "IMMA" if "int8" in line else "HMMA"
            assert report["instructions"] and all(name.startswith(wanted) for name in report["instructions"])


@pytest.mark.parametrize("arch", CDNA)
def test_amds_default_plans_and_every_recorded_instruction(arch, tmp_path):
    gpu, lines = parse_target(arch), [*DEFAULTS]
    others = {"gfx942": ("tf32", "e4m3fnuz", "e5m2fnuz"), "gfx950": ("e4m3",)}.get(arch, ())
    lines += [f"matmul {name} nt 1024" for name in (*others, *["fp64"] * (arch != "gfx908"))]
    lines += [f'matmul {name} nt 1024 {{"instruction": 32, "tile_n": 64}}' for name in (*DTYPES, *others)]
    lines += ['matmul fp16 nt 1024 {"waves_per_eu": 2}']
    used = set()
    for line, report in inspected(arch, lines, tmp_path).items():
        config, problem = report["plan"]["config"], Case.parse(" ".join(line.split()[:4])).problem
        (wanted,) = (x.name for x in matrix_instructions(problem, gpu) if x.size == config["instruction"])
        assert list(report["instructions"]) == [wanted], line
        assert report["threads"] == 64 * config["warps"] and report["bound"]["bottleneck"] == "matrix cores"
        assert report["shared_bytes"] <= Tiling(problem, gpu, config).shared_bytes, line
        used.add(wanted)
    # A mixed pair of float8 dtypes differs only in its name.
    assert used == {x.name for x in mfma.instructions() if x.arch == arch and x.a == x.b}


OCCUPANCY = """
import re, sys
from gemmery import planner
from gemmery.families import FAMILIES
from gemmery.bench.cases import Case
from gemmery.bench.inspection import parse_target
from gemmery.runtime import listing
from gemmery.values.target import TARGETS

for arch, line in (word.split(" ", 1) for word in sys.argv[1:]):
    gpu, problem = parse_target(arch), Case.parse(line).problem
    plan = planner.own_plan(problem, gpu)
    for binary in plan.compile(problem, gpu):
        found = listing.read(binary)
        ours = min(TARGETS[arch].resident_blocks(4, found.registers, 0).values())
        assert ours == int(re.search(r"; Occupancy: (\\d+)", binary.assembly)[1]), (arch, line)
        assert not found.spills, (arch, line)
"""


def test_other_operations_compile_for_amd_and_llvm_counts_the_same_occupancy(tmp_path):
    lines = [
        "gfx908 matmul fp64 tn 200",
        "gfx908 gesummv fp32 tn 4096",
        "gfx90a linear bf16 nt 999",
        "gfx90a scaled e5m2 nt 64",
        "gfx942 gated_linear fp16 nt 8x64x65536",
        "gfx942 matmul fp16x3 tt 256",
        "gfx942 gemm fp32 tn 4095",  # its accumulators pass through LDS, which the largest tile overfills
        "gfx950 gemv e4m3fnuz nn 4096",
        "gfx950 axpy bf16 nn 4096",
    ]
    done = python("-c", OCCUPANCY, *lines, TRITON_CACHE_DIR=tmp_path)
    assert done.returncode == 0, done.stderr


sizes = st.one_of(st.just(1), st.integers(1, 300), st.integers(1, 70_000))


@settings(max_examples=100)
@given(
    st.sampled_from([gpu for gpu in known_gpus().values() if gpu.arch in CDNA]),
    st.sampled_from(
        ["matmul int8", "matmul fp32", "matmul tf32", "gemm fp64", "gated_linear bf16", "scaled e5m2"]
    ),
    st.sampled_from(LAYOUTS),
    st.tuples(sizes, sizes, sizes),
    st.booleans(),
)
def test_every_problem_has_cdna_plans_and_they_fit(gpu, kind, layout, shape, invariant):
    problem = replace(
        Case.parse(f"{kind} {layout} {'x'.join(map(str, shape))}").problem, batch_invariant=invariant
    )
    plan = planner.own_plan(problem, gpu)
    problem = plan.applied_to(problem)
    t = Tiling(problem, gpu, portable.space(problem, gpu).columns)
    assert (t.shared_bytes <= gpu.shared_bytes).all() and (64 * t.warps <= 1024).all()
    assert plan.precision in (None, "ieee", "tf32") and plan.estimate_us >= lower_bound(problem, gpu).time_us
    assert not invariant or len(set(zip(t.m, t.n, t.k, t.splits, t.instruction, strict=True))) == 1
    assert policy.untuned(replace(problem, batch_invariant=False), gpu, "auto").family == planner.VENDOR


@pytest.mark.parametrize("arch", CDNA)
def test_the_space_has_each_choice(arch):
    columns = portable.space(Case.parse("matmul int8 nt 1024").problem, parse_target(arch)).columns
    assert set(columns["instruction"]) == {16, 32}
    assert all(len(set(values)) > 1 for values in columns.values())


@pytest.mark.parametrize(
    ("target", "own", "others"),
    [
        ("MI250X", (), ("e4m3", "e4m3fnuz")),
        ("MI300X", ("e5m2fnuz",), ("e5m2",)),
        ("MI355X", ("e5m2",), ("e5m2fnuz",)),
    ],
)
def test_only_a_chips_own_float8_goes_to_its_matrix_cores_as_it_is(target, own, others):
    gpu = parse_target(target)
    half_us = lower_bound(Case.parse("matmul fp16 nt 4096").problem, gpu).time_us
    for name in (*own, *others):
        problem = Case.parse(f"matmul {name} nt 4096").problem
        (step,) = planner.own_plan(problem, gpu).launches(problem, gpu)
        assert step.call.form.widens == (name in others)
        assert lower_bound(problem, gpu).time_us == pytest.approx(half_us / (2 if name in own else 1))


def test_a_radeon_has_a_batch_invariant_plan_for_float64():
    problem = replace(Case.parse("matmul fp64 nt 256").problem, batch_invariant=True)
    assert planner.own_plan(problem, parse_target("gfx1100")).family == "portable"


def test_what_a_gpu_cannot_do_is_left_to_pytorch():
    for gpu, line in [(H100, "e4m3fnuz"), (parse_target("A100"), "e4m3"), (parse_target("MI210"), "bf16x6")]:
        assert (
            policy.untuned(Case.parse(f"matmul {line} nt 256").problem, gpu, "own").family == planner.VENDOR
        )


def test_buffer_instructions_are_only_for_tensors_under_2_gib():
    gpu = parse_target("gfx942")
    for shape, near in [("32767x32768x64", True), ("32768x32768x64", False), ("64x32768x32768", False)]:
        problem = Case.parse(f"matmul fp16 nt {shape}").problem
        assert planner.own_plan(problem, gpu).launches(problem, gpu)[0].call.near == near


@pytest.mark.parametrize(
    ("name", "arch", "units", "record", "shared_kib"),
    [
        ("AMD Instinct MI250X/MI250", "gfx90a:sramecc+:xnack-", 110, "AMD Instinct MI250X", 64),
        ("AMD Instinct MI250X/MI250", "gfx90a:sramecc+:xnack-", 104, None, 64),
        ("", "gfx950:sramecc+:xnack-", 256, None, 160),
        ("AMD Instinct MI300X VF", "gfx942:sramecc+:xnack-", 304, "AMD Instinct MI300X", 64),
        ("AMD Radeon RX 7900 XTX", "gfx1100", 48, None, 64),
    ],
)
def test_what_rocm_reports_is_recognised_and_gets_a_plan(name, arch, units, record, shared_kib, monkeypatch):
    facts = SimpleNamespace(name=name, gcnArchName=arch, multi_processor_count=units, L2_cache_size=4 << 20)
    monkeypatch.setattr(torch.version, "hip", "7.0")
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: facts)
    gpu = devices._whole.__wrapped__(torch.device("cuda", 0))
    assert (gpu.name, gpu.known, gpu.shared_bytes) == (record or name, bool(record), shared_kib << 10)
    config = planner.own_plan(Case.parse("matmul fp16 nt 1024").problem, gpu).config
    assert ("instruction" in config) == (gpu.lanes == 64) == ("Radeon" not in name)


@pytest.mark.parametrize("gpu", known_gpus().values(), ids=known_gpus())
def test_a_gpus_record_agrees_with_its_architectures(gpu):
    target = TARGETS[gpu.arch]
    assert gpu.shared_bytes == (target.shared_kib << 10) - target.reserved_bytes == SHARED_KIB[gpu.arch] << 10
    assert parse_target(gpu.name) is gpu and known_gpus()[target.gpu].arch == gpu.arch
    # A unit does a power of two of operations in a cycle, so a peak for another clock stands out.
    for arithmetic in gpu.peak_tflops:
        rate = gpu.flops_per_cycle(arithmetic)
        assert rate == pytest.approx(2 ** round(math.log2(rate)), rel=0.01), arithmetic


@pytest.mark.parametrize(
    ("name", "sms", "mhz", "float16", "float64"),
    [
        ("NVIDIA H100 PCIe", 114, 1755, 756, 47),
        ("NVIDIA H100 80GB HBM3 MIG 1g.10gb", 16, 1980, 120, 7.5),
        ("NVIDIA H200 NVL", 132, 1785, 892, 56),
        ("NVIDIA GH200 480GB", 132, 1980, 989, 62),
        ("NVIDIA H800", 132, 1980, 989, 1),
        ("NVIDIA H20-3e", 78, 1980, 148, 1.1),
    ],
)
def test_every_hopper_part_has_its_own_rates(name, sms, mhz, float16, float64, monkeypatch):
    facts = SimpleNamespace(name=name, major=9, minor=0, multi_processor_count=sms, clock_rate=1000 * mhz)
    vars(facts).update(
        shared_memory_per_block_optin=232448,
        L2_cache_size=50 << 20,
        memory_clock_rate=1593000,
        memory_bus_width=5120,
    )
    monkeypatch.setattr(torch.version, "hip", None)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: facts)
    gpu = devices._whole.__wrapped__(torch.device("cuda", 0))
    assert (gpu.sms, round(gpu.dram_gb_per_s)) == (sms, 2039)
    assert [gpu.peak_tflops[x] for x in ("float16", "float64")] == pytest.approx([float16, float64], rel=0.05)
    # Only those with the H100's tensor cores can use its calibration data.
    chosen = policy.untuned(Case.parse("matmul bf16 nt 4095").problem, gpu, "auto")
    assert (chosen.family == planner.VENDOR) == ("H20-" in name or not nvrtc.version())


def test_a_client_of_mps_has_a_part_of_the_gpu_under_another_name():
    part = identify(H100.name, "sm_90", 32, H100.shared_bytes, H100.l2_bytes)
    assert (part.name, part.sms, part.clusters[:2]) == (f"{H100.name} (32 SMs)", 32, (32, 16))
    problem = Case.parse("matmul bf16 nt 4096").problem
    assert lower_bound(problem, part).time_us == pytest.approx(lower_bound(problem, H100).time_us * 132 / 32)
    assert planner.own_plan(problem, part).estimate_us > 3 * planner.own_plan(problem, H100).estimate_us


@pytest.mark.parametrize(
    ("target", "rows", "cleared"), [("sm_100", 64, True), ("sm_100", 1024, False), ("sm_90", 64, False)]
)
def test_blackwell_gets_the_workaround_for_small_tensor_maps(target, rows, cleared, monkeypatch):
    driver = pytest.importorskip("gemmery.runtime.driver")
    descriptor = Descriptor(0, (1, rows, 64), (rows * 72, 72, 1), (1, 64, 64))
    layout = {"elem_size": 2, "block_size": descriptor.box, "swizzle": 3}
    found = triton_driver._tensor_map(descriptor, Address("a"), layout, parse_target(target))
    parameters = driver.Parameters(bytes(8), b"\xff" * 128)
    monkeypatch.setattr(driver.Descriptor, "_encode", lambda *_: None)
    driver.Descriptor(found, parameters, 64).point_at(4096)
    assert int.from_bytes(parameters.memory[64:], "little") == 2**1024 - 1 - (cleared << 85)


@pytest.mark.skipif(not nvrtc.version(), reason="needs NVRTC")
def test_inspect_shows_a_decode_plan_with_its_prefetching_kernel(tmp_path):
    report = inspected("sm_90", ["matmul bf16 nt 16x4096x4096"], tmp_path)["matmul bf16 nt 16x4096x4096"]
    assert all(kernel["occupancy"]["warps"] > 0 for kernel in (report, *report["other_kernels"]))


def test_inspect_as_a_user_runs_it(tmp_path):
    """Under the backend that would switch the interpreter on."""
    flags = "--target", "mi300x", "--dtype", "e5m2", "--shape", "16x16x9999", "--asm"
    done = python("-m", "gemmery", "inspect", *flags, GEMMERY_BACKEND="own", TRITON_CACHE_DIR=tmp_path)
    for words in (
        "× v_mfma_f32_16x16x16_f16",
        "add_parts",
        "waves on each compute unit",
        "widened",
        "s_endpgm",
    ):
        assert words in done.stdout, done.stderr


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--target gfx9", "gfx942, gfx950, gfx1100, gfx1201, H100"),
        ("--target gfx90a --dtype int4", "int8"),
        ("--target gfx90a --shape 0", "bad size"),
        ("--target gfx90a --shape 999999999999", "too large"),
        ("--target gfx90a --dtype int8 --op linear", "does not take int8"),
        ("--target gfx90a --family hopper", "no plan"),
        ("--target gfx90a --family other", "portable"),
        ("--target sm_80 --dtype e4m3", "no plan"),
        ("--layout 16x16x4_f32", "try v_mfma_f32_16x16x4f32, v_mfma_f32_16x16x4_f32\n"),
        ("--layout v_mfma_f32_16x16x4f32 --asm", "by itself"),
    ],
)
def test_a_mistake_gets_one_line(flags, words, command):
    status, out, errors = command("inspect", *flags.split())
    assert (status, out, errors.count("\n")) == (2, "", 1) and words in errors
