"""What is installed, what will run, and how to fix the rest."""

import contextlib
import functools
import itertools
import os
import shutil
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch

from gemmery import planner
from gemmery.bench.cases import Case, as_one, benchmarks
from gemmery.bench.provenance import installed, provenance
from gemmery.bench.results import VERSION
from gemmery.families import FAMILIES
from gemmery.ops.dispatch import may_run_own
from gemmery.ops.operation import Operation
from gemmery.ops.options import BACKENDS, current_options, overridden
from gemmery.ops.product import Product
from gemmery.ops.quantized.operation import ROUNDING
from gemmery.planner import ahead, speedups, stored
from gemmery.runtime import background, cache, guards, interpreter, nvrtc
from gemmery.runtime import device as devices
from gemmery.runtime.adapters import adapter_of
from gemmery.runtime.messages import cause, without_home
from gemmery.runtime.sensors import sensors_of
from gemmery.runtime.watch import Watch
from gemmery.values import dtypes
from gemmery.values.gpu import Gpu
from gemmery.values.grouped import QuantizedExpertLayer, RoutingStep
from gemmery.values.problem import Problem
from gemmery.values.quantized import Dequantization, QuantizedGemm

_PLAIN = Case("matmul", "float16", "nt", 1, 72, 136, 200)  # no tile divides it
_PLACES = {"cache": (cache.folder, "XDG_CACHE_HOME"), "store": (stored.path, "GEMMERY_STORE")}


class Finding(NamedTuple):
    problem: str
    fix: str


class Checkup(NamedTuple):
    name: str
    runs: bool  # on this device, when its backend is chosen
    why: str
    check: str = "not run"  # or "passed", or "failed"
    detail: str = ""


class _Float8Activations(Case):
    """A quantized layer that quantizes its input too, for which `bench` has no name."""

    @functools.cached_property
    def example(self) -> Operation:
        layer = self.product.operation.example(self.product)
        return type(layer)(layer.settings._replace(function=ROUNDING["float8"]), layer.inputs)


class _Routing(Case):
    """Each token is copied to the row of its one expert. The indices must be a permutation."""

    def draw(self, device: torch.device | str) -> list[torch.Tensor]:
        order = torch.arange(self.m, dtype=torch.int32, device=device).flip(0)
        return [torch.randn(self.m, self.k, device=device), order, order[:, None]]


def _trials(gpu: Gpu) -> Iterator[Case]:
    """A small case of each benchmark. A family is checked on the first that it takes."""
    plain = replace(_PLAIN, m=5, n=8, k=24) if gpu is devices.INTERPRETER else _PLAIN  # it pays for each row
    yield plain
    shapes = (plain.m, plain.n, plain.k), (plain.m, 128, 256), (2, 128, 256)  # some kernels are for decoding
    for (m, n, k), dtype, op in itertools.product(shapes, dtypes.OPERANDS, benchmarks()):
        with contextlib.suppress(ValueError):  # the operation does not take these
            (case := replace(plain, op=op, dtype=dtype, m=m, n=n, k=k)).check_dtypes()
            yield case
    yield replace(plain, dtype="float64", precision="ozaki")
    yield _Routing.of(Product("float32", 1, plain.m, 1, 64, kind=RoutingStep.op, details="step=spread top=1"))
    for kind, experts in ((QuantizedExpertLayer.op, 4), (Dequantization.op, 1)):
        yield Case.of(Product("float16", experts, 2, 8, 32, kind=kind, weights="int4").stand_in())
    yield _Float8Activations("float8", "float16", "nt", 1, plain.m, 128, 256)


def _cases(gpu: Gpu) -> dict[str, Case | None]:
    """For each family."""
    trials = zip(FAMILIES.items(), itertools.tee(_trials(gpu), len(FAMILIES)), strict=True)
    return {
        name: next((case for case in cases if family.accepts(case.problem, gpu)), None)
        for (name, family), cases in trials
    }


def _compile(name: str, problem: Problem, gpu: Gpu) -> None:
    if plan := planner.own_plan(problem, gpu, only=name):
        plan.compile(problem, gpu)


def _check(case: Case, plan: planner.Plan, device: torch.device) -> tuple[str, str]:
    start_s = time.perf_counter()
    try:
        operands = case.draw(device)
        with overridden(backend="own"):
            result = case.pinned(plan)(*operands)
        case.check(as_one(result).cpu(), case.exact([x.cpu() for x in operands]), plan.family)
    except Exception as error:  # whatever went wrong is what the user came to see
        return "failed", f"{type(error).__name__}: {cause(error)}"
    return "passed", f"{case} in {time.perf_counter() - start_s:.1f} s"


def _family(name: str, case: Case | None, device: torch.device, gpu: Gpu, by_default: bool) -> Checkup:
    family, real = FAMILIES[name], gpu is not devices.INTERPRETER
    if case and (lacking := family.missing(gpu)):
        return Checkup(name, False, f"it needs {lacking}")
    if not (case and (plan := planner.own_plan(case.problem, gpu, only=name))):
        return Checkup(name, False, f"it has no kernels for {gpu.arch if real else 'a CPU'}")
    if real:
        why = "by default" if by_default else "with GEMMERY_BACKEND=own"
        if not by_default and isinstance(case.problem, QuantizedGemm):
            why = "by default for quantized weights"
        return Checkup(name, True, why, *_check(case, plan, device))
    why = "only in Triton's interpreter, with GEMMERY_BACKEND=own"
    interpretable = devices.default().type == "cpu" and interpreter.active()
    return Checkup(name, False, why, *(_check(case, plan, device) if interpretable else ()))


def _blocked(path: Path) -> bool:
    """Whether a file or folder can neither be written nor be made."""
    nearest = next(place for place in (path, *path.parents) if os.path.exists(place))  # noqa: PTH110
    return not os.access(nearest, os.W_OK) or (nearest != path and not nearest.is_dir())


def _where(place: str) -> Path | None:
    try:
        return _PLACES[place][0]()
    except RuntimeError:  # the user has no home folder
        return None


def _device_findings(device: torch.device) -> Iterator[Finding]:
    if devices.default().type == "cpu":
        hiders = [name for name in ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES") if name in os.environ]
        if not (torch.version.cuda or torch.version.hip or torch.version.xpu):
            tool = next(filter(shutil.which, ("nvidia-smi", "rocm-smi", "xpu-smi")), None)
            yield Finding(
                f"This PyTorch is built for CPUs only{f', though the machine has {tool}' if tool else ''}.",
                "To use a GPU, install its build of PyTorch: https://pytorch.org/get-started/locally/",
            )
        else:
            hidden = hiders and f"Check {hiders[0]}, which is {os.environ[hiders[0]]!r}."
            usual = "Check that the driver is new enough, and that a container is given the GPU."
            yield Finding("PyTorch sees no GPU.", hidden or usual)
    if device.type == "cuda" and not torch.version.hip and not sensors_of(device):
        yield Finding(
            "NVML does not answer, so timings will lack clocks, power and throttling.",
            "pip install nvidia-ml-py, and check that nvidia-smi works.",
        )
    if device.type != "cpu":
        try:
            warnings = Watch(device, adapter_of(device).clocks[-1]).warnings
        except (RuntimeError, ValueError) as error:
            warnings = (str(error),)
        yield from (Finding(text, "Time on an idle GPU, or by the host's clock.") for text in warnings)


def _software_findings(gpu: Gpu, cases: dict[str, Case | None], families: list[Checkup]) -> Iterator[Finding]:
    cuda = (torch.version.cuda or "13").split(".")[0]
    nvrtc_package = "nvidia-cuda-nvrtc-cu12" if cuda == "12" else f"nvidia-cuda-nvrtc=={cuda}.*"
    needs = {need for name, case in cases.items() if case and (need := FAMILIES[name].missing(gpu))}
    for need in sorted(needs):
        packages = f'"cuda-bindings=={cuda}.*" "{nvrtc_package}"' if "NVRTC" in need else need.lower()
        fix = f"Reinstall PyTorch's GPU build, or pip install {packages}"
        yield Finding(f"Some kernels need {need}.", fix)
    if not guards.extension:
        yield Finding(
            "The native launcher is not built, so each eager call takes more of the host's time.",
            "Install a C compiler and Python's headers, and install gemmery again with --no-cache-dir.",
        )
    for family in families:
        if family.check == "failed":
            yield Finding(
                f"The {family.name} check failed. {family.detail}",
                "GEMMERY_BACKEND=vendor avoids gemmery's kernels. Please report `gemmery doctor --json`.",
            )
    if (backend := current_options().backend) not in BACKENDS:
        yield Finding(f"GEMMERY_BACKEND is {backend!r}.", f"Use one of {', '.join(BACKENDS)}.")
    for place, (_, variable) in _PLACES.items():
        if not (path := _where(place)) or _blocked(path):
            why = f"{without_home(str(path))} cannot be written" if path else "there is no home folder"
            yield Finding(f"The {place} is not kept: {why}.", f"Point {variable} at a writable place.")
    if not installed("matplotlib"):
        yield Finding("Plots need Matplotlib.", 'pip install "gemmery[plot]"')


def _calibration_findings(gpu: Gpu) -> Iterator[Finding]:
    fix = "Run `gemmery calibrate`, which takes under three minutes."
    if gpu is not devices.INTERPRETER and not speedups.exist_for(gpu):
        unmeasured = f"gemmery's kernels have not been measured on {gpu.name}"
        yield Finding(f"{unmeasured}, so PyTorch's run, except for quantized weights.", fix)
    elif (here := speedups.local(gpu)) and here.outdated:
        yield Finding(f"gemmery's kernels have changed since {gpu.name} was calibrated.", fix)


def examine(device: torch.device) -> dict[str, Any]:
    gpu, options = devices.gpu_of(device) or devices.INTERPRETER, current_options()
    by_default = device.type != "cpu" and options.backend in BACKENDS and may_run_own(device, options)
    if devices.default().type == "cpu":  # now, since describing some operations makes PyTorch import Triton
        interpreter.switch_on()
    cases = _cases(gpu)
    if ahead.compiles_in_background(gpu):
        jobs = [functools.partial(_compile, name, case.problem, gpu) for name, case in cases.items() if case]
        background.submit(jobs)
    families = [_family(name, case, device, gpu, by_default) for name, case in cases.items()]
    vendor = _check(_PLAIN, planner.Plan(planner.VENDOR, ""), device)
    families.append(Checkup(planner.VENDOR, True, "PyTorch's own kernels", *vendor))

    report = {"version": VERSION, **provenance(device)}
    report["versions"] |= {"nvrtc": ".".join(map(str, nvrtc.version() or ())) or None}
    packages = ("cuda-bindings", "nvidia-ml-py", "matplotlib", "ray")
    report["versions"] |= {name: installed(name) for name in packages}
    findings = [*_device_findings(device), *_software_findings(gpu, cases, families)]
    findings += _calibration_findings(gpu)
    return report | {
        "backend": options.backend,
        "launcher": "native" if guards.extension else "Python",
        **{place: without_home(str(_where(place) or "")) for place in _PLACES},
        "families": [family._asdict() for family in families],
        "findings": [finding._asdict() for finding in findings],
    }
