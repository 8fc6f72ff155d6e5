"""What an epilogue computes: one expression for each output.

Its inputs are the accumulators, run-time scalars, and operands that broadcast to the output. Each kernel
prints it in its own language, and `ops/pointwise.py` runs it in PyTorch.
"""

import functools
import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from functools import cached_property

from gemmery.values.activations import ACTIVATIONS, activated
from gemmery.values.expression import ONE, PRIMITIVES, ZERO, Expr, apply, as_number

ACC, ACC2 = Expr("acc"), Expr("acc2")  # a @ b, and a @ b2
SCALARS = ("alpha", "beta", "s2", "s3", "s4", "s5", "s6", "s7")  # in the order in which a launch takes them
ALPHA, BETA = Expr("alpha"), Expr("beta")


@dataclass(frozen=True, repr=False)
class Formula:
    outputs: tuple[Expr, ...]

    @classmethod
    def of(cls, *outputs: Expr) -> "Formula":
        return cls(tuple(map(as_number, outputs)))

    @cached_property
    def nodes(self) -> tuple[Expr, ...]:
        """Each once, after its arguments."""
        found: dict[Expr, None] = {}

        def visit(x: Expr) -> None:
            if x not in found:
                for argument in x.args:
                    visit(argument)
                found[x] = None

        for output in self.outputs:
            visit(output)
        return tuple(found)

    @cached_property
    def inputs(self) -> tuple[str, ...]:
        return tuple(x.op for x in self.nodes if not x.args and x.number is None)

    @cached_property
    def operands(self) -> tuple[str, ...]:
        """The roles of the tensors that it reads."""
        return tuple(name for name in self.inputs if name not in (ACC.op, ACC2.op, *SCALARS))

    @property
    def accumulators(self) -> int:
        return 1 + (ACC2.op in self.inputs)

    @cached_property
    def linear(self) -> bool:
        """Whether it only scales and adds."""
        return all(x.op in ("add", "sub", "mul", "neg") for x in self.nodes if x.args)

    @cached_property
    def instructions(self) -> int:
        return sum(PRIMITIVES[x.op].instructions for x in self.expanded.nodes if x.args)

    def rewritten(self, rule: Callable[[Expr], Expr]) -> "Formula":
        """With `rule` applied to each node, after its arguments."""
        new: dict[Expr, Expr] = {}
        for x in self.nodes:
            new[x] = rule(Expr(x.op, *map(new.__getitem__, x.args)))
        return Formula(tuple(map(new.__getitem__, self.outputs)))

    def replaced(self, replacements: Mapping[Expr, Expr]) -> "Formula":
        new: dict[Expr, Expr] = {}
        for x in self.nodes:
            new[x] = replacements.get(x) or Expr(x.op, *map(new.__getitem__, x.args))
        return Formula(tuple(map(new.__getitem__, self.outputs)))

    @cached_property
    def expanded(self) -> "Formula":
        """In primitives alone."""
        return self.rewritten(
            lambda x: ACTIVATIONS[x.op].expression(*x.args) if x.args and x.op not in PRIMITIVES else x
        )

    def with_scalars(self) -> tuple["Formula", tuple[float, ...]]:
        """The same with run-time scalars for its constants, so that one kernel serves all their values."""
        constants = [x for x in self.nodes if x.number is not None and x not in (ZERO, ONE)][: len(SCALARS)]
        formula = self.replaced(dict(zip(constants, map(Expr, SCALARS), strict=False)))
        return formula, tuple(float(x.op) for x in constants)

    def printed(
        self, leaf: Callable[[Expr], str], template: Callable[[Expr], str]
    ) -> tuple[list[tuple[str, str]], list[str]]:
        """An assignment for each node, as a variable and its code, and the outputs' variables."""
        names = {x: f"t{i}" for i, x in enumerate(self.nodes)}
        assignments = [
            (name, template(x).format(*map(names.get, x.args)) if x.args else leaf(x))
            for x, name in names.items()
        ]
        return assignments, [names[x] for x in self.outputs]

    @cached_property
    def text(self) -> str:
        """As operators and files hold it, such as `acc; bias; add 0 1; silu 2 -> 3 2`."""
        index = {x: str(i) for i, x in enumerate(self.nodes)}
        steps = (" ".join((x.op, *map(index.__getitem__, x.args))) for x in self.nodes)
        return f"{'; '.join(steps)} -> {' '.join(map(index.__getitem__, self.outputs))}"

    def __repr__(self) -> str:
        return self.text

    @staticmethod
    @functools.lru_cache(1024)
    def parse(text: str) -> "Formula":
        """The text may come from a file and goes into kernels' source, so only known words pass."""
        nodes: list[Expr] = []
        try:
            steps, outputs = text.split(" -> ")
            for op, *indices in map(str.split, steps.split("; ")):
                if not indices:
                    is_name = re.fullmatch(r"[a-z]\w*", op, re.ASCII)
                    nodes.append(Expr(op) if is_name else as_number(float(op)))
                elif len(indices) == _arity(op):
                    nodes.append(apply(op, *(nodes[int(i)] for i in indices)))
                else:
                    raise ValueError(op)
            return Formula.of(*(nodes[int(i)] for i in outputs.split(" ")))
        except (ValueError, LookupError, AttributeError):
            raise ValueError(f"not a formula: {text!r:.200}") from None


def _arity(op: str) -> int:
    if op in PRIMITIVES:
        return len(set(re.findall(r"{\d}", PRIMITIVES[op].triton)))
    return int(op in ACTIVATIONS)


def gradients(y: Expr, grad: Expr, *inputs: Expr) -> tuple[Expr, ...]:
    """Of the inputs, if that of `y` is `grad`."""
    formula = Formula.of(y).expanded
    found = {formula.outputs[0]: grad}
    for x in reversed(formula.nodes):
        parts = PRIMITIVES[x.op].gradients(found[x], x, *x.args) if x.args and x in found else ()
        for argument, part in zip(x.args, parts, strict=False):
            if part is not None:
                found[argument] = found[argument] + part if argument in found else part
    return tuple(found.get(x, ZERO) for x in inputs)


def named(
    roles: Collection[str], activation: str | None = None, has_alpha: bool = False, gated: bool = False
) -> Formula:
    """The epilogue of the API's named arguments, without the operands that are not among the roles:

    activation(alpha * scale_a * scale_b * acc + beta * c + bias) * (acc2 + bias2) + residual
    """
    present = (x in roles for x in ("scale_a", "scale_b", "c", "bias", "bias2", "residual"))
    return _named(activation, has_alpha, gated, *present)


@functools.cache
def _named(activation: str | None, has_alpha: bool, gated: bool, *present: bool) -> Formula:
    scale_a, scale_b, c, bias, bias2, residual = present
    y = ACC * Expr("scale_a") if scale_a else ACC
    y = y * Expr("scale_b") if scale_b else y
    y = y * ALPHA if has_alpha else y
    y = y + Expr("c") * BETA if c else y
    y = y + Expr("bias") if bias else y
    y = activated(activation, y, (ACC2 + Expr("bias2") if bias2 else ACC2) if gated else None)
    return Formula.of(y + Expr("residual") if residual else y)
