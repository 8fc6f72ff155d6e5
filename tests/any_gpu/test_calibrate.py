"""`gemmery calibrate` checks what it times, and `doctor` suggests it."""

import pytest
import torch
from helpers import DEVICE

from gemmery.bench import calibration, doctor
from gemmery.bench.cases import Case
from gemmery.ops.dispatch import gpu_for
from gemmery.planner import speedups
from gemmery.values.gpu import known_gpus

CASES = [
    Case.parse(line) for line in ("matmul fp16 nt 16x32x64", "matmul fp16 nn 24x16x32", "linear fp16 nt 16")
]


@pytest.fixture
def calibrator(tmp_path, monkeypatch):
    monkeypatch.setenv("GEMMERY_STORE", str(tmp_path / "plans.db"))
    yield calibration.Calibrator(torch.device(DEVICE), gpu_for(torch.device(DEVICE), "own"))
    speedups.forget()


def test_the_benchmarks_are_stored_by_kind(calibrator):
    assert sum(1 for _ in calibrator.run(CASES, seconds=300)) == 3
    calibrator.write(calibrator.destination())
    stored = speedups.local(calibrator.gpu)
    assert stored == calibrator.data and not stored.outdated and not stored.failures
    assert {kind: len(rows) for kind, rows in stored.kinds.items()} == {
        "float16 aligned plain": 2,
        "float16 aligned fused": 1,
    }


def test_one_wrong_result_disqualifies_its_kind(calibrator, monkeypatch):
    first, second, _ = sorted(calibration.picks(CASES, calibrator.gpu), key=lambda x: x[0].op != "matmul")
    calibrator.measure(*first)
    monkeypatch.setattr(Case, "pinned", lambda *_: lambda a, b: a @ b + 1)
    calibrator.measure(*second)
    assert not calibrator.kinds and "is wrong" in calibrator.failures["float16 aligned plain"]


def test_nothing_is_stored_without_a_benchmark(calibrator):
    assert not list(calibrator.run(CASES, seconds=0))
    with pytest.raises(ValueError, match="nothing was measured"):
        calibrator.write(calibrator.destination())
    assert speedups.local(calibrator.gpu) is None


def test_doctor_suggests_it_for_a_gpu_that_was_never_measured():
    (finding,) = doctor._calibration_findings(known_gpus()["NVIDIA L4"])
    assert "gemmery calibrate" in finding.fix
