import json
from pathlib import Path

from helpers import H100, python

from gemmery.bench import doctor
from gemmery.families import FAMILIES
from gemmery.ops import dispatch
from gemmery.runtime import triton_kernel
from gemmery.values.launches import Workspace, rebound


def checks(out):
    return {family["name"]: family["check"] for family in json.loads(out)["families"]}


def test_every_family_that_can_run_is_checked(tmp_path):
    done = python(
        "-m",
        "gemmery",
        "doctor",
        "--json",
        XDG_CACHE_HOME=tmp_path,
        GEMMERY_STORE=tmp_path / "a.db",
        HOME=tmp_path,
    )
    found, report = checks(done.stdout), json.loads(done.stdout)
    assert done.returncode == 0 and list(found) == [*FAMILIES, "vendor"]
    assert found["portable"] == found["elementwise"] == found["vendor"] == "passed"
    assert found["hopper"] == ("passed" if report["machine"]["arch"] == "sm_90" else "not run")
    assert (report["cache"], report["store"]) == ("~/gemmery/kernels", "~/a.db")


def test_every_family_has_a_check_on_hopper():
    assert all(doctor._cases(H100).values())


def test_a_wrong_kernel_fails(command, monkeypatch):
    monkeypatch.setattr(dispatch, "calls", {})
    build = FAMILIES["portable"].build
    monkeypatch.setattr(
        FAMILIES["portable"], "build", lambda *args: rebound(build(*args), {"a": Workspace(1 << 26)})
    )
    status, out, _ = command("doctor")
    assert status == 1 and "portable is wrong" in out and "GEMMERY_BACKEND=vendor" in out


def test_what_is_missing_comes_with_a_fix(command, monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "file"))
    monkeypatch.setattr(triton_kernel, "installed", lambda: False)
    status, out, _ = command("doctor", "--device", "cpu")
    assert (
        status == 0
        and "it needs Triton" in out
        and "pip install triton" in out
        and "Point XDG_CACHE_HOME" in out
    )


def test_a_user_without_a_home_is_told_what_to_set(command, monkeypatch):
    def homeless():
        raise RuntimeError("Could not determine home directory.")

    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    monkeypatch.setattr(Path, "home", homeless)
    status, out, _ = command("doctor", "--device", "cpu")
    assert status == 0 and "there is no home folder" in out
