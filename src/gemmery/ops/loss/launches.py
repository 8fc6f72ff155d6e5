"""How the loss's GEMMs, and the Triton kernels between them, are launched: one by one, or as one list."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gemmery.ops import dispatch
from gemmery.ops.operation import BY_FUNCTION, Inputs, Operation, Run, Settings
from gemmery.ops.options import current_options
from gemmery.planner import VENDOR, ahead
from gemmery.runtime import device as devices
from gemmery.runtime import triton_kernel
from gemmery.runtime.replay import Program
from gemmery.values.gpu import Gpu
from gemmery.values.launches import ONE, Address, Scalar, Step, Steps, Workspace, rebound

Describe = Callable[..., triton_kernel.Call]


class _Kernel(NamedTuple):
    """The `dispatch.Offer` for a Triton kernel, which has no plan to choose."""

    describe: Describe
    arguments: tuple[object, ...]

    def step(self, gpu: Gpu, tensors: int) -> Step:
        return self.describe(gpu, *self.arguments).on(*range(tensors))

    def __call__(self, inputs: Inputs, out: Tensor | None, /) -> dispatch.Call:
        device, options = inputs[0].device, current_options()
        usable = triton_kernel.installed() and dispatch.may_run_own(device, options)
        if not (usable and (gpu := dispatch.gpu_for(device, options.backend))):
            return dispatch.declined
        return Program([self.step(gpu, len(inputs))], (), range(len(inputs)), gpu, device).call()


def on_meta(x: Tensor) -> Tensor:
    return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta")


class DryRun:
    """A `Run` for meta tensors, which only notes each launch. A scalar is a `Scalar`, or else 1."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.noted: list[tuple[Operation | _Kernel, Sequence[Tensor], Sequence[Any]]] = []

    def __call__(self, settings: Settings, inputs: Inputs, out: Tensor | None, *scalars: Any) -> Tensor:
        operation = Operation.of(settings, inputs, out)
        operation.device, (a, b, *rest) = self.device, operation.inputs.values()
        self.noted.append((operation, (a, b, out := operation.out_or_stand_in(), *rest), scalars))
        return out

    @property
    def gemms(self) -> list[Operation]:
        return [what for what, *_ in self.noted if isinstance(what, Operation)]

    def steps(self, gpu: Gpu, tensors: Sequence[Tensor] = ()) -> Steps | None:
        """With indices for these tensors, and workspace for all others. None if PyTorch is to run a GEMM."""
        options = current_options()
        described = {x: x.describe(options) for x in self.gemms}
        plans = {x: options.plan(each.problem, gpu, rival=False) for x, each in described.items()}
        if any(plan.family == VENDOR for plan in plans.values()):
            return None
        buffers: dict[Hashable, Any] = {x.untyped_storage(): i for i, x in enumerate(tensors)}

        def address(x: Tensor) -> Address:
            storage, offset_bytes = x.untyped_storage(), int(x.storage_offset()) * x.itemsize
            return Address(buffers.setdefault(storage, Workspace(storage.nbytes())), offset_bytes)

        steps: list[Step] = []
        for what, own_tensors, scalars in self.noted:
            own: Steps
            roles: Sequence[Hashable]
            if isinstance(what, _Kernel):
                own, roles = [what.step(gpu, len(own_tensors))], range(len(own_tensors))
            else:
                problem, roles = described[what].problem, described[what].roles
                own = replace(plans[what], ms=range(0)).launches(problem, gpu)
            positions = {i: x.position if isinstance(x, Scalar) else ONE for i, x in enumerate(scalars)}
            steps += rebound(own, dict(zip(roles, map(address, own_tensors), strict=True)), positions)
        return steps

    def as_one_call(self, inputs: Sequence[Tensor], results: Sequence[Tensor]) -> dispatch.Call:
        """It takes real tensors for `inputs`, and returns new ones for `results`."""
        gpu, count = dispatch.gpu_for(self.device, "own"), len(results)
        if gpu is None or dispatch.observer or not (steps := self.steps(gpu, (*results, *inputs))):
            return dispatch.declined
        ahead.compile_now(steps, gpu)
        program = Program(steps, range(count), range(count, count + len(inputs)), gpu, self.device)
        return program.call([devices.allocator(x.shape, x.dtype, self.device) for x in results], several=True)


def gemm(run: Run, function: str, out: Tensor | None, alpha: Any = 1.0, **inputs: Tensor | None) -> Tensor:
    """`run` is `operator.run`, or a `DryRun`."""
    settings = Settings(function, None if out is None else out.dtype)
    return run(settings, [*map(inputs.get, BY_FUNCTION[function].INPUTS)], out, alpha, 1.0)


def _device(inputs: Inputs, out: Tensor | None) -> object:
    """A guard. A kernel's arguments fix all else about its tensors, which the loss has allocated."""
    return inputs[0].device


def kernel(run: Run, describe: Describe, arguments: Any, tensors: Inputs, *scalars: Any) -> bool:
    """Launches `describe(gpu, *arguments)`. False where gemmery's kernels do not run."""
    offer: Any = _Kernel(describe, arguments)  # mypy takes no tuple for a callable
    if isinstance(run, DryRun):
        run.noted.append((offer, tensors, scalars))
        return True
    return dispatch.run(offer, tensors, None, *scalars, guard=_device) is not None
