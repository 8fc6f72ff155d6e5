"""What keeps a new kind of product, or a new PyTorch, from going wrong in silence."""

import ast
from dataclasses import dataclass, fields, replace
from pathlib import Path

import pytest
from helpers import H100

import gemmery
from gemmery.bench.cases import Case
from gemmery.families import FAMILIES
from gemmery.runtime.device import INTERPRETER
from gemmery.values.operand import Scales
from gemmery.values.problem import Gemm, Problem

PLAIN = Case.parse("matmul bf16 nt 256").problem


@pytest.mark.parametrize("gpu", [H100, INTERPRETER], ids=lambda gpu: gpu.arch)
def test_no_family_accepts_what_it_has_not_listed(gpu):
    @dataclass(frozen=True)
    class Invented(Gemm):
        pass

    scaled = PLAIN.a._replace(scales=Scales(PLAIN.a._replace(dtype="float32"), 3, 7))
    strangers = [
        Invented(**{field.name: getattr(PLAIN, field.name) for field in fields(PLAIN)}),
        replace(PLAIN, a=scaled),
        replace(PLAIN, a=PLAIN.a._replace(dtype="int32"), b=PLAIN.b._replace(dtype="int32")),
    ]
    assert any(family.accepts(PLAIN, gpu) for family in FAMILIES.values())
    assert not [name for name, family in FAMILIES.items() for x in strangers if family.accepts(x, gpu)]


def kinds_of(cls):
    return [name for kind in cls.__subclasses__() for name in (kind.__name__, *kinds_of(kind))]


def type_tests(file):
    """The lines that compare a type with a class of problem, or that ask for an instance of one."""
    problems = {*kinds_of(Problem)}
    for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
        asks = isinstance(node, ast.Call) and getattr(node.func, "id", "") in ("isinstance", "issubclass")
        words = (
            {x.id for x in ast.walk(node) if isinstance(x, ast.Name)}
            if asks or isinstance(node, ast.Compare)
            else ()
        )
        if (asks or "type" in words) and problems.intersection(words):
            yield f"{file.name}:{node.lineno}"


def test_shared_code_goes_by_a_problems_properties_and_never_by_its_type():
    root = Path(gemmery.__file__).parent
    shared = (
        "planner/*.py",
        "search/*.py",
        "runtime/*.py",
        "families/hopper/*.py",
        "ops/dispatch.py",
        "ops/layers.py",
    )
    assert not [line for pattern in shared for file in root.glob(pattern) for line in type_tests(file)]
    assert [*type_tests(root / "families/elementwise/__init__.py")], "a family does list what it accepts"


def test_a_problem_keeps_the_json_of_version_1():
    matrix, vector = ["float16", 0, 8, 1, 16], ["float32", 0, 1, 0, 4]
    sizes = {"batch": 1, "m": 8, "n": 8, "k": 8, "a": matrix, "b": matrix, "out": matrix}
    for data in (
        sizes
        | {"scale_a": vector, "c": matrix, "has_alpha": True, "activation": "relu", "batch_invariant": True},
        sizes | {"b2": matrix, "op": "gated", "activation": "silu"},
    ):
        assert list(Problem.from_json(data).as_json().items()) == list(data.items())
    for data in (sizes | {"op": "invented"}, sizes | {"op": "gated"}, sizes | {"b2": matrix}):
        with pytest.raises(ValueError, match="not a problem"):
            Problem.from_json(data)
