"""The search on spaces whose times are known: what it finds, what it skips, when it stops, and its log."""

import itertools
import json
import math
from dataclasses import replace

import numpy as np
import pytest

from gemmery.search import loop
from gemmery.search.candidates import Candidates
from gemmery.search.result import Trial
from gemmery.search.rules import ALGORITHMS, Rules
from gemmery.tuning.experiment import read_settings

PRUNING = [name for name in ALGORITHMS if name != "exhaustive"]


def landscape(dimensions=3, seed=0):
    """A bowl with one ridge and a little noise, whose bottom is off its centre."""
    rows = list(itertools.product([8, 16, 32, 64, 128], repeat=dimensions))
    x, rng = np.log2(rows), np.random.default_rng(seed)
    times = 10 + np.square(x - rng.uniform(3, 7, dimensions)).sum(1) + 3 * (x[:, 0] > x[:, 1])
    return list("abcdef"[:dimensions]), rows, times * rng.uniform(1, 1.02, len(rows))


def run(candidates, times, seed=0, offered=None, **rules):
    def evaluate(wanted, _):
        if offered is not None:
            offered.append(wanted.tolist())
        row = int(wanted[0])
        return Trial(row, float(times[row]), None if times[row] < math.inf else "it crashed")

    return loop.search(candidates, evaluate, Rules(**{"timeout": math.inf} | rules), seed, {"name": "bowl"})


@pytest.fixture
def bounded():
    names, rows, times = landscape()
    return Candidates(names, rows, {"DRAM": np.full(len(rows), 5.0), "tensor cores": 0.8 * times}), times


@pytest.mark.parametrize("algorithm", PRUNING)
def test_a_finished_search_has_proven_the_best_and_never_prepared_a_loser(algorithm, bounded):
    (candidates, times), offered = bounded, []
    result = run(candidates, times, offered=offered, algorithm=algorithm)
    assert (result.best_us, result.gap, result.stopped_by) == (times.min(), 0, "proof")
    assert result.pruned > result.size / 2 and result.pruned + result.evaluations == result.size
    for rows, (best_us, _) in zip(offered[1:], result.history, strict=False):
        assert candidates.bounds_us[rows].max() < best_us
    assert all(proven_us <= times.min() for _, proven_us in result.history)


def test_what_the_estimates_expect_to_be_pruned_is_not_prepared(bounded):
    candidates, offered = replace(bounded[0], estimates_us=bounded[1]), []
    run(candidates, bounded[1], offered=offered)
    assert len(offered[0]) > 1 and candidates.bounds_us[offered[0]].max() < bounded[1].min()


def test_exhaustive_search_times_everything_once(bounded):
    assert [trial.row for trial in run(*bounded, algorithm="exhaustive").trials] == list(range(125))


def test_best_bound_first_follows_the_bounds(bounded):
    rows = [trial.row for trial in run(*bounded, algorithm="bound").trials]
    assert rows == bounded[0].bounds_us.argsort()[: len(rows)].tolist()


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_it_stops_at_a_proven_distance(algorithm, bounded):
    result = run(*bounded, algorithm=algorithm, distance_to_best=30)
    assert result.best_us / bounded[1].min() - 1 <= result.gap <= 0.3
    assert result.stopped_by == "distance_to_best"
    assert result.evaluations < run(*bounded, algorithm=algorithm).evaluations


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_it_stops_after_so_many_evaluations_and_prepares_no_more(algorithm, bounded):
    offered = []
    result = run(*bounded, offered=offered, algorithm=algorithm, max_evaluations=3)
    assert (result.evaluations, result.stopped_by) == (3, "max_evaluations")
    assert list(map(len, offered)) == [3, 2, 1] and result.gap > 0


def test_a_timeout_still_allows_one_trial(bounded):
    result = run(*bounded, timeout=1e-9)
    assert (result.evaluations, result.stopped_by) == (1, "timeout")


@pytest.mark.parametrize("algorithm", ALGORITHMS)
@pytest.mark.parametrize("failing", [slice(0, None, 3), slice(None)])
def test_failures_are_set_aside(algorithm, failing):
    names, rows, times = landscape(2)
    times[failing] = math.inf
    result = run(Candidates(names, rows), times, algorithm=algorithm)
    assert result.best_us == times.min() and result.summary()["failed"] == np.isinf(times).sum()


def test_learning_beats_chance():
    def share(algorithm):
        spaces = (landscape(5, seed) for seed in range(6))
        return np.mean(
            [
                times.min()
                / run(Candidates(names, rows), times, algorithm=algorithm, max_evaluations=50).best_us
                for names, rows, times in spaces
            ]
        )

    assert share("model") > 0.98 and share("mcts") > share("random")


def test_the_model_starts_from_the_estimates_and_learns_where_they_are_wrong():
    names, rows, times = landscape(4)
    estimates = times * np.where(np.array(rows)[:, 3] == rows[times.argmin()][3], 1.25, 1)
    result = run(Candidates(names, rows, estimates_us=estimates), times, max_evaluations=25)
    assert result.trials[0].row == estimates.argmin() != times.argmin() == result.fastest[0].row


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_words_gaps_and_constants_are_choices_too(algorithm):
    rows = list(itertools.product(["row", "column", "tile"], [None, 1, 2.5, "auto"], [7]))
    assert run(Candidates("abc", rows), np.arange(12, 0, -1), algorithm=algorithm).best_us == 1


def test_a_seed_decides_the_search(bounded):
    first, again, other = (run(*bounded, seed=seed, max_evaluations=12).trials for seed in (1, 1, 2))
    assert first == again != other


def test_an_interrupted_search_resumes_from_its_log(bounded, tmp_path):
    log, offered = tmp_path / "logs" / "events.jsonl", []
    bounded[1][::5] = math.inf
    first = run(*bounded, algorithm="exhaustive", max_evaluations=6, event_log=log)
    run(*bounded, algorithm="random", max_evaluations=2, event_log=tmp_path / "other.jsonl")
    # As a kill would leave it: with no end, and half of the sixth trial.
    lines = log.read_text().splitlines(keepends=True)
    log.write_text((tmp_path / "other.jsonl").read_text() + "".join(lines[:6]) + lines[6][:40])

    second = run(*bounded, offered=offered, algorithm="exhaustive", max_evaluations=8, event_log=log)
    assert second.trials[:6] == first.trials and [rows[0] for rows in offered] == [5, 6, 7]
    events = [json.loads(line) for line in log.read_text().splitlines()[-5:]]
    assert [event["event"] for event in events] == ["start", "trial", "trial", "trial", "end"]
    assert events[0]["resumed"] == 5 and events[3]["choices"] == bounded[0][7]


def test_a_search_that_has_had_its_time_gets_no_more_unless_the_timeout_changes(bounded, tmp_path):
    counts = [run(*bounded, timeout=t, event_log=tmp_path / "log").evaluations for t in (1e-9, 1e-9, 1e9)]
    assert counts[:2] == [1, 1] and counts[2] > 1


@pytest.mark.parametrize(
    "text, message",
    [
        ('{"version": 2, "event": "start", "search": "x"}\n', "version 2"),
        ("Dear diary\n", "line 1: this is not an event log"),
        ('{"version": 1, "rows": []}\n', "line 1: this is not an event log"),
    ],
)
def test_a_file_that_is_not_this_versions_log_is_left_alone(text, message, bounded, tmp_path):
    (tmp_path / "log").write_text(text)
    with pytest.raises(ValueError, match=message):
        run(*bounded, event_log=tmp_path / "log")
    assert (tmp_path / "log").read_text() == text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_settings_are_read_as_editors_save_them(encoding, tmp_path):
    (tmp_path / "s.toml").write_bytes('timeout = 2\r\nevent_log = "é.jsonl"\r\n'.encode(encoding))
    assert read_settings(tmp_path / "s.toml") == {"timeout": 2, "event_log": tmp_path / "é.jsonl"}


@pytest.mark.parametrize(
    "text, message",
    [
        ("max_evalutions = 3", "'max_evalutions'; did you mean 'max_evaluations'"),
        ("[search]\ntimeout = 1", "unknown key 'search'"),
        ("timeout = nan", "timeout must be"),
        ('timeout = "5"', "timeout must be"),
        ("max_evaluations = true", "max_evaluations must be"),
        ("distance_to_best = -1", "distance_to_best must be"),
        ('algorithm = ["model"]', "algorithm must be"),
        ("event_log = 3", "event_log must be"),
        ("timeout =", "line 1|end of document"),
    ],
)
def test_a_bad_setting_is_named(text, message, tmp_path):
    (tmp_path / "s.toml").write_text(text)
    with pytest.raises(ValueError, match=f"s.toml.*({message})"):
        read_settings(tmp_path / "s.toml")
