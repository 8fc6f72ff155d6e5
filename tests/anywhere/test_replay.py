"""Runs `stubbed_checks.py` with the native launcher and without, on a stub of the CUDA driver."""

import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
from helpers import python

from gemmery.runtime import nvrtc

TESTS = Path(__file__).parents[1]
pytestmark = pytest.mark.skipif(
    not (nvrtc.version() and shutil.which("cc")), reason="needs cuda-bindings and a C compiler"
)


def built(source, target, *flags):
    subprocess.run(
        ["cc", "-O2", "-Wall", "-Werror", "-shared", "-fPIC", source, "-o", target, *flags], check=True
    )
    return target


@pytest.mark.parametrize("native", [True, False])
def test_launches_on_a_stub_of_the_driver(native, tmp_path):
    stub = built(TESTS / "stub_cuda.c", tmp_path / "libcuda.so.1", "-Wl,-soname,libcuda.so.1", "-ldl")
    source, include = TESTS.parent / "src/gemmery/runtime/_native.c", sysconfig.get_paths()["include"]
    extension = built(source, tmp_path / "_native.abi3.so", f"-I{include}") if native else ""
    options = "-q", "--noconftest", "-p", "no:cacheprovider"
    done = python(
        *(
            "-c",
            "import stubbed, pytest; raise SystemExit(pytest.main())",
            *options,
            TESTS / "stubbed_checks.py",
        ),
        PYTHONPATH=os.pathsep.join([str(TESTS), *sys.path]),
        STUB_CUDA=stub,
        STUB_NATIVE=extension,
        CUDA_VISIBLE_DEVICES="",
    )
    assert done.returncode == 0, done.stdout + done.stderr
