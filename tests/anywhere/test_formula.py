"""The epilogue language itself: its text, its derivatives and its algebra."""

import math
import pickle

import pytest
import torch
import torch.nn.functional as F

import gemmery
from gemmery.ops.fused.tracing import trace
from gemmery.ops.pointwise import ACTIVATE, evaluate
from gemmery.values.activations import ACTIVATIONS
from gemmery.values.expression import PRIMITIVES, Expr, apply, where
from gemmery.values.formula import ACC, ACC2, Formula, gradients, named
from gemmery.values.identities import activation_of

X, Y, GRAD = map(Expr, ("x", "y", "grad"))


def formula_of(function):
    return trace(function, (), torch.float32).with_constants


def test_text_and_pickles_give_the_same_formula():
    formula = Formula.of(where(-math.inf > ACC, math.nan, -0.0) * ACC2, *named(["bias"], "gelu").outputs)
    assert Formula.parse(formula.text) == formula == pickle.loads(pickle.dumps(formula))


@pytest.mark.parametrize(
    "text",
    ["acc", "acc -> 1", "acc; add 0 -> 1", "acc; system 0 -> 1", "acc(); exp 0 -> 1", "a.b -> 0", None],
)
def test_only_known_words_reach_a_kernels_source(text):
    with pytest.raises(ValueError, match="not a formula"):
        Formula.parse(text)


@pytest.mark.parametrize(
    "code",
    [
        "F.relu(acc) ** 2",
        "30 * torch.tanh(acc * 0.125)",
        "operands[1] + operands[0] * (acc + operands[1])",
        "torch.exp(-torch.clamp(torch.abs(operands[1]) + 3 - acc, min=0))",
        "(-acc) ** 2 - (operands[0] - acc) / (operands[1] * acc)",
        "torch.where((acc > 0) & ~(operands[0] <= acc), acc, float('-inf'))",
        "t0 = acc + operands[0]; F.gelu(t0, approximate='tanh'), t0",
    ],
)
def test_explain_prints_a_formula_as_it_was_written(code):
    *statements, result = code.split("; ")

    def function(acc, *operands):
        names = {"torch": torch, "F": F, "acc": acc, "operands": operands}
        exec("\n".join(statements), names)
        return eval(result, names)

    a, operands = torch.ones(8, 8), [torch.ones(8), torch.ones(8, 1)]
    assert f"epilogue     {code}\n" in repr(gemmery.explain(a, a, epilogue=function, operands=operands))


@pytest.mark.parametrize("op", [*PRIMITIVES, *ACTIVATIONS])
def test_each_derivative_is_autograds(op):
    arity = 3 if op == "where" else 2 if op in PRIMITIVES and "{1}" in PRIMITIVES[op].triton else 1
    y = apply(op, *(X < 1, X, Y)[-arity:][:: 1 if arity > 1 else -1]) * X
    x = torch.linspace(0.1 if op in ("log", "log1p", "sqrt", "rsqrt") else -3, 3, 13, dtype=torch.float64)
    leaves = x.clone().requires_grad_(), x.flip(0).requires_grad_()  # they are equal in the middle
    inputs = {"x": leaves[0], "y": leaves[1], "grad": torch.randn_like(x)}
    (value,) = evaluate(Formula.of(y), inputs)
    expected = torch.autograd.grad(value, leaves, inputs["grad"], materialize_grads=True)
    for ours, theirs in zip(evaluate(Formula(gradients(y, GRAD, X, Y)), inputs), expected, strict=True):
        torch.testing.assert_close(ours.expand_as(theirs), theirs, equal_nan=True)


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_an_activations_expression_is_pytorchs_function(name):
    x = torch.tensor([-30, -2, -1e-3, 0, 0.5, 7, math.nan], dtype=torch.float64)
    (ours,) = evaluate(Formula.of(Expr(name, X)).expanded, {"x": x})
    torch.testing.assert_close(ours, ACTIVATE[name](x), equal_nan=True, rtol=1e-12, atol=1e-15)


@pytest.mark.parametrize(
    ("name", "function"),
    [
        ("silu", lambda x: x / (1 + torch.exp(-x))),
        ("silu", lambda x: x.sigmoid() * x),
        ("gelu", lambda x: x * 0.5 * (1 + torch.erf(x / math.sqrt(2)))),
        ("gelu_tanh", lambda x: 0.5 * x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))),
        ("gelu_tanh", lambda x: 0.5 * x * (1 + torch.tanh(x * 0.7978845608 * (1 + 0.044715 * x * x)))),
        ("relu", lambda x: F.threshold(x, 0, 0)),
        (None, lambda x: F.threshold(x, 0.02, 0)),
        (None, lambda x: x.clamp(min=1e-10)),
        (None, lambda x: x.relu() + 1e-12),
        (None, lambda x: x.relu() + 2**23 - 2**23),
        (None, lambda x: F.leaky_relu(x, 1e-12)),
        (None, lambda x: F.silu(x).clamp(max=1e30)),
        (None, lambda x: x * (1.702 * x).sigmoid()),
        (None, lambda x: 0.5 * x * (1 + torch.tanh(0.79788 * (x + 0.044715 * x**3)))),
    ],
)
def test_an_activation_is_known_by_its_structure(name, function):
    assert activation_of(formula_of(function).outputs[0], ACC) == name
