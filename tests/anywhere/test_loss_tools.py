"""The tools know the GEMMs of a loss whose softmax is in them. The H100 here plans, and launches nothing."""

import pytest
import torch
import torch.nn.functional as F
from helpers import H100

import gemmery
from gemmery.bench.cases import Case, as_one
from gemmery.bench.inspection import parse_target
from gemmery.integration.ledger import Ledger
from gemmery.ops import dispatch, linear_node, lora, operator
from gemmery.ops.float8 import casts
from gemmery.ops.loss import call, fused_softmax, passes
from gemmery.planner import VENDOR, Plan, ahead, plans
from gemmery.runtime import replay
from gemmery.tuning import precompile
from gemmery.tuning.harness import Harness
from gemmery.values.binary import Binary

GEMMS = ["loss_numerators", "loss_input_gradient", "loss_head_gradient"]


@pytest.fixture(autouse=True)
def h100(monkeypatch):
    def allocating(self, results=(), several=False, *_, **__):
        def replay(inputs, *_):
            found = tuple(allocate() for allocate in results)
            for x in (*inputs, *found):
                if x is not None:
                    x.data.fill_(x.is_floating_point())  # some are indices, and a factor of zero is an error
            return found[0] if found and not several else found

        return replay

    for module in (dispatch, call):
        monkeypatch.setattr(module, "gpu_for", lambda device, _: None if device.type == "meta" else H100)
    monkeypatch.setattr(fused_softmax.hopper, "missing", lambda _: None)
    monkeypatch.setattr(replay.Program, "__init__", lambda *_: None)
    monkeypatch.setattr(replay.Program, "call", allocating)
    monkeypatch.setattr(replay.Program, "writing", lambda self, general, missing_rows: general)
    monkeypatch.setattr(call, "CHUNK_TOKENS", 256)
    monkeypatch.setattr(dispatch, "observer", None)
    monkeypatch.setattr(dispatch, "_may_run_own", dispatch._may_run_own.__wrapped__)
    dispatch.calls.clear()
    with gemmery.options(backend="auto"):
        yield
    dispatch.calls.clear()


def operands(tokens, dtype=torch.bfloat16):
    layer = (torch.randn(rows, 64, dtype=dtype, requires_grad=True) for rows in (tokens, 4101))
    return *layer, torch.randint(4101, (tokens,))


def recorded(*arguments):
    with gemmery.record() as workload:
        gemmery.linear_cross_entropy(*arguments).backward()
    return workload


@pytest.mark.parametrize("tokens", [256, 512])  # the first keeps its logits, and the second has two chunks
def test_explain_the_ledger_and_a_recording_agree(tokens):
    x, head, target = operands(tokens)
    first, ledger = gemmery.explain(x, head, target=target), Ledger()
    explained, workload = (first, *first.others), recorded(x, head, target)
    assert [found.problem.op for found in explained[:3]] == GEMMS and all(op in repr(first) for op in GEMMS)
    assert {found.plan.family for found in explained} == {"hopper"}
    assert {Case.of(row.product).problem for row in workload.rows} == {found.problem for found in explained}
    assert workload.flops == 6 * tokens * 4101 * 64 and not workload.skipped
    counted = {(entry.shape, entry.manner, entry.runner, entry.calls) for entry in ledger.entries}
    assert counted == {(row.product.shape, row.product.manner, "gemmery", row.calls) for row in workload.rows}


def test_explain_takes_the_arguments_that_need_a_separate_softmax():
    x, head, target = operands(256)
    first = gemmery.explain(x, head.detach(), target=target, loss_arguments={"softcap": 30})
    assert [found.problem.op for found in (first, *first.others)] == ["product"] * 2
    with pytest.raises(ValueError, match="no GEMM"):
        gemmery.explain(x[:0], head.detach(), target=target[:0])


def test_auto_leaves_the_loss_to_pytorch_on_a_gpu_that_was_not_benchmarked(monkeypatch):
    for module in (dispatch, call):
        monkeypatch.setattr(module, "gpu_for", lambda *_: parse_target("sm_80"))
    x, head, target = operands(256)
    first = gemmery.explain(x, head, target=target)
    assert [found.plan.family for found in (first, *first.others)] == [VENDOR] * 3


@pytest.mark.parametrize("tokens", [256, 512])
def test_a_search_can_check_each_gemm(tokens):
    for row in recorded(*operands(tokens)).rows:
        case = Case.of(row.product)
        case.check(case.vendor(*(drawn := case.draw("cpu"))), case.exact(drawn), "PyTorch")
        harness = Harness(case.problem, torch.device("cpu"), H100)
        harness.check(lambda *x, h=harness: h.out.copy_(as_one(h.call(Plan(VENDOR, ""))(*x))))


@pytest.mark.parametrize("learns", [True, False])
def test_the_first_step_compiles_the_kernels_of_every_length(monkeypatch, learns):
    pytest.importorskip("cuda.bindings")
    compiled, head = [], torch.empty(16384, 512, dtype=torch.bfloat16, requires_grad=learns)
    monkeypatch.setattr(call, "CHUNK_TOKENS", 4096)
    monkeypatch.setattr(ahead, "speculates", lambda *_: True)
    monkeypatch.setattr(ahead, "compile_now", lambda steps, _: compiled.append({x.kernel for x in steps}))
    monkeypatch.setattr(passes, "_compile_for_every_length", passes._compile_for_every_length.__wrapped__)
    for tokens in (1024, 128, 3072, 7168, 23552):
        inputs = head.new_empty(tokens, 512), head, torch.empty(tokens, dtype=torch.int64)
        passes._WholeForward(tokens, (True, learns, False))(inputs, None)
        monkeypatch.setattr(ahead, "speculates", lambda *_: False)
    assert len(compiled) == 6 and all(later < compiled[0] for later in compiled[1:])


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_the_first_step_of_a_separate_softmax_expects_the_gemms_of_every_length(monkeypatch, dtype):
    expected, called = [], []
    monkeypatch.setattr(passes, "CHUNK_TOKENS", 256)
    monkeypatch.setattr(passes, "_compile_separate_gemms", passes._compile_separate_gemms.__wrapped__)
    monkeypatch.setattr(ahead, "speculates", lambda *_: not expected)
    monkeypatch.setattr(ahead, "expect", lambda problems, *_: expected.extend(problems))
    monkeypatch.setattr(dispatch, "choose", lambda x, f=dispatch.choose: called.append(f(x)) or called[-1])
    for tokens in (100, 250, 700):
        gemmery.linear_cross_entropy(*operands(tokens, dtype)).backward()
    assert {*ahead.layers_of(x.description.problem for x in called)} == {*ahead.layers_of(expected)}


def adapted_step(tokens):
    x, weight = (torch.zeros(rows, 64, dtype=torch.bfloat16, requires_grad=True) for rows in (tokens, 64))
    down, up = torch.zeros(8, 64, requires_grad=True), torch.zeros(64, 8, requires_grad=True)
    lora.adapted(x, down, up, x > 0, x @ weight, 2.0).sum().backward()


def gated_step(tokens):
    model = gemmery.nn.GatedMLP(64, 128, dtype=torch.bfloat16)
    with gemmery.options(backend="own"):
        y = model(torch.zeros(tokens, 64, dtype=torch.bfloat16, requires_grad=True))
        y.backward(torch.zeros_like(y))


def small_step(tokens):
    """As under autocast, which a CPU does not apply to gemmery's calls."""
    x, weight = (torch.zeros(rows, 64, dtype=torch.bfloat16, requires_grad=True) for rows in (tokens, 128))
    if operator.is_tracing():
        y = F.linear(x, weight, torch.zeros(128, dtype=torch.bfloat16))
    else:
        linear_node._weight_program.cache_clear()
        y = linear_node.linear(x, weight, torch.zeros(128), True)
    y.backward(torch.zeros_like(y))


def quantized_step(tokens):
    model = gemmery.accelerate(torch.nn.Sequential(torch.nn.Linear(128, 128).bfloat16()), weights="int4")
    y = model(torch.zeros(tokens, 128, dtype=torch.bfloat16, requires_grad=True))
    y.backward(torch.zeros_like(y))


def float8_step(tokens):
    model = gemmery.accelerate(gemmery.nn.GatedMLP(128, 256, dtype=torch.bfloat16), precision="float8")
    casts._program.cache_clear()
    with gemmery.options(backend="own"):
        y = model(torch.zeros(tokens, 128, dtype=torch.bfloat16, requires_grad=True))
        y.backward(torch.zeros_like(y))
    casts._program.cache_clear()


@pytest.mark.parametrize(
    "step",
    [
        lambda tokens: gemmery.linear_cross_entropy(*operands(tokens)).backward(),
        adapted_step,
        gated_step,
        small_step,
        quantized_step,
        float8_step,
    ],
    ids=["loss", "adapter", "gate", "small layer", "quantized", "float8"],
)
def test_precompile_leaves_a_recorded_training_step_nothing_to_compile(step, tmp_path, monkeypatch):
    def noting(step, gpu):
        compiled.add(step.kernel)
        return [Binary("", b"", 0, 0)]

    pytest.importorskip("cuda.bindings")
    compiled, needed = set(), set()
    monkeypatch.setattr(call, "CHUNK_TOKENS", 4096)
    with gemmery.record() as workload:
        step(256)
    workload.save(tmp_path / "workload.json")
    for module in (plans, precompile):
        monkeypatch.setattr(module, "binaries", noting)
    monkeypatch.setattr(precompile, "_check_cache", lambda: None)
    monkeypatch.setattr(ahead, "compiles_in_background", lambda _: False)
    monkeypatch.setattr(ahead, "_MS", (2, 128, 256, 769, 4096))  # all would take seconds
    precompile.precompile(tmp_path / "workload.json", H100.name)

    dispatch.calls.clear()
    lora._program.cache_clear()
    monkeypatch.setattr(
        replay.Program, "__init__", lambda _, steps, *__: needed.update(x.kernel for x in steps)
    )
    for tokens in (256, 769):
        step(tokens)
    lora._program.cache_clear()
    assert needed and needed <= compiled
