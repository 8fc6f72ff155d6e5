"""A layer: calls that differ only in M. Only the first is described, and each range has one program."""

import math
from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import Any, cast

from torch import Tensor

from gemmery.families import FAMILIES
from gemmery.ops import planes
from gemmery.ops.operation import Description, Inputs, Operation, Shape
from gemmery.ops.options import current_options
from gemmery.planner import Plan, ahead, policy, ranges, stored
from gemmery.runtime import background
from gemmery.runtime import device as devices
from gemmery.runtime.replay import Call, Program, Wrap
from gemmery.runtime.torch_private import backward_node, tf32_allowed
from gemmery.search.family import Splitting
from gemmery.values.gpu import Gpu
from gemmery.values.launches import Steps


def _is_per_row(index: int, x: Tensor, rows: Shape) -> bool:
    """Whether it seems to have a row for each of M, one stride apart. `Layer.serves` checks that it has."""
    return index != 1 and x.shape[:-1] == rows and (x.ndim == 2 or x.is_contiguous())


def layout(inputs: Inputs, _: object) -> Hashable | None:
    """A guard that leaves out M, for plain tensors. None where there is no such thing as another M."""
    if not (isinstance(a := inputs[0], Tensor) and isinstance(b := inputs[1], Tensor)):
        return None
    rows, found = a.shape[:-1], list[Hashable]()
    if not ranges.LEAST_M <= math.prod(rows) <= ranges.MOST_M or a.data_ptr() == b.data_ptr():
        return None
    for index, x in enumerate(inputs):
        if x is not None:
            per_row = _is_per_row(index, x, rows)
            sizes = (x.shape[-1], x.ndim == 2 and x.stride()) if per_row else (x.shape, x.stride())
            found.append((index, sizes, x.dtype, x.device, x.data_ptr() & 15, x.is_conj()))
    return len(rows), tf32_allowed(), *found


def has_rows_only_in_a(inputs: Inputs) -> bool:
    """Whether A is contiguous and aligned, as a copy would be, and no other input grows with it."""
    a, rows = inputs[0], inputs[0].shape[:-1]
    alone = not any(x is not None and _is_per_row(i, x, rows) for i, x in enumerate(inputs) if i)
    return alone and a.is_contiguous() and a.data_ptr() % 16 == 0


class Layer:
    """It holds none of its first call's tensors."""

    def __init__(self, operation: Operation, description: Description, gpu: Gpu, rival: bool) -> None:
        self._problem, self._gpu, self._rival = description.problem, gpu, rival
        self._device, self._dtypes = operation.device, operation.result_dtypes
        self._several = operation.SEVERAL
        self._shapes = operation.shapes
        a, b, out, *rest = description.roles
        self._inputs = a, b, *(rest.pop(0) if x in operation.inputs else None for x in operation.INPUTS[2:])
        self._results = out, *rest
        self._plans: dict[int, Plan] = {}  # by their range's last M
        self._table: dict[int, Plan] = {}
        self._programs: dict[tuple[int, Hashable], Program] = {}  # by the M that each was built for
        self._noticed = False
        self._searched = stored.knows(gpu)  # so that any M may have a plan of its own

    def serves(self, inputs: Inputs) -> bool:
        """Whether every call that has these inputs' `layout` is sound, and has this problem but for its M."""
        problem, rows = self._problem, inputs[0].shape[:-1]
        if not (ranges.applies(problem) and problem.m == math.prod(rows) and self._inputs[0] == "a"):
            return False
        longer = replace(problem, m=problem.m + 1)
        for index, (x, role) in enumerate(zip(inputs, self._inputs, strict=False)):
            if role is None:
                continue
            grows = problem.shape(role) != longer.shape(role)
            per_row = grows and problem.operands[role].row_stride > 0
            broadcast = math.prod(x.shape[:-1]) == 1
            if _is_per_row(index, x, rows) != per_row or (grows and not (per_row or broadcast)):
                return False
        return all(shape[:-1] == rows and shape[-1] for shape in self._shapes)

    def described(self, m: int) -> Description:
        return Description(replace(self._problem, m=m))

    def plan(self, m: int) -> Plan:
        top = ranges.range_of(m)[-1]
        plan = self._plans.get(top) or self._table.get(top)
        if plan is None or m not in plan.ms or self._searched:
            problem, backend = replace(self._problem, m=m), current_options().backend
            if not self._noticed or background.is_compiling():
                self._noticed = ahead.notice(problem, self._gpu, backend, self._rival)
            plan = self._plans[top] = ranges.choose(problem, self._gpu, backend, self._rival)
            self._table = ranges.table_of(problem, self._gpu, backend, self._rival)
        return plan

    def _program(self, steps: Steps, *given: Hashable) -> Program:
        return Program(steps, self._results, (*given, *self._inputs), self._gpu, self._device)

    def writing(self, plan: Plan) -> Program:
        """For the first call's M. It takes the output before the inputs, and allocates no result."""
        steps, roles = plan.launches(self._problem, self._gpu), (*self._results, *self._inputs)
        return Program(steps, (), roles, self._gpu, self._device)

    def call(
        self, plan: Plan, rows: Shape | None = None, wrap: Wrap | None = None, shares: bool = True
    ) -> Call:
        """For inputs with these leading dimensions, or else like the first call's."""
        m = self._problem.m if rows is None else math.prod(rows)
        shapes = self._shapes if rows is None else [(*rows, shape[-1]) for shape in self._shapes]
        allocators = [
            devices.allocator(x, dtype, self._device) for x, dtype in zip(shapes, self._dtypes, strict=True)
        ]
        # The next GEMM would look for planes of M rows, and a longer list's are laid out for more.
        shares = shares and backward_node() is not None and not plan.missing(m)
        if shares and (
            call := self._sharing(plan, m, allocators, lambda: self.call(plan, rows, wrap, False))
        ):
            return call
        missing = plan.missing(m)
        if (program := self._programs.get(key := (m + missing, plan.choice))) is None:
            built = plan.steps if m in plan.ms else None
            program = self._program(
                plan.launches(replace(self._problem, m=m), self._gpu) if built is None else built
            )
            if plan.ms:
                self._programs[key] = program
        return program.call(allocators, self._several, missing, wrap)

    def _sharing(self, plan: Plan, m: int, allocators: list[Any], alone: Callable[[], Call]) -> Call | None:
        if not (policy.shares_planes(plan) and hasattr(family := FAMILIES[plan.family], "planes")):
            return None
        problem = plan.applied_to(replace(self._problem, m=m))
        splitting = cast(Splitting, family)  # `isinstance` is slow
        if not (split := splitting.planes(problem, self._gpu, plan.config)):
            return None

        def on_planes(ready: frozenset[int]) -> Call:
            roles = [self._inputs[i] for i in ready]
            steps = splitting.build_on_planes(problem, self._gpu, plan.config, roles)
            return self._program(steps, *((role, "planes") for role in split)).call(allocators, self._several)

        return planes.sharing(alone, {self._inputs.index(role): x for role, x in split.items()}, on_planes)
