"""The plan store, and how the planner follows it."""

import errno
import fcntl
import multiprocessing
import os
import signal
import sqlite3
import sys
import warnings
from dataclasses import replace
from types import SimpleNamespace

import pytest
from helpers import H100, python

from gemmery import planner
from gemmery.bench.cases import Case
from gemmery.planner import policy, records, stored
from gemmery.planner import store as stores
from gemmery.planner.records import Record, bucket_of
from gemmery.planner.store import Store
from gemmery.values.gpu import identify
from gemmery.values.problem import Problem

PROBLEM = Case.parse("matmul bf16 nt 120x4096x4096").problem
RECORD = Record("hopper", None, {"width": 64}, "abc", 12.5, 14.0, False)
FORK = multiprocessing.get_context("fork")
pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning", "ignore:.*fork:DeprecationWarning")


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.setenv("GEMMERY_STORE", str(file := tmp_path / "a b?#%" / "plans.db"))
    file.parent.mkdir()
    return file


def record_of(plan, **changes):
    source = stored.fingerprint(plan.family)
    return replace(RECORD, family=plan.family, config=plan.config, **{"source": source} | changes)


def of(line):
    return Case.parse(line).problem


@pytest.mark.parametrize("line", ["linear tf32 tn 3x5x7", "scaled fp8 nt 16x16x32", "axpy fp64 nn 4x4x1"])
def test_a_problem_survives_json(line):
    assert Problem.from_json(of(line).as_json()) == of(line)


@pytest.mark.parametrize(
    "change", [{"m": "3"}, {"a": [1]}, {"op": "x"}, {"colour": 1}, {"b": None}, {"k": -1}]
)
def test_what_is_no_problem_is_refused(change):
    with pytest.raises(ValueError, match="not a problem"):
        Problem.from_json(PROBLEM.as_json() | change)


@pytest.mark.parametrize(
    "change", [{"config": []}, {"time_us": "1"}, {"precision": "x"}, {"config": {"a": 1.5}}]
)
def test_what_is_no_record_is_refused(change):
    with pytest.raises(ValueError, match="not a plan"):
        Record.from_json(RECORD.as_json() | change)


def test_the_key_is_the_whole_problem_and_the_gpu(path):
    others = [
        of("matmul bf16 nn 120x4096x4096"),
        of("matmul fp16 nt 120x4096x4096"),
        of("linear bf16 nt 120x4096x4096"),
        of("matmul bf16 nt 129x4096x4096"),
        replace(PROBLEM, a=PROBLEM.a._replace(alignment_bytes=2)),
        replace(PROBLEM, a=PROBLEM.a._replace(row_stride=4097)),
        replace(PROBLEM, precision="tf32"),
        replace(PROBLEM, batch_invariant=True),
    ]
    Store(path).put(PROBLEM, "it's; a GPU", RECORD)
    assert Store(path).near(PROBLEM, "it's; a GPU") == {PROBLEM: RECORD}
    assert not Store(path).near(PROBLEM, "another")
    assert not any(Store(path).near(other, "it's; a GPU") for other in others)


def test_similar_m_share_a_bucket_even_where_strides_grow_with_m():
    assert bucket_of(of("gemm bf16 tn 4x72x64x64")) == bucket_of(of("gemm bf16 tn 4x128x64x64"))


def write_many(path, first, count, done=None):
    for k in range(first, first + count):
        Store(path).put(replace(PROBLEM, k=k), "gpu", RECORD)
        if done:
            done.send(k)


def test_many_processes_write_at_once(path):
    writers = [FORK.Process(target=write_many, args=(path, 10 * i, 10)) for i in range(6)]
    for step in FORK.Process.start, FORK.Process.join:
        list(map(step, writers))
    assert all(Store(path).near(replace(PROBLEM, k=k), "gpu") for k in range(60))


def test_a_kill_loses_no_finished_result(path):
    finished = []
    for i in range(5):
        reader, done = FORK.Pipe(False)
        (writer := FORK.Process(target=write_many, args=(path, 1000 * i, 1000, done))).start()
        finished += [reader.recv() for _ in range(3 + i)]
        os.kill(writer.pid, signal.SIGKILL)
        writer.join()
        while reader.poll():
            finished.append(reader.recv())
    assert all(Store(path).near(replace(PROBLEM, k=k), "gpu") for k in finished)


@pytest.mark.parametrize("content", [b"\n", b'{"format": "gemmery lock", "version": 1}\n' * 9])
def test_a_file_that_never_was_a_store_is_left_alone(content, path):
    path.write_bytes(content)
    with pytest.warns(RuntimeWarning, match="it is not a plan store"):
        (store := Store(path)).put(PROBLEM, "gpu", RECORD)
        assert store.near(PROBLEM, "gpu") == {PROBLEM: RECORD}
    assert list(path.parent.iterdir()) == [path] and path.read_bytes() == content


def test_a_corrupt_file_is_set_aside(path):
    Store(path).put(PROBLEM, "gpu", RECORD)
    path.write_bytes(junk := path.read_bytes()[:100] + b"\xff" * 9000)
    with pytest.warns(RuntimeWarning, match="plans.db is corrupt"):
        Store(path).put(PROBLEM, "gpu", RECORD)
    assert [file.read_bytes() for file in path.parent.glob("plans.db.corrupt-*")] == [junk]
    assert Store(path).near(PROBLEM, "gpu") == {PROBLEM: RECORD}


def test_a_corrupt_file_is_set_aside_on_nfs(path, monkeypatch):
    def nfs_flock(file, operation, flock=fcntl.flock):
        read_only = (fcntl.fcntl(file, fcntl.F_GETFL) & os.O_ACCMODE) == os.O_RDONLY
        if read_only and (operation & fcntl.LOCK_EX):
            raise OSError(errno.EBADF, "Bad file descriptor")
        flock(file, operation)

    monkeypatch.setattr(fcntl, "flock", nfs_flock)
    monkeypatch.delenv("GEMMERY_STORE")  # in gemmery's own folder, any file of that name is the store
    path.write_bytes(b"not a database " * 500)
    with pytest.warns(RuntimeWarning, match="has been moved"):
        Store(path).put(PROBLEM, "gpu", RECORD)
    assert Store(path).near(PROBLEM, "gpu") == {PROBLEM: RECORD}


def test_a_bucket_is_read_once_until_another_process_writes(path, monkeypatch):
    writer, reader, reads = Store(path), Store(path), []
    for m in range(70, 128, 4):
        writer.put(replace(PROBLEM, m=m), "gpu", RECORD)
    os.utime(path, (1, 1))
    monkeypatch.setattr(reader, "_run", lambda *args, run=reader._run: reads.append(args) or run(*args))
    assert [x.m for x in reader.near(replace(PROBLEM, m=99), "gpu")] == [98, 102, 94, 106]
    assert PROBLEM not in reader.near(PROBLEM, "gpu") and len(reads) == 1
    writer.put(PROBLEM, "gpu", RECORD)
    assert next(iter(reader.near(PROBLEM, "gpu"))) == PROBLEM


@pytest.mark.parametrize(
    "pragma, message", [("user_version = 2", "version 2"), ("application_id = 7", "another")]
)
def test_a_newer_or_foreign_file_is_left_untouched(pragma, message, path):
    Store(path).put(PROBLEM, "gpu", RECORD)
    sqlite3.connect(path).execute(f"PRAGMA {pragma}").connection.close()
    before, store = path.read_bytes(), Store(path)
    with pytest.warns(RuntimeWarning, match=message):
        assert not store.near(PROBLEM, "gpu")
        store.put(PROBLEM, "gpu", RECORD)
    assert path.read_bytes() == before and store.near(PROBLEM, "gpu") == {PROBLEM: RECORD}


def test_a_read_only_file_still_serves(path, monkeypatch):
    Store(path).put(PROBLEM, "gpu", RECORD)
    # No permission stops root, so this does what SQLite does with a protected file.
    connect, before, store = sqlite3.connect, path.read_bytes(), Store(path)
    monkeypatch.setattr(stores.sqlite3, "connect", lambda at, *a, **k: connect(at[:-2] + "ro", *a, **k))
    assert store.near(PROBLEM, "gpu") == {PROBLEM: RECORD}
    with pytest.warns(RuntimeWarning, match="cannot write"):
        store.put(PROBLEM, "gpu", faster := replace(RECORD, time_us=1))
    assert store.near(PROBLEM, "gpu") == {PROBLEM: faster} and path.read_bytes() == before


def test_a_path_that_cannot_exist_costs_one_warning(path):
    path.touch()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        store = Store(path / "plans.db")
        for _ in range(2):
            store.put(PROBLEM, "gpu", RECORD)
    assert len(caught) == 1 and store.knows("gpu") and not store.knows("another")


def test_the_planner_follows_the_store_and_says_so(path):
    runner_up = planner.ranking(PROBLEM, H100)[1]
    stored.keep(PROBLEM, H100, record_of(runner_up))
    for backend in "auto", "own":
        plan = policy.choose(PROBLEM, H100, backend)
        assert plan.config == runner_up.config and "the store" in plan.reason and "14 µs" in plan.reason
    assert policy.choose(PROBLEM, H100, "vendor").family == planner.VENDOR
    assert policy.untuned(PROBLEM, H100, "own").config != runner_up.config


def test_auto_takes_whichever_the_search_showed_to_be_faster(path):
    gpu = identify("unheard of", "sm_86", 80, 100 << 10, 6 << 20)
    own = planner.own_plan(PROBLEM, gpu)
    assert policy.choose(PROBLEM, gpu, "auto").family == planner.VENDOR and not stored.knows(gpu)
    stored.keep(PROBLEM, gpu, record_of(own))
    assert policy.choose(PROBLEM, gpu, "auto").family == "portable" and stored.knows(gpu)
    stored.keep(PROBLEM, gpu, record_of(own, prefers_vendor=True))
    assert [policy.choose(PROBLEM, gpu, backend).family for backend in ("auto", "own")] == [
        "vendor",
        "portable",
    ]


def test_a_similar_m_borrows_a_plan_unless_it_suits_it_badly(path):
    similar = of("matmul bf16 nt 112x4096x4096")
    plans = planner.ranking(similar, H100)
    stored.keep(PROBLEM, H100, record_of(plans[1]))
    plan = policy.choose(similar, H100, "own")
    assert plan.config == plans[1].config and "M = 120" in plan.reason
    stored.keep(PROBLEM, H100, record_of(plans[-1]))
    assert policy.choose(similar, H100, "own").config == plans[0].config


def test_a_plan_outlives_its_kernels_source_while_it_is_on_offer(path):
    runner_up = planner.ranking(PROBLEM, H100)[1]
    stored.keep(PROBLEM, H100, older := record_of(runner_up, source="an older kernel"))
    plan = policy.choose(PROBLEM, H100, "own")
    assert plan.config == runner_up.config and "an earlier version" in plan.reason
    assert stored.covers(PROBLEM, H100)

    for change in {"config": runner_up.config | {"width": 7}}, {"family": "retired"}:
        stored.keep(PROBLEM, H100, gone := replace(older, **change))
        assert policy.choose(PROBLEM, H100, "own") == policy.untuned(PROBLEM, H100, "own")
        assert not stored.covers(PROBLEM, H100)
        assert Store(path).near(PROBLEM, H100.name) == {PROBLEM: gone}  # another version may share the file


def test_a_choice_that_a_stored_plan_lacks_counts_as_zero(path):
    runner_up = planner.ranking(PROBLEM, H100)[1]
    older = {name: value for name, value in runner_up.config.items() if value}
    stored.keep(PROBLEM, H100, replace(record_of(runner_up), config=older))
    assert older != runner_up.config == policy.choose(PROBLEM, H100, "own").config


def test_a_plan_outside_the_space_never_runs(path):
    """Here it would split K, and so change the bits of a batch-invariant product."""
    invariant = replace(PROBLEM, batch_invariant=True)
    split = next(plan for plan in planner.ranking(PROBLEM, H100) if plan.config.get("cluster_k", 1) > 1)
    stored.keep(invariant, H100, record_of(split))
    assert policy.choose(invariant, H100, "own") == policy.untuned(invariant, H100, "own")


def test_the_fingerprint_follows_the_kernels_and_not_the_model(tmp_path, monkeypatch):
    inner = SimpleNamespace(__name__="inner", __file__=tmp_path / "one" / "inner" / "__init__.py")
    monkeypatch.setattr(records.families, "__file__", str(tmp_path / "__init__.py"))
    monkeypatch.setitem(records.families.FAMILIES, "inner", inner)
    monkeypatch.setitem(sys.modules, "inner", inner)
    prints = []
    for name in "one/inner/x.cu", "one/cuda/x.cuh", "rounding.py", "one/inner/model.py", "one/other/x.py":
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(name)
        prints.append(records.fingerprint.__wrapped__("inner"))
    assert len(set(prints)) == 3 and prints[2] == prints[3] == prints[4]


def test_without_a_store_a_call_imports_nothing_of_the_search(path):
    code = (
        "import sys, gemmery, torch; a = torch.ones(8, 8); gemmery.explain(a, a);"
        "print(sorted({'sqlite3', 'scipy', 'filelock', 'gemmery.tuning.tuner'} & {*sys.modules}))"
    )
    assert python("-c", code, GEMMERY_BACKEND="own").stdout == "[]\n" and not path.exists()
