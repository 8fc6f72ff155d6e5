"""In a CUDA graph a product starts beside the kernels before it, and still sees all that they write."""

import ctypes
import struct
from functools import partial

import pytest
import torch
from helpers import assert_product, following, plans_for, python, random

import gemmery
from gemmery.runtime import nvrtc
from gemmery.runtime.timer import Stopwatch

# Stand-ins for other libraries' kernels. The first is named as Inductor names its own.
FOREIGN = """
extern "C" __global__ void triton_poi_late_copy(int* to, const int* from, int count) {
  for (const long long start = clock64(); clock64() - start < 300000;) {}
  for (int i = threadIdx.x; i < count; i += blockDim.x) to[i] = from[i];
}

extern "C" __global__ void collective(volatile int* flags, int launches_dependents) {
  if (launches_dependents) asm volatile("griddepcontrol.launch_dependents;");
  for (const long long start = clock64(); clock64() - start < 400000000;)
    if (flags[0]) return;
  flags[1] = 1;  // it gave up
}"""


@pytest.fixture(autouse=True)
def with_cuda_13():
    from gemmery.runtime import capture

    if not capture.supported():
        pytest.skip("needs CUDA 13")


def launch_foreign(name, blocks, threads, *values):
    from cuda.bindings import driver as cuda

    from gemmery.runtime import driver

    kernel = driver.load(nvrtc.cubin("foreign.cu", {"foreign.cu": FOREIGN}, "sm_90a"), name)
    parameters, stream = driver.Parameters(*values), torch.cuda.current_stream().cuda_stream
    shape = blocks, 1, 1, threads, 1, 1
    driver.checked(cuda.cuLaunchKernel(int(kernel), *shape, 0, stream, ctypes.addressof(parameters.table), 0))


def late_copy(to, source):
    """One block that writes long after it has started."""
    addresses = (struct.pack("P", x.data_ptr()) for x in (to, source))
    launch_foreign("triton_poi_late_copy", 1, 1024, *addresses, struct.pack("i", to.nbytes // 4))


def collective(flags, launches_dependents=False):
    """Four blocks that wait for flags[0], and set flags[1] if they give up."""
    values = struct.pack("P", flags.data_ptr()), struct.pack("i", launches_dependents)
    launch_foreign("collective", 4, 256, *values)


def edges():
    """Of the graph being captured: how many edges are early, and how many nodes have two children."""
    from cuda.bindings import driver as cuda

    graph = cuda.cuStreamGetCaptureInfo(torch.cuda.current_stream().cuda_stream)[3]
    _, parents, _, data, _ = cuda.cuGraphGetEdges(graph, cuda.cuGraphGetEdges(graph)[-1])
    early = sum(edge.from_port == cuda.CU_GRAPH_KERNEL_NODE_PORT_LAUNCH_ORDER for edge in data)
    return early, len(parents) - len(set(map(int, parents)))


def captured(call):
    call()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result, found = call(), edges()
    return graph, result, found


def short_kernels(x, count):
    for _ in range(count):
        x.neg_()


def decode_operands():
    return random(16, 4096, dtype=torch.bfloat16), random(4096, 4096, dtype=torch.bfloat16).T


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_every_plan_waits_for_a_late_writer(dtype):
    a, b = random(24, 1024, dtype=dtype), random(1024, 264, dtype=dtype)
    fresh_a, fresh_b, early_plans = a.clone(), b.clone(), 0

    def call():
        a.zero_(), b.zero_(), late_copy(b, fresh_b), late_copy(a, fresh_a)
        return gemmery.matmul(a, b)

    for plan in [x for x in plans_for(partial(gemmery.matmul, a, b)) if x.family == "hopper"][::5]:
        with following(plan):
            graph, result, (early, _) = captured(call)
        fresh_a.normal_(), fresh_b.normal_(), graph.replay()
        assert_product(result, fresh_a, fresh_b)
        early_plans += early
    assert early_plans


@pytest.mark.parametrize("gated", [False, True])
def test_weights_that_change_while_they_are_prefetched_are_read_afresh(gated):
    (x, gate), (_, up) = decode_operands(), decode_operands()
    row, fresh = gate.T[0], random(4096, dtype=torch.bfloat16)
    product = partial(gemmery.gated_linear, x, gate.T, up.T) if gated else partial(gemmery.matmul, x, gate)

    def call():
        short_kernels(x, 8), late_copy(row, fresh)
        return product()

    graph, result, (_, forks) = captured(call)
    fresh.normal_(), graph.replay()
    assert forks == 1 and torch.equal(row, fresh) and torch.equal(result, product())


@pytest.mark.parametrize(
    ("before", "expected"),
    [
        (lambda a, b: None, (0, 0)),
        (lambda a, b: short_kernels(a, 1), (1, 0)),
        (lambda a, b: short_kernels(a, 30), (1, 1)),
        (lambda a, b: (short_kernels(a, 8), b.neg_()), (1, 0)),
        (lambda a, b: (short_kernels(a, 8), a.clone()), (0, 0)),
        (lambda a, b: gemmery.matmul(a, b), (0, 0)),
        (lambda a, b: (gemmery.matmul(a, b), short_kernels(a, 8), gemmery.matmul(a, b)), (1, 1)),
    ],
    ids=["nothing", "one kernel", "short kernels", "a long kernel", "a copy", "a product", "two products"],
)
def test_the_head_start_depends_on_what_ran_before(before, expected):
    a, b = decode_operands()
    plan = next(x for x in plans_for(partial(gemmery.matmul, a, b)) if not x.config["halved"])
    with following(plan):
        graph, (_, result), found = captured(lambda: (before(a, b), gemmery.matmul(a, b)))
    graph.replay()
    assert found == expected
    assert_product(result, a, b)


@pytest.mark.parametrize("launches_dependents", [False, True])
@pytest.mark.parametrize(("m", "k"), [(16, 4096), (4096, 4096), (512, 4095)])
def test_a_product_behind_a_collective_leaves_the_gpu_to_other_branches(m, k, launches_dependents):
    a, b = random(m, k, dtype=torch.bfloat16), random(k, 4096, dtype=torch.bfloat16, transposed=True)
    flags, side = torch.ones(2, dtype=torch.int32, device="cuda"), torch.cuda.Stream()

    def call():
        flags.fill_(0)
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            for _ in range(30):
                gemmery.matmul(a, b)
            flags[:1].fill_(1)
        collective(flags, launches_dependents)
        result = gemmery.matmul(a, b)
        torch.cuda.current_stream().wait_stream(side)
        return result

    graph, result, _ = captured(call)
    for _ in range(3):
        graph.replay()
        assert flags.tolist() == [1, 0]
    assert_product(result, a, b)


def test_weights_that_the_previous_product_prefetches_are_read_afresh():
    (x, first), (_, second) = decode_operands(), decode_operands()
    row, fresh = second.T[0], random(4096, dtype=torch.bfloat16)

    def call():
        y = gemmery.matmul(x, first)
        late_copy(row, fresh)
        return y, gemmery.matmul(y, second)

    graph, (y, result), (_, forks) = captured(call)
    fresh.normal_(), graph.replay()
    assert forks == 0 and torch.equal(row, fresh)
    assert_product(y, x, first), assert_product(result, y, second)


def test_products_in_a_graph_overlap_each_other():
    from gemmery.runtime import capture

    def call():
        gemmery.matmul(a, b), gemmery.matmul(a, b)
        return torch.cuda.is_current_stream_capturing() and capture.overlapped_parents(capture.ends()[0])

    a, b = decode_operands()
    assert len(captured(call)[1]) == 1


def test_a_product_after_two_streams_waits_for_both():
    (a, b), side = decode_operands(), torch.cuda.Stream()
    fresh = a.clone()

    def call():
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            a.zero_(), late_copy(a, fresh)
        short_kernels(b[0, :8], 8)
        torch.cuda.current_stream().wait_stream(side)
        return gemmery.matmul(a, b)

    graph, result, _ = captured(call)
    fresh.normal_(), graph.replay()
    assert_product(result, fresh, b)


def test_calls_kept_apart_get_no_head_start():
    a, b, found = random(256, 256, dtype=torch.float16), random(256, 256, dtype=torch.float16), {}

    def call(apart):
        a.neg_(), gemmery.matmul(a, b)
        if torch.cuda.is_current_stream_capturing():
            found[apart] = edges()[0]

    for apart in (True, False):
        Stopwatch((), a.device, "warm", apart=apart).measure(
            {"": partial(call, apart)}, samples=1, sample_us=20
        )
    assert found[False] > found[True] == 0


@pytest.mark.parametrize(
    ("env", "forks"),
    [({"GEMMERY_HEAD_START": 0}, 0), ({"PYTORCH_CUDA_ALLOC_CONF": "backend:cudaMallocAsync"}, 1)],
)
def test_in_another_environment(env, forks, request):
    script = f"""
import sys; sys.path += {[str(request.path.parent), str(request.path.parents[1])]!r}
from test_graphs import *
a, b = decode_operands()
out = gemmery.matmul(a, b)
graph, (*_, result), (_, forks) = captured(
    lambda: (short_kernels(a, 8), gemmery.matmul(a, b, out=out), a.neg_(), gemmery.matmul(a, b))
)
graph.replay(), assert_product(result, a, b), assert_product(out, -a, b), print(forks)
"""
    done = python("-c", script, GEMMERY_BACKEND="own", **env)
    assert done.stdout.strip() == str(forks), done.stderr


A_TIE = """
import torch, gemmery
from gemmery.planner import speedups
speedups.forecast = lambda *_: (1.0, 0.9, 0, False)
x, weight, bias = (torch.randn(shape, device="cuda").half() for shape in ((300, 512), (512, 512), 512))
out = torch.empty_like(x)
def call():
    return gemmery.linear(x, weight, bias), gemmery.matmul(x, weight, out=out)
with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
    call()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        found = call()
names = [x.name for x in profile.events()]
assert names.count("aten::mm") == names.count("aten::addmm") == 1
x.normal_()
graph.replay()
torch.testing.assert_close(found, (torch.addmm(bias, x, weight.T), x @ weight), atol=0.1, rtol=0.01)
"""


def test_a_tie_is_captured_as_pytorchs_call_though_only_gemmerys_has_run():
    done = python("-c", A_TIE)
    assert done.returncode == 0, done.stderr
