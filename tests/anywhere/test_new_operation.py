"""Every tool learns of a new operation from the operation's own module."""

import importlib
import json
import sys
from unittest.mock import patch

import pytest
from helpers import random

import gemmery
from gemmery.families import FAMILIES
from gemmery.ops.operation import BY_FUNCTION
from gemmery.ops.product import OPERATIONS
from gemmery.planner import lockfile
from gemmery.runtime import interpreter
from gemmery.values.problem import Problem


@pytest.fixture(scope="module", autouse=True)
def toy():
    with patch.dict(FAMILIES), patch.dict(OPERATIONS), patch.dict(BY_FUNCTION), patch.dict(Problem.TYPES):
        yield importlib.import_module("toy")
    del sys.modules["toy"]


@pytest.fixture(autouse=True)
def fresh_store(tmp_path, monkeypatch):
    monkeypatch.setenv("GEMMERY_STORE", str(tmp_path / "plans.db"))


def test_bench(command):
    status, out, _ = command("bench", "--op", "square", "--sizes", 16, "--iters", 2, "--json")
    assert status == 0 and {row["op"] for row in json.loads(out)["rows"]} == {"square"}


def test_search(command):
    status, out, _ = command("search", "-k", "square", "--shape", 8, "--dtype", "fp64", "-r", 1, "--json")
    (row,) = json.loads(out)["rows"]
    assert status == 0 and row["plan"]["family"] == "toy" and row["search"]["failed"] == 0


def test_inspect(command, monkeypatch):
    pytest.importorskip("cuda.bindings")
    monkeypatch.setattr(interpreter, "switch_off", lambda: True)  # this kernel is not Triton's
    status, out, _ = command("inspect", "--op", "square", "--target", "sm_90", "--shape", 256, "--json")
    assert status == 0 and json.loads(out)["plan"]["family"] == "toy" and json.loads(out)["registers"] > 0


def test_record_and_tune(toy, tmp_path):
    with gemmery.record() as workload:
        toy.square(random(8, 16).double(), random(16, 8).double())
    workload.save(tmp_path / "workload.json")
    (line,) = gemmery.tune(tmp_path / "workload.json", budget_s=1, lock=tmp_path / "lock").rows
    (entry,) = lockfile.read(tmp_path / "lock").entries
    assert line.product.op == "square" and line.searched and type(entry.problem) is toy.Squared
