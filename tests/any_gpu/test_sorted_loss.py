"""The loss whose softmax is in its GEMMs. Without a Hopper GPU, PyTorch computes those three."""

import pytest
import torch
import torch.nn.functional as F
from helpers import DEVICE, assert_near, needs_cuda, random, relative_error

import gemmery
from gemmery.ops import dispatch
from gemmery.ops.loss import Call, fused_softmax

T, V, K = (1300, 9001, 72) if DEVICE == "cuda" else (7, 4101, 8)
ROUNDING = 2**-8 / 3**0.5  # the most that one to bfloat16 costs, in norm


@pytest.fixture(autouse=True)
def gemms(monkeypatch):
    """The names of the GEMMs that have run."""
    seen, gemm = [], fused_softmax.gemm
    dispatch.calls.clear()
    monkeypatch.setattr(fused_softmax, "ROUND_TOKENS", 1)  # as in compiled code, which meets every length
    if not (on_hopper := fused_softmax.takes(*[torch.ones(1, device=DEVICE)] * 2)):
        monkeypatch.setattr(fused_softmax, "takes", lambda *_: True)

    def noting(run, function, out, *args, **tensors):
        if on_hopper or not tensors["a"].is_meta:  # there a dry run becomes the launches
            seen.append(function)
        if out is not None and tensors.get("c") is None:
            out.fill_(torch.nan)  # nothing may rely on what a GEMM skips
        return gemm(run, function, out, *args, **tensors)

    monkeypatch.setattr(fused_softmax, "gemm", noting)
    return seen


def operands(spread=2.0, tokens=T, ignored_share=0.7):
    target = torch.randint(V, (tokens,), device=DEVICE)
    target[torch.rand(tokens, device=DEVICE) < ignored_share] = -100
    target[-2:] = torch.tensor([0, V - 1])
    layer = random(tokens, K), random(V, K) * (spread / K**0.5)
    return *(x.bfloat16().requires_grad_() for x in layer), target


def exact(x, head, target, temperature=1, weight=None, **settings):
    logits = F.linear(x.double(), head.double()) / temperature
    return F.cross_entropy(logits, target, None if weight is None else weight.double(), **settings)


def check(x, head, target, function=gemmery.linear_cross_entropy, **settings):
    """Logits are never rounded, so the errors are far below those of PyTorch's two calls."""
    ours, theirs = function(x, head, target, **settings), exact(x, head, target, **settings)
    torch.testing.assert_close(ours.double(), theirs, rtol=2e-5, atol=2e-5)
    upstream, learning = torch.rand_like(ours) + 0.5, [t for t in (x, head) if t.requires_grad]
    grads = torch.autograd.grad(ours, learning, upstream)
    wide = [t.detach().double().requires_grad_(t.requires_grad) for t in (x, head)]
    expected = torch.autograd.grad(
        exact(*wide, target, **settings), [t for t in wide if t.requires_grad], upstream.double()
    )
    assert_near(grads, expected, 0.08)  # a few of the head's rows are far larger than a typical one
    assert max(map(relative_error, grads, expected)) <= 2 * ROUNDING
    return grads


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_three_gemms_give_the_loss_and_its_gradients(gemms, reduction):
    x, head, target = operands()
    x_grad, _ = check(x, head, target, reduction=reduction, temperature=0.7, weight=random(V).abs())
    assert not x_grad[target < 0].any()
    assert len(gemms) == 3 + (reduction == "none")


@pytest.mark.parametrize("spread", [15.0, 3000.0])
def test_logits_far_above_the_targets(spread):
    check(*operands(spread, ignored_share=0.2), reduction="sum")


@pytest.mark.parametrize("ignored_share", [0, 0.5])
def test_an_untrained_heads_gradient_is_rounded_once(ignored_share):
    """The targets' terms are nearly all of it. Most targets are a few frequent classes, as in text."""
    x, head, target = operands(spread=0.5, tokens=T + 30, ignored_share=ignored_share)
    target[::2] = target[::2].where(target[::2] < 0, target[::2] % 100)
    ours = torch.autograd.grad(gemmery.linear_cross_entropy(x, head, target), head)[0]
    theirs = torch.autograd.grad(exact(x, wide := head.double(), target), wide)[0]
    assert relative_error(ours, theirs) < 1.02 * relative_error(theirs.bfloat16(), theirs)


def test_a_confident_token_keeps_its_small_gradient():
    x, head, target = operands(spread=0.1, ignored_share=0)
    with torch.no_grad():
        head[target[-1]] = 25 * x[-1] / x[-1].float().square().sum()
    ours, theirs = (
        torch.autograd.grad(f(x, head, target), x)[0][-1] for f in (gemmery.linear_cross_entropy, exact)
    )
    assert 0 < theirs.norm() < 1e-6
    assert_near(ours, theirs, 0.06)


@pytest.mark.parametrize("frozen", [0, 1])
def test_one_gradient_takes_two_gemms(gemms, frozen):
    *layer, target = operands()
    layer[frozen].requires_grad_(False)
    check(*layer, target)
    assert len(gemms) == 2


@pytest.mark.parametrize("ignored_share", [0, 0.6, 1] if DEVICE == "cuda" else [0.6])
def test_chunks_add_up(monkeypatch, gemms, ignored_share):
    """They span two windows of the sort. The last has a single token, and some may have none that counts."""
    step = 1024 if DEVICE == "cuda" else 3
    monkeypatch.setattr(Call, "chunk_tokens", step)
    monkeypatch.setattr(Call, "keeps_logits", False)
    check(*operands(tokens=5 * step + 1, ignored_share=ignored_share))
    assert len(gemms) == 18


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_a_new_length_prepares_no_call(monkeypatch, reduction):
    step = 1024 if DEVICE == "cuda" else 8
    monkeypatch.setattr(fused_softmax, "ROUND_TOKENS", step)
    check(*operands(tokens=step - 3), reduction=reduction)
    prepared = len(dispatch.calls)
    check(*operands(tokens=step - 1), reduction=reduction)
    assert len(dispatch.calls) == prepared


@needs_cuda
@pytest.mark.parametrize("tokens", [2, 64, 65])
def test_a_few_tokens(tokens):
    check(*operands(tokens=tokens, ignored_share=0))


def test_a_class_as_the_target_to_ignore_and_targets_with_gaps():
    x, head, target = operands(ignored_share=0)
    target[1::3] = 77
    check(x, head, target.repeat_interleave(2)[::2], ignore_index=77)


def test_every_token_ignored():
    x, head, target = operands()
    loss = gemmery.linear_cross_entropy(x, head, target.fill_(-100), reduction="sum")
    assert loss == 0 and not any(grad.any() for grad in torch.autograd.grad(loss, (x, head)))


def test_nan_reaches_only_its_token():
    x, head, target = operands(ignored_share=0)
    with torch.no_grad():
        x[1, 0] = x[2, 0] = torch.nan
        target[2] = -100
        losses = gemmery.linear_cross_entropy(x, head, target, reduction="none")
    assert losses.isnan().nonzero().flatten().tolist() == [1]


@pytest.mark.skipif(DEVICE == "cuda", reason="the assertion would end this process's use of the GPU")
@pytest.mark.parametrize("wrong", [V, -1, 2**32])
def test_a_target_out_of_range_raises(wrong):
    x, head, target = operands(tokens=20)
    target[17] = wrong
    with pytest.raises(IndexError, match=f"Target {wrong} is out of bounds"):
        gemmery.linear_cross_entropy(x, head, target)


@pytest.mark.parametrize("dynamic", [False, True])
def test_compiled_without_a_break(gemms, dynamic):
    backend = "inductor" if DEVICE == "cuda" else "aot_eager"
    check(
        *operands(),
        torch.compile(gemmery.linear_cross_entropy, backend=backend, fullgraph=True, dynamic=dynamic),
    )
    assert len(gemms) == 3


def test_other_kernels_give_the_same_results(monkeypatch, gemms):
    x, head, target = operands()
    ours = torch.autograd.grad(gemmery.linear_cross_entropy(x, head, target), (x, head))
    monkeypatch.setattr(fused_softmax, "takes", lambda *_: False)
    with gemmery.options(backend="vendor"):
        theirs = torch.autograd.grad(gemmery.linear_cross_entropy(x, head, target), (x, head))
    assert len(gemms) == 3
    assert_near(ours, theirs, 0.2)


@needs_cuda
def test_a_graph_counts_the_tokens_at_each_replay():
    x, head, target = operands(ignored_share=0.9)

    def gradients():
        leaves = [t.detach().requires_grad_() for t in (x, head)]
        return torch.autograd.grad(gemmery.linear_cross_entropy(*leaves, target), leaves)

    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        found = gradients()
    target.abs_()
    graph.replay()
    assert all(map(torch.equal, found, gradients()))
