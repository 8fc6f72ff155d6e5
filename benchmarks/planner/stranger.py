"""`gemmery calibrate` on an unknown GPU, played by this one with the portable family alone."""

import os
import statistics
import tempfile
import time
from dataclasses import replace
from unittest import mock

from judge import LOSS

from gemmery.bench import calibration, shapes
from gemmery.bench.cases import Case
from gemmery.families import FAMILIES
from gemmery.planner import VENDOR, policy
from gemmery.runtime import device as devices
from gemmery.values.gpu import Gpu, identify

_FRESH_CASES = 120


def disguised() -> Gpu:
    """This GPU as its driver describes it, with the rates that an architecture without a record gets."""
    real = calibration.Calibrator.on(devices.default()).gpu
    facts = real.sms, real.shared_bytes, real.l2_bytes, real.max_mhz, real.dram_gb_per_s
    del FAMILIES["hopper"]
    return replace(identify("A stranger", "unknown", *facts), arch=real.arch)


def show(seconds: float) -> None:
    device, gpu = devices.default(), disguised()
    fresh = shapes.cases(calibration.MIX, "fresh")[:_FRESH_CASES]

    def taken() -> list[Case]:
        return [case for case in fresh if policy.choose(case.problem, gpu, "auto").family != VENDOR]

    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.dict(os.environ, GEMMERY_STORE=f"{folder}/plans.db"),
        mock.patch.object(devices, "gpu_of", lambda _: gpu),
    ):
        print(f"Before: `auto` takes {len(taken())} of {len(fresh)} fresh products", flush=True)
        start_s, calibrator = time.monotonic(), calibration.Calibrator.on(device)
        count = sum(1 for _ in calibrator.run(calibration.default_cases(), seconds))
        calibrator.write(calibrator.destination())
        print(
            f"{count} races in {time.monotonic() - start_s:.0f} s; failures: {calibrator.failures or 'none'}"
        )
        for row in calibrator.summary()["kinds"]:
            print("  {kind:36} {races:4} races, {won:4} won, median {median_speedup:.2f}×".format(**row))
        print(f"After: it takes {len(cases := taken())}", flush=True)
        trial = calibration.Calibrator.on(device)
        for _ in trial.run(cases, seconds):
            pass
    if speedups := [race.speedup for rows in trial.kinds.values() for race in rows]:
        print(f"Geometric mean {statistics.geometric_mean(speedups):.2f}×, the worst {min(speedups):.2f}×")
        print(f"{sum(x < LOSS for x in speedups)} are below {LOSS}×")
