"""Runs the loss's passes by the algorithm that suits a call: as one launch list, step by step, or dry."""

import functools
from collections.abc import Sequence
from types import ModuleType
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from gemmery.families.softmax import sorting
from gemmery.ops import dispatch, operator
from gemmery.ops.loss import fused_softmax, separate_softmax
from gemmery.ops.loss.call import CHUNK_TOKENS, Call, Results, options_for
from gemmery.ops.loss.launches import DryRun, on_meta
from gemmery.ops.operation import Inputs, Operation, Run
from gemmery.ops.options import Options, Using, current_options, overridden
from gemmery.planner import ahead
from gemmery.runtime import background, torch_private
from gemmery.values.gpu import Gpu
from gemmery.values.launches import Steps
from gemmery.values.space import next_power_of_two, round_up

_MOST_EXPECTED_UNITS = 16  # of padded tokens. Longer batches have the same chunks.


def _algorithm(sortable: bool, x: Tensor, head: Tensor) -> ModuleType:
    return fused_softmax if sortable and fused_softmax.takes(x, head) else separate_softmax


def _rounded(tokens: int, unit: int) -> int:
    """To a multiple of the unit, or to a power of two between an eighth of it and all."""
    return round_up(tokens, min(unit, max(unit // 8, next_power_of_two(tokens))))


def padded(call: Call) -> Call:
    """With ignored tokens up to a round number, so that batches of changing lengths repeat their calls."""
    x, head, sortable = call.x, call.head, call.sortable
    key = dispatch.key_of((padded, sortable), (x, head), None, fused_softmax.layout)
    if (unit := dispatch.calls.get(key)) is None:
        with Using(options := options_for(x)):
            plans = dispatch.may_run_own(x.device, options)
            unit = dispatch.remember(key, _algorithm(sortable, x, head).ROUND_TOKENS if plans else 1)
    return call._replace(padding=_rounded(x.shape[0], unit) - x.shape[0])


def _forward(call: Call, algorithm: ModuleType, run: Run) -> Results:
    found, rows = Results.blank(call), min(call.chunk_tokens, call.tokens)
    workspace = found.held if call.keeps_logits else call.x.new_empty(rows, call.pitch)
    algorithm.forward(call, found, workspace, run)
    return found


def steps_of_every_length(gpu: Gpu, head: Sequence[int], wants: Sequence[bool]) -> Steps:
    """Those of both passes of a summed, sortable call without class weights. They have about 17 kernels."""
    weight = torch.empty(head, dtype=torch.bfloat16, device="meta")
    unit, run = fused_softmax.ROUND_TOKENS, DryRun(weight.device)
    for tokens in sorted({_rounded(i * unit // 8, unit) for i in range(1, 8 * _MOST_EXPECTED_UNITS + 1)}):
        x, target = weight.new_empty(tokens, head[1]), weight.new_empty(tokens, dtype=torch.int64)
        _run_dry(_plain_call((x, weight, target), wants, tokens), fused_softmax, run)
    with overridden(backend="own"):
        return [*(run.steps(gpu) or ()), sorting.unsort_rows(gpu, 1, head[1]).on()]


@functools.cache
def _compile_for_every_length(device: torch.device, head: torch.Size, wants: tuple[bool, ...]) -> None:
    """The first step waits for all of the kernels at once, so that no later one waits for any."""
    if (gpu := dispatch.gpu_for(device, "own")) and ahead.speculates(gpu, "own"):
        ahead.compile_now(steps_of_every_length(gpu, head, wants), gpu)


@functools.cache
def _compile_separate_gemms(
    device: torch.device, options: Options, dtype: torch.dtype, head: torch.Size, has_bias: bool, wants: Any
) -> None:
    """The same for a loss with a separate softmax, whose GEMMs are those of any layer."""
    if not ((gpu := dispatch.gpu_for(device, options.backend)) and ahead.speculates(gpu, options.backend)):
        return
    weight, run = torch.empty(head, dtype=dtype, device="meta"), DryRun(device)
    for tokens in (CHUNK_TOKENS, 2 * CHUNK_TOKENS + 4 * head[1]):  # with all logits kept, and in chunks
        x, target = weight.new_empty(tokens, head[1]), weight.new_empty(tokens, dtype=torch.int64)
        call = _plain_call((x, weight, target), wants, tokens)
        _run_dry(call._replace(bias=weight.new_empty(head[0]) if has_bias else None), separate_softmax, run)
    rows = range(32, 2 * CHUNK_TOKENS + 1, 32)
    for gemm in run.gemms:
        ahead.expect(
            [gemm.describe(options).problem], gpu, options.backend, gemm.pytorch(options).direct, rows
        )
    background.wait_for_urgent_jobs()


def _plain_call(inputs: Inputs, wants: Sequence[bool], tokens: int) -> Call:
    x, head, target = inputs
    return Call(x, head, None, target, None, None, 0, 0, 0, 1, True, [*wants], padding=tokens - x.shape[0])


class _WholeForward(NamedTuple):
    """The offer of one launch list for a summed, sortable call without class weights."""

    tokens: int
    wants: tuple[bool, ...]

    def __call__(self, inputs: Inputs, out: Tensor | None, /) -> dispatch.Call:
        (x, head, _), metas = inputs, [*map(on_meta, inputs)]
        with Using(options_for(x)):
            if not fused_softmax.takes(x, head):
                return dispatch.declined
            _compile_for_every_length(x.device, head.shape, self.wants)
            run = DryRun(x.device)
            found = _forward(_plain_call(metas, self.wants, self.tokens), fused_softmax, run)
            return run.as_one_call(metas, found)


def compute(*args: Any) -> tuple[Tensor, ...]:
    call = Call(*args)
    if (sortable := call.sortable) and call.summed and call.class_weights is None:
        offer: Any = _WholeForward(call.tokens, tuple(call.wants))
        inputs = call.x.contiguous(), call.head, call.target.contiguous()
        if found := dispatch.run(
            offer, inputs, None, *fused_softmax.Scalars.of(call), guard=fused_softmax.layout
        ):
            call.require_targets(found[1])
            return found
    with Using(options_for(call.x)), torch_private.no_autocast(), torch.no_grad():
        algorithm, x = _algorithm(sortable, call.x, call.head), call.x
        if algorithm is separate_softmax and any(call.wants):
            facts = x.dtype, call.head.shape, call.bias is not None, tuple(call.wants)
            _compile_separate_gemms(x.device, current_options(), *facts)
        return tuple(_forward(call, algorithm, operator.run))


class _HeadGradient(NamedTuple):
    """The offer of that GEMM, which spares each call the views of its operands."""

    classes: int

    def __call__(self, inputs: Inputs, out: Tensor | None, /) -> dispatch.Call:
        held, rows, counts, factor = metas = [*map(on_meta, inputs)]
        with Using(options_for(inputs[1])):
            if not fused_softmax.takes(inputs[1], inputs[0]):
                return dispatch.declined
            run = DryRun(inputs[0].device)
            found = fused_softmax.head_gradient(held[:, : self.classes], rows, counts, factor, run)
            return run.as_one_call(metas, [found])


def head_gradient(held: Tensor, rows: Tensor, counts: Tensor, factor: Tensor, classes: int) -> Tensor:
    """Of a sortable call that has kept its logits. Either forward pass leaves what either GEMM needs."""
    offer: Any = _HeadGradient(classes)
    if not operator.is_tracing() and (found := dispatch.run(offer, (held, rows, counts, factor), None)):
        return found[0]
    with Using(options_for(rows)), torch_private.no_autocast():
        algorithm = _algorithm(True, rows, held)
        return algorithm.head_gradient(held[:, :classes], rows, counts, factor, operator.run)


def padded_rows(call: Call) -> Tensor:
    """`Results.rows`, for a call that is not sortable."""
    return (F.pad(call.x, (0, 0, 0, call.padding)) if call.padding else call.x)[None]


def _run_dry(meta: Call, algorithm: ModuleType, run: DryRun, backward: bool = True) -> None:
    found = _forward(meta, algorithm, run)
    if backward and meta.keeps_logits:
        rows = found.rows if meta.sortable else padded_rows(meta)
        algorithm.head_gradient(found.held[:, : len(meta.head)], rows, found.counts, found.factor, run)


def dry_run(call: Call, backward: bool = False) -> list[Operation]:
    """The GEMMs that a call would run, on meta tensors. With kept logits, the backward pass has one."""
    meta = Call._make(on_meta(x) if isinstance(x, Tensor) else x for x in call)
    with Using(options_for(call.x)), torch.no_grad():
        _run_dry(meta, _algorithm(call.sortable, call.x, call.head), run := DryRun(call.x.device), backward)
    return run.gemms
