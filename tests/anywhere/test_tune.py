"""The budget and the reports are tested on an executor that only pretends, and the rest on a real search."""

import json
import multiprocessing
import os
import re
import signal
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from helpers import python

import gemmery
from gemmery.bench.cases import Case
from gemmery.ops.dispatch import gpu_for
from gemmery.ops.product import Product
from gemmery.planner import Plan, lockfile, own_plan, policy, ranking, stored
from gemmery.planner.records import Record
from gemmery.runtime import device as devices
from gemmery.tuning import campaign, executor, precompile
from gemmery.values.gpu import known_gpus
from gemmery.values.measurement import Measurement

H100 = known_gpus()["NVIDIA H100 80GB HBM3"]


@pytest.fixture(autouse=True)
def fresh_store(tmp_path, monkeypatch):
    monkeypatch.setenv("GEMMERY_STORE", str(tmp_path / "plans.db"))
    monkeypatch.chdir(tmp_path)


def record_of(plan, **changes):
    found = Record(
        plan.family, plan.precision, plan.config, stored.fingerprint(plan.family), 9.0, 12.0, False, 5
    )
    return replace(found, **changes)


@pytest.fixture
def pretence(tmp_path, monkeypatch):
    """Only jobs move the clock. The vendor takes 12 µs, gemmery 10, a searched plan 9; the bound is M."""
    state = SimpleNamespace(now_s=0.0, searches=[], stop_at=None)

    def time(us):
        return Measurement((us - 0.1, us, us + 0.1), "pretence")

    def work(self, job, tick):
        problem = Case.of(job.product).problem
        plan, record = own_plan(problem, H100), job.records.get(problem)
        if job.search_s:
            if len(state.searches) == state.stop_at:
                raise KeyboardInterrupt
            state.searches.append((job.product.m, job.search_s))
            record = record_of(plan, evaluations=len(state.searches))
        state.now_s += 1 + job.search_s
        times = time(12), time(10), time(9 if record else 10)
        return executor.Finding(problem, *times, plan, job.product.m, record, [], [])

    site = executor.Site(H100, "cuBLAS", (), executor.provenance(torch.device("cpu")))
    monkeypatch.setattr(executor.LocalExecutor, "work", work)
    monkeypatch.setattr(executor.LocalExecutor, "site", lambda self: site)
    monkeypatch.setattr(campaign, "time", SimpleNamespace(monotonic=lambda: state.now_s))
    # The stakes are 10 x 8, 100 x 2 and 1 x 9.
    (tmp_path / "shapes").write_text("m,n,k,count,name\n2,64,64,10,<b>&$x$|\n8,64,64,100,\n1,64,64,1,\n")
    return state


def test_the_budget_goes_by_count_times_gap_to_the_bound(pretence):
    report = gemmery.tune("shapes", budget_s=100)
    order, seconds = zip(*pretence.searches, strict=True)
    assert order == (8, 2, 1) and [s - 3 for s in seconds] == pytest.approx(
        [85 * x / 289 for x in (200, 80, 9)]
    )
    assert report.elapsed_s == pytest.approx(100) and report.saved_fraction == pytest.approx(0.25)
    assert "gemmery saves 0.3330 ± 0.0000 ms, or 25.00 ± 0.00%" in repr(report)


def test_a_second_run_goes_on_where_a_short_one_stopped(pretence):
    first = gemmery.tune("shapes", budget_s=9)
    assert [m for m, _ in pretence.searches] == [8] and "Another run goes on" in repr(first)
    second = gemmery.tune("shapes", budget_s=60)
    assert [m for m, _ in pretence.searches] == [8, 2, 1]
    assert [line.status for line in second.rows] == ["searched before", "searched", "searched"]
    gemmery.tune("shapes", budget_s=60)
    assert len(pretence.searches) == 3
    gemmery.tune("shapes", budget_s=60, again=True)
    assert len(pretence.searches) == 6


def test_ctrl_c_keeps_what_is_finished_and_the_lockfile_alone_remembers_it(pretence, command, monkeypatch):
    pretence.stop_at = 1
    status, out, _ = command("tune", "shapes", "--lock", "lock", "--json")
    assert status == 130 and json.loads(out)["interrupted"]
    assert {x.problem.m: x.record.evaluations for x in lockfile.read("lock").entries} == {8: 1, 2: 0, 1: 0}
    with pytest.raises(KeyboardInterrupt):
        gemmery.tune("shapes")

    pretence.stop_at = None
    monkeypatch.setenv("GEMMERY_STORE", "another.db")
    gemmery.tune("shapes", lock="lock")
    assert [m for m, _ in pretence.searches] == [8, 2, 1]


def test_products_that_were_not_timed_are_locked_too(pretence):
    report = gemmery.tune("shapes", budget_s=0.5, lock="lock")
    assert [line.status for line in report.rows].count("not timed") == 2
    assert {entry.problem.m for entry in lockfile.read("lock").entries} == {1, 2, 8}


def test_every_form_of_the_report_has_the_same_figures(pretence, command, tmp_path):
    report = json.loads(command("tune", "shapes", "--json", "--html", "page.html")[1])
    totals = [report[f"{name}_ms"] for name in ("vendor", "untuned", "tuned", "saved")]
    assert totals == pytest.approx([111e-3 * us for us in (12, 10, 9, 3)])
    half_us = 4.302653 * 0.1 / 3**0.5  # Student's t for three samples
    assert report["rows"][0]["tuned_interval_ms"] == pytest.approx([(9 - half_us) / 1e3, (9 + half_us) / 1e3])
    assert report["tuned_interval_ms"][1] - report["tuned_ms"] == pytest.approx(half_us * 10101**0.5 / 1e3)

    markdown, page = command("tune", "shapes", "--markdown")[1], (tmp_path / "page.html").read_text()
    assert r"| 2x64x64\* | \<b>\&\$x\$\| | 10 | 12.0 ± 0.2 |" in markdown
    assert "<td>&lt;b&gt;&amp;$x$|</td>" in page and "<td>25.0%</td>" in page
    assert [address[:18] for address in re.findall(r'(?:src|href)="([^"]*)', page)] == [
        "data:image/svg+xml"
    ] * 2


def test_a_product_that_would_outlast_the_budget_is_not_started(tmp_path):
    (tmp_path / "shapes").write_text("m,n,k,dtype\n4096,128256,4096,fp32\n8,8,8,fp32\n")
    with gemmery.options(backend="auto"):
        report = gemmery.tune("shapes", budget_s=5, device="cpu")
    assert [line.status for line in report.rows] == [
        "not timed",
        "not searched",
    ] and report.saved_fraction == 0
    assert "nothing to tune" in repr(report) and "longer than the budget" in repr(report)


@pytest.mark.parametrize(
    "text, seconds", [("90", 90), ("5m", 300), ("1h30m", 5400), ("1.5 min", 90), ("2 Hours", 7200)]
)
def test_budgets(text, seconds):
    assert campaign.parse_budget(text) == seconds


@pytest.mark.parametrize(
    "flags, message",
    [
        *((["--budget", text], "bad budget") for text in ("0", "-5", "nan", "5ms", "1 2", "")),
        (["--lock", "shapes"], "would overwrite"),
        (["--lock", "notes"], "not a lockfile"),
        (["--lock", "newer"], "has version 2"),
        (["--lock", "conflict"], "line 2 is a merge conflict"),
        (["--html", "missing/page.html"], "no folder"),
        (["other"], "unexpected 'other'"),
        (["--ray", "--device", "cpu"], "not both"),
    ],
)
def test_a_mistake_is_refused_before_any_work(flags, message, pretence, command, tmp_path):
    header = '{"format": "gemmery lock", "version": %d}\n'
    files = {"notes": "mine", "newer": header % 2, "conflict": header % 1 + "<<<<<<< HEAD\n"}
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    status, _, err = command("tune", "shapes", *flags)
    assert status == 2 and message in err and not pretence.now_s
    assert {name: (tmp_path / name).read_text() for name in files} == files


def test_a_real_search_is_found_by_the_recorded_call_and_through_its_lockfile(tmp_path, monkeypatch):
    a, b = (torch.randn(shape, device=devices.default()).half() for shape in ((16, 32), (32, 24)))
    with gemmery.record() as workload:
        a @ b
    report = gemmery.tune(workload, budget_s=3, lock="lock")
    (line,) = report.rows
    assert line.searched and "the store has" in gemmery.explain(a, b).plan.reason

    monkeypatch.setenv("GEMMERY_STORE", "empty.db")
    monkeypatch.setenv("GEMMERY_LOCK", str(tmp_path / "lock"))
    plan = gemmery.explain(a, b).plan
    assert "lockfile" in plan.reason and plan.config == line.finding.plan.config
    with pytest.raises(ValueError, match="GEMMERY_LOCK"):
        gemmery.tune(workload)


def test_a_search_with_earlier_kernels_is_repeated(tmp_path):
    (tmp_path / "shapes").write_text("m,n,k,dtype\n16,24,32,fp16\n")
    problem, gpu = Case.parse("matmul fp16 nt 16x24x32").problem, gpu_for(devices.default(), "own")
    stored.keep(problem, gpu, record_of(own_plan(problem, gpu), source="earlier"))
    assert gemmery.tune("shapes", budget_s=1).rows[0].searched and stored.find(problem, gpu).current


def lock_plans(first, count):
    for m in range(first, first + count):
        problem = Case.of(Product("float16", 1, m, 64, 64)).problem
        lockfile.update(
            "lock", None, [lockfile.Entry(H100.name, problem, record_of(own_plan(problem, H100)))]
        )


def lock_and_die():
    Path.replace = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
    lock_plans(100, 1)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_writers_of_one_lockfile_lose_no_plan_and_clear_up_after_a_killed_one(tmp_path):
    fork = multiprocessing.get_context("fork")
    (killed := fork.Process(target=lock_and_die)).start()
    killed.join()
    assert len(list(tmp_path.glob(".gemmery-*"))) == 1
    writers = [fork.Process(target=lock_plans, args=(1 + 9 * i, 9)) for i in range(4)]
    for step in fork.Process.start, fork.Process.join:
        list(map(step, writers))
    assert sorted(entry.problem.m for entry in lockfile.read("lock").entries) == list(range(1, 37))
    assert not list(tmp_path.glob(".gemmery-*"))


def entries_after_an_upgrade(gpu):
    """One that was measured with other kernels, and two that are gone."""
    problems = [Case.of(Product("float16", 1, m, 64, 64)).problem for m in (16, 64, 256)]
    plans = [ranking(problem, gpu)[1] for problem in problems]
    records = [
        record_of(plans[0], source="earlier"),
        record_of(plans[1], config={**plans[1].config, "tile_m": 7}),
        record_of(plans[2], family="retired"),
    ]
    return [lockfile.Entry(gpu.name, *pair) for pair in zip(problems, records, strict=True)]


def test_an_upgrade_keeps_the_plans_that_apply_and_names_the_others(tmp_path, monkeypatch):
    gpu = gpu_for(devices.default(), "own")
    kept, gone, _ = entries = entries_after_an_upgrade(gpu)
    foreign = gone._replace(gpu="another GPU")
    text = lockfile.as_text([*entries, foreign])
    assert text == lockfile.as_text([foreign, *entries[::-1]])
    (tmp_path / "lock").write_bytes(text.replace("\n", "\r\n").encode("utf-16"))

    monkeypatch.setenv("GEMMERY_LOCK", str(tmp_path / "lock"))
    assert policy.choose(kept.problem, gpu, "own").config == kept.record.config
    with pytest.warns(RuntimeWarning, match="64x64x64 .* no longer applies"):
        assert policy.choose(gone.problem, gpu, "own") == own_plan(gone.problem, gpu)

    dropped = lockfile.update("lock", gpu, [])
    assert sorted(re.search(r"\d+x64x64", text)[0] for text in dropped) == ["256x64x64", "64x64x64"]
    assert sorted(lockfile.read("lock").entries, key=str) == sorted([kept, foreign], key=str)


def test_precompile_fills_the_cache_without_the_gpu(tmp_path):
    pytest.importorskip("cuda.bindings")
    (tmp_path / "gemmery.lock").write_text(lockfile.as_text(entries_after_an_upgrade(H100)))
    done = python("-m", "gemmery", "precompile", "--json", XDG_CACHE_HOME=tmp_path)
    found = json.loads(done.stdout)
    assert (found["plans"], found["older"], len(found["left_out"])) == (1, 1, 2)
    assert len(list((tmp_path / "gemmery" / "kernels").iterdir())) == found["kernels"] > 1


def test_precompile_takes_a_models_configuration(command, monkeypatch, tmp_path):
    pytest.importorskip("cuda.bindings")
    sizes = {"hidden_size": 64, "intermediate_size": 96, "vocab_size": 128, "num_attention_heads": 2}
    (tmp_path / "config.json").write_text(
        json.dumps({"model_type": "llama", "num_hidden_layers": 1, **sizes})
    )
    compiled = []
    monkeypatch.setattr(precompile, "_check_cache", lambda: None)
    monkeypatch.setattr(Plan, "compile", lambda _, problem, gpu: compiled.append((problem, gpu)) or [])
    assert command("precompile", "config.json", "--gpu", "h100", "--dtype", "fp16")[0] == 0
    assert {(x.op, x.a.dtype, x.n, x.k, gpu) for x, gpu in compiled if x.m == 1} == {
        (op, "float16", n, k, H100)
        for op, n, k in (("product", 64, 64), ("gated", 96, 64), ("product", 64, 96), ("product", 128, 64))
    }
    for name, cause in {"gone.lock": "cannot read", "gone.json": "no lockfile or model"}.items():
        status, _, error = command("precompile", tmp_path / name)
        assert status == 2 and cause in error
