"""In a CUDA graph a product starts beside the kernels before it, and still sees all that they write."""

import struct
from functools import partial

import pytest
import torch
from helpers import assert_product, following, plans_for, python, random

import gemmery
from gemmery.runtime import nvrtc
from gemmery.runtime.timer import Stopwatch

LATE_COPY = """extern "C" __global__ void late_copy(int* to, const int* from, int count) {
  for (const long long start = clock64(); clock64() - start < 300000;) {}
  for (int i = threadIdx.x; i < count; i += blockDim.x) to[i] = from[i];
}"""


@pytest.fixture(autouse=True)
def with_cuda_13():
    from gemmery.runtime import capture

    if not capture.supported():
        pytest.skip("needs CUDA 13")


def late_copy(to, source):
    """One block that writes long after it has started."""
    from gemmery.runtime import driver

    parameters = driver.Parameters([8, 8, 4])
    struct.pack_into("PPi", parameters.memory, 0, to.data_ptr(), source.data_ptr(), to.nbytes // 4)
    function = driver.load(nvrtc.cubin("copy.cu", {"copy.cu": LATE_COPY}, "sm_90a"), "late_copy")
    driver.launcher(function, parameters, (1, 1, 1), 1024, overlap=False)()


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


def decode_factors():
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
def test_weights_that_change_while_they_are_warmed_are_read_afresh(gated):
    (x, gate), (_, up) = decode_factors(), decode_factors()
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
    a, b = decode_factors()
    plan = next(x for x in plans_for(partial(gemmery.matmul, a, b)) if not x.config["halved"])
    with following(plan):
        graph, (_, result), found = captured(lambda: (before(a, b), gemmery.matmul(a, b)))
    graph.replay()
    assert found == expected
    assert_product(result, a, b)


def test_a_product_after_two_streams_waits_for_both():
    (a, b), side = decode_factors(), torch.cuda.Stream()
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
        Stopwatch((), a.device, "warm", apart=apart).race({"": partial(call, apart)}, samples=1, sample_us=20)
    assert found[False] > found[True] == 0


@pytest.mark.parametrize(
    ("env", "forks"),
    [({"GEMMERY_HEAD_START": 0}, 0), ({"PYTORCH_CUDA_ALLOC_CONF": "backend:cudaMallocAsync"}, 1)],
)
def test_in_another_environment(env, forks, request):
    script = f"""
import sys; sys.path += {[str(request.path.parent), str(request.path.parents[1])]!r}
from test_head_start import *
a, b = decode_factors()
out = gemmery.matmul(a, b)
graph, (*_, result), (_, forks) = captured(
    lambda: (short_kernels(a, 8), gemmery.matmul(a, b, out=out), a.neg_(), gemmery.matmul(a, b))
)
graph.replay(), assert_product(result, a, b), assert_product(out, -a, b), print(forks)
"""
    done = python("-c", script, GEMMERY_BACKEND="own", **env)
    assert done.stdout.strip() == str(forks), done.stderr
