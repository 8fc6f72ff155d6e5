"""The calls that could compute a GEMM and the region after it, the most specific first."""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch.fx import Node

from gemmery.integration.inductor import graphs
from gemmery.integration.inductor.graphs import value
from gemmery.integration.inductor.products import Product
from gemmery.integration.inductor.regions import Region
from gemmery.ops.fused.operation import settings_for
from gemmery.ops.fused.quantized import GEMM_ROLES
from gemmery.ops.operation import Settings
from gemmery.values import identities
from gemmery.values.expression import Expr, as_number
from gemmery.values.formula import ACC, ACC2, ALPHA, BETA, SCALARS, Formula, named
from gemmery.values.fused import FusedGemm
from gemmery.values.quantized import FusedQuantizedGemm


def _addends(y: Expr, operands: dict[str, Node]) -> list[tuple[Expr, Node | None]]:
    """`y` as another expression plus an operand, in each way that it is, and then as itself."""
    splits = [(rest, operands[term.op]) for rest, term in identities.addends(y) if term.op in operands]
    return [*splits, (y, None)]


def gate_activation(formula: Formula) -> str | None:
    """Its name, if the formula is activation(acc) * acc2."""
    y = formula.outputs[0]
    gate = y.args[y.args[0] is ACC2] if y.op == "mul" and ACC2 in y.args else None
    return identities.activation_of(gate, ACC) if gate else None


def _named(products: list[Product], formula: Formula, operands: dict[str, Node]) -> Iterator[Product]:
    """As the API's bias, activation, gate and residual, for which searches may have found plans."""
    (first, *others), y = products, formula.outputs[0]
    if others:
        if (activation := gate_activation(formula)) and not any("bias" in x.inputs for x in products):
            both = first.beside(*others, gated=True)
            yield replace(both, settings=both.settings._replace(activation=activation))
        return
    vectors = {name: x for name, x in operands.items() if value(x).ndim == 1 and "bias" not in first.inputs}
    pres = [(x, bias) for x in formula.nodes for rest, bias in _addends(x, vectors) if rest is ACC]
    for rest, residual in _addends(y, {} if "residual" in first.inputs else operands):
        for x, bias in reversed(pres):
            if (activation := identities.activation_of(rest, x)) or rest is x:
                addends = {role: node for role, node in (("bias", bias), ("residual", residual)) if node}
                function = first.settings.function if first.quantized else "gemm"
                settings = first.settings._replace(function=function, activation=activation)
                yield replace(first, settings=settings, inputs=first.inputs | addends)
                return


def _general(products: list[Product], formula: Formula, operands: dict[str, Node]) -> Iterator[Product]:
    """As a formula, which takes in the GEMMs' own scales and addends."""
    first, operands, own = products[0], dict(operands), {}
    for acc, product in zip((ACC, ACC2), products, strict=False):
        extras = {f"{acc.op}_{role}": x for role, x in product.inputs.items() if role not in GEMM_ROLES}
        names = {Expr(name.removeprefix(f"{acc.op}_")): Expr(name) for name in extras}
        numbers = dict(zip((ALPHA, BETA), map(as_number, product.scalars), strict=True))
        epilogue = named(product.inputs, has_alpha=product.settings.has_alpha)
        (own[acc],) = epilogue.replaced({ACC: acc} | names | numbers).outputs
        operands |= extras
    if len(operands) > len(FusedGemm.OPERANDS):
        return
    roles = dict(zip(operands, FusedGemm.OPERANDS, strict=False))
    formula = formula.replaced(own).replaced({Expr(name): Expr(role) for name, role in roles.items()})
    weights = {role: x.inputs["b"] for role, x in zip(("b", "b2"), products, strict=False)}
    inputs = {"a": first.inputs["a"], **weights}
    inputs |= {roles[name]: x for name, x in operands.items()}
    if first.quantized:
        inputs |= {role: x for role, x in first.inputs.items() if role in GEMM_ROLES}
        settings = Settings(
            FusedQuantizedGemm.op, precision=first.settings.precision, activation=formula.text
        )
        yield replace(first, settings=settings, inputs=inputs, scalars=(0.0,) * len(SCALARS))
        return
    # The graph rounds a 16-bit GEMM. An epilogue that may do so too can wait for its tiles of operands.
    tiles = operands and all(graphs.same_shape(x, first.result) for x in operands.values())
    may_round = tiles and value(first.result).itemsize == 2
    for choice in (formula.replaced({ACC: Expr("rounded", ACC)}), formula)[not may_round :]:
        settings = settings_for(choice, precision=first.settings.precision)
        yield replace(first, settings=settings, inputs=inputs, scalars=(0.0,) * len(SCALARS))


def candidates(products: list[Product], region: Region, operands: dict[str, Node]) -> Iterator[Product]:
    """The operands have the shapes that the call needs."""
    found = [*_named(products, region.formula, operands)] if len(region.results) == 1 else []
    found += (
        [] if products[0].quantized and len(products) > 1 else _general(products, region.formula, operands)
    )
    dtype, usual = value(region.results[0]).dtype, value(products[0].inputs["a"]).dtype
    out_dtype: torch.dtype | None = None if dtype == usual else dtype
    return (replace(x, settings=x.settings._replace(out_dtype=out_dtype)) for x in found)
