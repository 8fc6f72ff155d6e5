"""What reaches the CUDA driver. `anywhere/test_replay.py` runs these with the extension and without."""

import contextlib
import ctypes
import os
import struct
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import NamedTuple

import pytest
import stubbed
import torch
from helpers import H100
from stubbed import CLUSTER, OVERLAP, recorded
from torch.utils.flop_counter import FlopCounterMode

import gemmery
from gemmery import planner
from gemmery.bench.cases import Case
from gemmery.families import hopper
from gemmery.families.cuda.structs import struct as kernel_struct
from gemmery.families.hopper.arguments import arguments_type
from gemmery.integration import enable
from gemmery.ops import dispatch, layers, linear_node, planes
from gemmery.ops.loss import call as loss_call
from gemmery.ops.loss.launches import DryRun
from gemmery.ops.operation import Settings
from gemmery.planner import ranges, speedups, stored, tables
from gemmery.runtime import background, guards, python_replay, replay, torch_private, triton_driver
from gemmery.runtime import device as devices
from gemmery.values.launches import ONE, Address, Counter, CudaStep, Parameter, Scalar, TensorMap, Workspace

CPU, NATIVE = torch.device("cpu"), bool(os.environ["STUB_NATIVE"])
native_only = pytest.mark.skipif(not NATIVE, reason="needs the extension")


class Source(NamedTuple):
    def cubin(self):
        return b"code"


def no_code(call, gpu):
    return {"descriptors": (), "parameters": 0, "shared_bytes": 0}, b""


def blank(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype)


def step(*values, **more):
    name = "".join(code for code, _ in values)
    return CudaStep(Source(), name, (3, 2, 1), 128, tuple(Parameter.of(*x) for x in values), **more)


def map_of(role):
    return "128s", TensorMap(Address(role, 32), "UINT16", (64, 5, 1), (128, 640), (64, 8, 1))


def numbers(launch, codes):
    return [struct.unpack_from(code, x)[0] for code, x in zip(codes, launch.parameters, strict=True)]


@pytest.fixture(autouse=True)
def own_kernels(monkeypatch):
    monkeypatch.setattr(dispatch, "calls", {})
    with gemmery.options(backend="own"):
        yield


def test_the_extension_is_used_where_it_is_built():
    call = replay.Program([step(("P", Address("x")))], (), ["x"], H100, CPU).call()
    assert bool(guards.extension) == (type(call).__name__ == "Replay") == NATIVE


def test_every_kind_of_patch():
    values = ("i", 7), ("f", Scalar(1)), ("d", Scalar(0, "d")), ("f", Scalar(ONE)), ("P", Address("y", 48))
    first = step(*values, map_of("x"), ("i", Counter(lambda stream: stream + 1)), cluster=(3, 1, 1))
    launch = replay.bind([first, step(("P", Address("x")), shared_bytes=99, overlaps=False)], "xy", H100, CPU)
    for stream, x, y in [(0, blank(400), blank(99)), (40, blank(400), blank(99))]:
        stubbed.streams[None] = stream
        with recorded() as found:
            launch((x, y), 0.1, 1e300)
        stubbed.streams[None] = 0
        assert numbers(found[0], "ifdfPPi") == [
            7,
            torch.inf,
            0.1,
            1,
            y.data_ptr() + 48,
            x.data_ptr() + 32,
            stream + 1,
        ]
        # As the stub lays a tensor map out: element, shape, strides, box, steps, and the modes as digits.
        assert struct.unpack_from("13Q", found[0].parameters[5], 8) == (
            1,
            64,
            5,
            1,
            128,
            640,
            64,
            8,
            1,
            1,
            1,
            1,
            30320,
        )
        assert found[0][1:4] == ((3, 2, 1, 128, 1, 1, 0), stream or None, {CLUSTER: (3, 1, 1), OVERLAP: (1,)})
        assert (found[1].sizes[-1], found[1].attributes, numbers(found[1], "P")) == (99, {}, [x.data_ptr()])


def test_results_and_workspaces_are_allocated_and_let_go():
    kept, early, late = Workspace(1000), Workspace(4000), Workspace(3000)
    steps = [step(*(("P", Address(x)) for x in places)) for places in ((kept, early, "y"), (kept, late, "z"))]
    program = replay.Program(steps, "yz", (), H100, CPU)
    with recorded() as found:
        y, z = program.call([lambda: blank(2), lambda: blank(3)], several=True)((), None)
    (kept_at, early_at, y_at), (again_at, late_at, z_at) = (numbers(x, "PPP") for x in found)
    assert (y_at, z_at, again_at, late_at) == (y.data_ptr(), z.data_ptr(), kept_at, early_at)
    assert (kept_at - early_at, program.workspace_bytes) == (4096, 5120)
    watched = weakref.ref(y)
    del y
    assert watched() is None


@native_only
@pytest.mark.parametrize(
    "line",
    [
        "matmul bf16 nt 300x1024x4096",
        "gemm fp16x3 nn 523x1001x777",
        "matmul fp32 nt 32768x768x3072",
        "gated_linear bf16 nt 16x4096x4096",
        "grouped_mm bf16 nt 8x64x256x2048",
    ],
)
def test_c_and_python_make_the_same_launches(line, monkeypatch):
    problem, workspace = Case.parse(line).problem, blank(16)
    monkeypatch.setattr(devices, "allocator", lambda *_: lambda: workspace)
    ways = {(x.family, *map(x.config.get, ("swapped", "sliced"))): x for x in planner.ranking(problem, H100)}
    for plan in (x for x in ways.values() if x.family.startswith("hopper")):
        program = replay.Program(plan.launches(problem, H100), (), list(problem.operands), H100, CPU)
        in_c, program._native = program.call(), None
        in_python = program.call()
        for tensors in [[blank(16) for _ in problem.operands] for _ in range(2)]:
            with recorded() as ours:
                in_c(tensors, None, 0.5, 2)
            with recorded() as theirs:
                in_python(tensors, None, 0.5, 2)
            assert ours == theirs != []


def test_a_gemm_gets_its_own_tensors():
    layer = gemmery.accelerate(torch.nn.Sequential(torch.nn.Linear(256, 4096, dtype=torch.bfloat16)))[0]
    kind = arguments_type(Case.parse("linear bf16 nt 8").problem)
    for x in [blank(2, 2048, 256), blank(2, 2048, 256)]:
        with torch.no_grad(), recorded() as found:
            y = layer(x)
        *operands, out, bias = kind.from_buffer_copy(found[0].parameters[0]).data
        assert {*operands} == {x.data_ptr(), layer.weight.data_ptr()}
        assert (y.shape, out, bias) == ((2, 2048, 4096), y.data_ptr(), layer.bias.data_ptr())


@pytest.mark.parametrize(
    "line",
    [
        "linear bf16 nt 24x4096x4096",
        "matmul bf16 nt 304x1024x4096",
        "gated_linear bf16 nt 320x14336x4096",
        "matmul bf16 nt 1024x1024x1001",
        "matmul fp32 nt 1024x768x768",
        "matmul fp32 nt 32768x768x3072",
    ],
)
def test_a_longer_list_gets_the_extents_and_boxes_of_one_built_for_the_call(line, monkeypatch):
    top, memory = Case.parse(line).problem, blank(16)
    monkeypatch.setattr(devices, "allocator", lambda *_: lambda: memory)

    def extents(plan, problem):
        with recorded() as found:
            plan.build(problem, H100)([memory] * len(problem.operands), 1, 1)
        *_, gemm = (x for x in found if x.name == "gemm")
        args = arguments_type(hopper.as_launched(plan.applied_to(problem), H100, plan.config)[0])
        args = args.from_buffer_copy(gemm.parameters[0])
        pack_type = kernel_struct("PackArguments", "hopper")
        jobs = [pack_type.from_buffer_copy(x.parameters[0]).jobs for x in found if x.name == "pack"]
        # Shape, strides and box. A single batch's stride is never used, nor a box longer than its operand.
        maps = [(*x[2:6], x[6] * (x[4] > 1), *x[7:10]) for x in (args.a, *args.b, *args.out, *args.edges)]
        maps = [x for x in maps if 0 < x[6] <= x[1]]
        return args.m, args.n, maps, list(args.load.trims_edges), [[x.rows for x in each] for each in jobs]

    plans = [x for x in planner.ranking(top, H100) if x.family == "hopper"]
    for plan in {(x.config["swapped"], x.config["sliced"], x.precision): x for x in plans[::-1]}.values():
        ms = ranges.range_of(top.m)
        for problem in (replace(top, m=m) for m in (ms[0], ms[-2], ms[-1])):
            assert extents(replace(plan, ms=ms), problem) == extents(plan, problem), (plan, problem.m)


@pytest.mark.parametrize(
    "line",
    [
        "linear bf16 nt 1024x4096x512",
        "linear bf16 nt 304x1024x8192",
        "matmul fp32 nt 1024x768x768",
        "gated_linear bf16 nt 8192x14336x4096",
        "multi_linear bf16 nt 4096x1024x1024",
        "float8 bf16 nt 1024x4096x512",
    ],
)
def test_a_list_from_a_table_makes_the_same_launches(line, monkeypatch, tmp_path):
    top, memory = Case.parse(line).problem, blank(16)
    top = replace(top, activations="float8") if line.startswith("float8") else top  # with a step of Triton's
    monkeypatch.setattr(triton_driver, "cubin", no_code)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(devices, "allocator", lambda *_: lambda: memory)
    monkeypatch.setattr(background, "submit", lambda *_: None)
    plan, tensors, found = ranges.choose(top, H100, "own"), [blank(16) for _ in top.operands], []
    tables.load(replace(top, m=2), (top.m,), H100, "own", True)
    ranges._for_range.cache_clear()
    monkeypatch.delattr(ranges, "spanning")
    for each in (plan, ranges.choose(top, H100, "own")):
        with recorded() as launches:
            for m in (plan.ms[0], plan.ms[-2], plan.ms[-1]):
                each.build(replace(top, m=m), H100)(tensors, 1, 1)
        found.append((each, launches))
    assert found[0] == found[1] and launches and found[1][0].steps.encoded


def test_a_new_m_in_a_known_range_is_neither_described_nor_built(monkeypatch):
    weight, bias = blank(512, 256), blank(512)
    gemmery.linear(blank(2, 500, 256), weight, bias)
    monkeypatch.delattr(dispatch, "Operation")
    monkeypatch.delattr(layers, "Program")
    with recorded() as found:
        assert gemmery.linear(blank(3, 333, 256), weight, bias).shape == (3, 333, 512)
    args = arguments_type(Case.parse("linear bf16 nt 8").problem).from_buffer_copy(found[0].parameters[0])
    assert {args.m, args.n} == {999, 512}


@native_only
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("way", ["layer", "function"])
@torch.no_grad()
def test_a_resized_call_is_as_one_that_came_first(way, dtype, monkeypatch):
    layer, memory = gemmery.nn.Linear(256, 512, dtype=dtype), blank(2**21, dtype=dtype)
    call = layer if way == "layer" else lambda x: gemmery.linear(x, layer.weight, layer.bias)
    monkeypatch.setattr(triton_driver, "cubin", no_code)

    def launched(x):
        with recorded() as found:
            return call(x).shape, [(one.name, one.sizes, one.constants) for one in found]

    whole = memory.view(4, 2048, 256)
    usual = [memory[: 256 * a * b].view(a, b, 256) for a, b in ((3, 333), (1, 17), (50, 1), (4, 2048))]
    others = [
        whole[:, :3],
        whole[:, 1:],
        whole[:, ::2],
        whole[:1, :16],
        whole[:1, :1].expand(4, 99, 256),
        whole[0],
    ]
    others.append(memory[4 : 4 + 256 * 999].view(3, 333, 256))
    expected = [dispatch.calls.clear() or launched(x) for x in usual + others]
    dispatch.calls.clear()
    launched(memory[: 256 * 600].view(2, 300, 256))
    with monkeypatch.context() as patch:
        patch.delattr(dispatch, "run")
        found = list(map(launched, usual))
    assert found + list(map(launched, others)) == expected


def test_an_addend_with_rows_is_not_taken_for_another_ms():
    weight, c = blank(256, 512), blank(40, 512)
    gemmery.gemm(blank(40, 256), weight, c)
    with pytest.raises(ValueError, match="broadcast"):
        gemmery.gemm(blank(41, 256), weight, c)


@pytest.mark.parametrize("cut", [lambda x: x[:, 0], lambda x: x[:, 1:], lambda x: x.mT.contiguous().mT])
@torch.no_grad()
def test_a_layer_on_a_cut_of_its_sequences_is_not_planned_for_each_length(cut, monkeypatch):
    layer = gemmery.nn.Linear(256, 512, dtype=torch.bfloat16)
    layer(cut(blank(32, 20, 256)))
    monkeypatch.delattr(dispatch, "Operation")
    x = cut(blank(32, 21, 256))
    with recorded() as found:
        assert layer(x).shape == (*x.shape[:-1], 512)
    assert [one.name for one in found] == ["gemm"]


@pytest.mark.parametrize("way", ["layer", "function", "out"])
@torch.no_grad()
def test_a_short_gemm_that_only_ties_is_taken_but_for_a_functions_in_a_graph(way, monkeypatch):
    monkeypatch.setattr(speedups, "forecast", lambda *_: (1.0, 0.9, 0, False))
    monkeypatch.setattr(python_replay, "_add_to_graph", lambda kernel, _, stream: kernel.launch(stream))
    layer, capturing = (
        gemmery.nn.Linear(264, 528, dtype=torch.bfloat16),
        ctypes.c_int.in_dll(stubbed.library, "capturing"),
    )
    call = {
        "layer": layer,
        "function": lambda x: gemmery.linear(x, layer.weight, layer.bias),
        "out": lambda x: gemmery.gemm(x, layer.weight.T, bias=layer.bias, out=blank(len(x), 528)),
    }[way]
    monkeypatch.setitem(stubbed.streams, None, 5)
    monkeypatch.setattr(devices, "capturing", lambda: capturing.value)
    with gemmery.options(backend="auto"):
        for capturing.value in (0, 1, 0):
            with recorded() as found:
                results = [call(torch.zeros(m, 264, dtype=torch.bfloat16)) for m in (40, 41)]
            if capturing.value and way != "layer":
                assert not found and all(y.eq(layer.bias).all() for y in results)
            else:
                assert len(found) == 2
        assert "outside a CUDA graph" in gemmery.explain(blank(40, 264), layer.weight.T).plan.reason
        assert not gemmery.explain(blank(40000, 2048), blank(2048, 2048)).plan.if_eager


@torch.no_grad()
def test_enable_passes_each_operand_and_tells_a_gram_matrix_from_its_like(monkeypatch):
    monkeypatch.setattr(
        dispatch,
        "observer",
        type("Observer", (), dict.fromkeys(("chosen", "planned"), lambda *args: args[-1]))(),
    )
    a, b, c, bias = blank(2048, 1024), blank(2048, 1024), blank(2048, 2048), blank(2048)
    calls = [
        (torch.mm, a, a.T),
        (torch.mm, a, b.T),
        (torch.addmm, bias, a, a.T),
        (torch.addmm, bias, a, b.T),
        (torch.addmm, c, a, b.T),
    ]
    with gemmery.enable():
        for function, *operands in calls * 2:
            with recorded() as found:
                y = function(*operands)
            assert all(struct.pack("P", x.data_ptr()) in found[0].parameters[0] for x in (y, *operands))


def test_enable_does_not_plan_attentions_short_batches(monkeypatch):
    planned = []
    monkeypatch.setattr(enable, "_gpu_keys", lambda: ("CPU",))
    monkeypatch.setattr(
        dispatch, "prepare", lambda _, x, *a, **k: planned.append(x[0].shape) or (lambda *_: x[0])
    )
    with gemmery.options(backend="auto"), gemmery.enable():
        assert torch.bmm(torch.ones(8, 9, 4), torch.ones(8, 4, 9)).eq(4).all()
        torch.bmm(blank(8, 2048, 2048), blank(8, 2048, 2048))
    assert planned == [(8, 2048, 2048)]


def test_an_out_that_comes_to_overlap_an_input_is_noticed():
    memory, b = blank(3 * 64 * 64), blank(64, 64)
    a = memory[4096:8192].view(64, 64)
    for first, direct in [(0, True), (8, False), (8192, True), (8184, False), (4096, False), (0, True)]:
        out = memory[first : first + 4096].view(64, 64)
        with recorded() as found:
            gemmery.matmul(a, b, out=out)
        args = arguments_type(Case.parse("matmul bf16 nn 8").problem).from_buffer_copy(found[0].parameters[0])
        assert (args.data[2] == out.data_ptr()) == direct


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_a_repeated_call_with_out_is_as_the_first(dtype, monkeypatch):
    a, b, bias, out = (
        blank(1000, 512, dtype=dtype),
        *(blank(*x, dtype=dtype) for x in ((512, 512), (512,), (1000, 512))),
    )
    workspace, found = blank(16), []
    monkeypatch.setattr(devices, "allocator", lambda *_: lambda: workspace)
    for version in (1, 2):
        with recorded() as launches:
            assert gemmery.gemm(a, b, bias=bias, alpha=2, out=out) is out and out._version == version
        found.append(launches)
    assert found[0] == found[1] != []
    with torch.inference_mode():
        frozen = torch.empty_like(out)
        assert gemmery.gemm(a, b, bias=bias, alpha=2, out=frozen) is frozen
    with recorded() as launches, pytest.raises(ValueError, match="inference tensor"):
        gemmery.gemm(a, b, bias=bias, alpha=2, out=frozen)
    assert not launches


def test_threads_without_a_context_share_a_call():
    launch, tensors = replay.bind([step(map_of("x"), ("P", Address("x", 32)))], "x", H100, CPU), blank(8, 400)
    interval_s = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    with recorded() as found, ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda x: [launch([x]) for _ in range(200)], tensors))
    sys.setswitchinterval(interval_s)
    assert sorted(numbers(x, "PP") for x in found) == [
        [x.data_ptr() + 32] * 2 for x in tensors for _ in range(200)
    ]


@native_only
@pytest.mark.parametrize("reason", ["capturing", "other context", "other device"])
def test_what_c_leaves_to_python(reason, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch_private, "current_cuda_device", lambda: current)
    monkeypatch.setattr(replay, "_in_python", lambda *_: lambda *_: "Python")
    monkeypatch.setitem(stubbed.streams, None, 5)
    call, current = replay.Program([step(("P", Address("x")))], (), "x", H100, CPU).call(), 0
    capturing = ctypes.c_int.in_dll(stubbed.library, "capturing")
    assert call([blank(1)], None) == ()
    capturing.value, current = reason == "capturing", int(reason == "other device")
    stubbed.library.cuCtxSetCurrent(ctypes.c_void_p(1 + (reason == "other context")))
    found, capturing.value = call([blank(1)], None), 0
    stubbed.library.cuCtxSetCurrent(ctypes.c_void_p(1))
    assert found == "Python"


def test_errors_reach_the_caller(monkeypatch):
    steps = [step(map_of("x"), ("f", Scalar(0))), step(("P", Address("x")))]
    launch, x = replay.bind(steps, "x", H100, CPU), blank(400)
    with pytest.raises(RuntimeError, match="the CUDA driver reported"):
        launch([x[1:]], 1)  # TMA needs alignment
    for bad in (([], 1), ([x],), (["x"], 1), ([x], "1"), (None, 1)):
        with pytest.raises((IndexError, AttributeError, TypeError, struct.error)):
            launch(*bad)
    monkeypatch.setattr(stubbed, "status", [1])
    with recorded() as found, pytest.raises(RuntimeError, match="the CUDA driver reported"):
        launch([x], 1)
    assert [numbers(one, "Pf") for one in found] == [[x.data_ptr() + 32, 1]]


def test_a_call_that_runs_out_of_memory_has_launched_nothing(monkeypatch):
    def allocator(shape, dtype, device):
        def allocate():
            if dtype == torch.uint8:
                raise torch.OutOfMemoryError
            return torch.empty(shape, dtype=dtype)

        return allocate

    monkeypatch.setattr(devices, "allocator", allocator)
    a, b = torch.ones(2, 1024, 1024)
    with recorded() as found:
        with pytest.raises(torch.OutOfMemoryError):
            gemmery.matmul(a, b)
        with gemmery.options(backend="auto"):
            assert gemmery.explain(a, b).plan.family == "hopper" and gemmery.matmul(a, b).eq(1024).all()
    assert not found


@pytest.mark.filterwarnings("ignore")
def test_the_guard_tells_apart_all_that_a_plan_depends_on():
    (x, y), wide = blank(2, 8, 8, dtype=torch.float32), blank(8, 8, dtype=torch.complex64)
    others = (
        y,
        x,
        y.T,
        y[:4],
        y[None],
        y.int(),
        y.half(),
        y.bfloat16(),
        y.to("meta"),
        y[:0],
        y.new_empty([1] * 200),
    )
    others += (
        y.to(torch.float8_e4m3fn),
        y.to(torch.float8_e5m2),
        y.byte(),
        y.bool(),
        y.new_empty(65)[1:].view(8, 8),
    )
    calls = [((x, other), None) for other in others]
    calls += [
        ((x, y, y), None),
        ((x, y), y),
        ((x, y, None, y), None),
        ((wide, wide), None),
        ((wide, wide.conj()), None),
    ]
    keys = [guards.layout(*call) for call in calls]
    assert len(set(keys) - {None}) == len(calls) and guards.layout([x.clone(), y.clone()], None) == keys[0]
    torch.backends.cuda.matmul.fp32_precision = "tf32"
    with_tf32, torch.backends.cuda.matmul.fp32_precision = guards.layout(*calls[0]), "none"
    assert with_tf32 != keys[0]
    learning = torch.nn.Parameter(y)
    subclass = y.as_subclass(type("Other", (torch.Tensor,), {}))
    for other in (learning, torch._neg_view(y), y.to_sparse(), torch.nested.nested_tensor([y]), subclass, 3):
        assert guards.layout((x, other), None) is None
    with torch.no_grad():
        assert guards.layout((x, learning), None) == guards.layout((x, y), None)


@pytest.mark.parametrize("way", ["layer", "function", "enable"])
def test_a_backward_pass_splits_the_gradient_once(way, monkeypatch):
    observer = type("Observer", (), dict.fromkeys(("chosen", "planned"), lambda *args: args[-1]))
    monkeypatch.setattr(dispatch, "observer", observer())
    x, layer = torch.zeros(1024, 1024, requires_grad=True), torch.nn.Linear(1024, 1024)
    forward = {"layer": gemmery.accelerate, "function": lambda m: lambda x: gemmery.linear(x, m.weight)}
    with (
        gemmery.options(precision="bf16x6"),
        gemmery.enable() if way == "enable" else contextlib.nullcontext(),
    ):
        y = forward.get(way, lambda m: m)(layer)(x)
        with recorded() as found:
            torch.autograd.grad(y, (x, layer.weight), torch.zeros_like(y), retain_graph=True)
            torch.autograd.grad(y, x, torch.zeros_like(y))
    assert [one.sizes[1] for one in found if one.name == "pack"][:2] == [2, 1]  # its operands
    assert not planes._thread.left


@pytest.mark.parametrize(("tokens", "learns"), [(700, True), (700, False), (9000, True)])
def test_the_losss_one_list_makes_the_launches_of_its_separate_calls(monkeypatch, tokens, learns):
    """Only their addresses differ."""
    monkeypatch.setattr(loss_call, "gpu_for", lambda *_: H100)
    monkeypatch.setattr(loss_call.Call, "require_targets", lambda *_: None)
    monkeypatch.setattr(triton_driver, "cubin", no_code)
    x, head = blank(tokens, 64).requires_grad_(), blank(4101, 64).requires_grad_(learns)

    def launches():
        dispatch.calls.clear()
        with recorded() as found:
            gemmery.linear_cross_entropy(
                x, head, blank(tokens, dtype=torch.int64), temperature=0.7
            ).backward()
        return [(each.name, each.sizes, each.attributes, each.constants) for each in found]

    together = launches()
    monkeypatch.setattr(DryRun, "as_one_call", lambda *_: dispatch.declined)
    assert together == launches() and len(together) >= 7


def test_a_weights_gradient_takes_the_stages_that_its_tokens_need():
    arguments = arguments_type(linear_node._weight_problem(512, 1024, torch.bfloat16))
    linear_node._weight_program.cache_clear()
    for k in (512, 513, 700, 767):
        with recorded() as found:
            dispatch.attempt(linear_node._by_columns, (blank(1, k, 512), blank(1, k, 1024)), None, 1, 1)
        given = arguments.from_buffer_copy(found[0].parameters[0])
        assert (given.k, given.k_blocks) == (k, -(-k // 64))
    assert linear_node._weight_program.cache_info().currsize == 1


@native_only
@pytest.mark.filterwarnings("ignore")
def test_a_repeat_notices_whatever_changes_in_its_thread(monkeypatch):
    a, b, settings = blank(64, 64), blank(64, 64), Settings("matmul")

    def repeats(*_):
        found.append(dispatch.repeat(settings, (a, b), None, 1, 1) is not NotImplemented)
        return torch.ones(1)

    def under(context):
        with context:
            repeats()

    def patched(*change):
        with monkeypatch.context() as patch:
            patch.setattr(*change)
            repeats()

    gemmery.matmul(a, b)
    assert torch_private.dispatch_keys_address()
    for change in (
        lambda: under(torch.autocast("cpu")),
        lambda: under(FlopCounterMode(display=False)),
        lambda: under(torch.autograd.forward_ad.dual_level()),
        lambda: under(gemmery.options(batch_invariant=True)),
        lambda: torch.vmap(repeats)(torch.ones(1)),
        lambda: torch.jit.trace(repeats, (a,), check_trace=False),
        lambda: patched(stored, "generation", -1),
        lambda: patched(dispatch, "calls", {}),
        lambda: ThreadPoolExecutor(1).submit(repeats).result(),  # which is outside this one's block
    ):
        found = []
        for attempt in (repeats, change, repeats):
            attempt()
        assert found == [True, False, True]
