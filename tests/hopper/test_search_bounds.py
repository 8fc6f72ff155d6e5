"""Every plan of a problem is right, and none is faster than its bound."""

import pytest

from gemmery.bench.cases import Case
from gemmery.runtime import device as devices
from gemmery.search.rules import Rules
from gemmery.tuning import tuner


@pytest.mark.parametrize(
    "line", ["matmul bf16 nt 192x800x27648", "matmul bf16 nt 2048x2112x2048", "gemv fp32 nt 16384x1x8192"]
)
def test_no_plan_beats_its_bound(line, monkeypatch, tmp_path):
    monkeypatch.setenv("GEMMERY_STORE", str(tmp_path / "plans.db"))
    rules = Rules("exhaustive", timeout=600)
    result = tuner.search(Case.parse(line).problem, devices.default(), rules).result
    assert not [trial for trial in result.trials if trial.failure] and result.evaluations == result.size
    assert not [trial for trial in result.trials if trial.time_us < result.candidates.bounds_us[trial.row]]
