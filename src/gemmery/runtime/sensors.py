"""What NVML says of an NVIDIA GPU. It is only read, and whatever it will not tell is None."""

import _thread
import functools
import statistics
import threading
from collections.abc import Callable
from typing import Any

import torch

from gemmery.values.measurement import Reading

# nvmlClocksEventReasons, without idleness, which slows no work.
_THROTTLES = {
    0x02: "clock setting",
    0x04: "power limit",
    0x08: "hardware slowdown",
    0x10: "sync boost",
    0x20: "temperature",
    0x40: "overheating",
    0x80: "power brake",
    0x100: "display clock",
}
_SAMPLE_EVERY_S = 0.1


class Sensors:
    def __init__(self, nvml: Any, handle: Any) -> None:
        self._nvml, self._handle = nvml, handle

    def _ask(self, question: Callable[..., Any], *args: Any) -> Any:
        try:
            return question(*args)
        except self._nvml.NVMLError:  # virtual GPUs, MIG slices and WSL each refuse some
            return None

    def _of_device(self, name: str, *args: Any) -> Any:
        question = getattr(self._nvml, f"nvmlDeviceGet{name}", None)
        return question and self._ask(question, self._handle, *args)

    def driver(self) -> str | None:
        return self._ask(self._nvml.nvmlSystemGetDriverVersion)

    def power_limit_w(self) -> float | None:
        milliwatts = self._of_device("EnforcedPowerLimit")
        return milliwatts and milliwatts / 1e3

    def processes(self) -> int:
        """Only their count: in a container, their numbers are not the ones that NVML gives."""
        return len(self._of_device("ComputeRunningProcesses") or ())

    def busy(self) -> float | None:
        """The share of the last 1/6 to 1 s, depending on the GPU, in which any process's kernel ran."""
        rates = self._of_device("UtilizationRates")
        return rates.gpu / 100 if rates and rates.gpu <= 100 else None

    def _power_w(self) -> float | None:
        # The plain query gives the mean of the last second, which is longer than most measurements.
        fields = self._of_device("FieldValues", [self._nvml.NVML_FI_DEV_POWER_INSTANT])
        instant = fields and fields[0].nvmlReturn == self._nvml.NVML_SUCCESS
        milliwatts = fields[0].value.uiVal if instant else self._of_device("PowerUsage")
        return milliwatts and milliwatts / 1e3

    def read(self) -> Reading:
        # Older drivers know only the old name.
        reasons = self._of_device("CurrentClocksEventReasons")
        if reasons is None:
            reasons = self._of_device("CurrentClocksThrottleReasons") or 0
        return Reading(
            sm_mhz=self._of_device("ClockInfo", self._nvml.NVML_CLOCK_SM),
            memory_mhz=self._of_device("ClockInfo", self._nvml.NVML_CLOCK_MEM),
            power_w=self._power_w(),
            temperature_c=self._of_device("Temperature", self._nvml.NVML_TEMPERATURE_GPU),
            throttles=tuple(name for bit, name in _THROTTLES.items() if reasons & bit),
        )


@functools.cache
def sensors_of(device: torch.device) -> Sensors | None:
    if device.type != "cuda" or torch.version.hip:
        return None
    try:
        import pynvml
    except ImportError:
        return None
    try:
        pynvml.nvmlInit()
        # By UUID, since CUDA_VISIBLE_DEVICES renumbers the devices for CUDA and not for NVML.
        uuid = torch.cuda.get_device_properties(device).uuid
        return Sensors(pynvml, pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{uuid}"))
    except pynvml.NVMLError:
        return None


class BusyMeter:
    """Samples a GPU's utilization in the background, from now until `stop`."""

    def __init__(self, device: torch.device) -> None:
        self.device, self._samples, self._stopped = device, list[float](), threading.Event()
        # A program that joins all its threads would wait for a Thread.
        _thread.start_new_thread(self._run, ())

    def _sample(self) -> bool:
        busy = sensors.busy() if (sensors := sensors_of(self.device)) else None
        if busy is not None:
            self._samples.append(busy)
        return busy is not None

    def _run(self) -> None:
        while not self._stopped.wait(_SAMPLE_EVERY_S) and self._sample():
            pass

    def stop(self) -> float | None:
        """The mean, from 0 to 1."""
        self._stopped.set()
        return statistics.fmean(self._samples) if self._sample() else None
