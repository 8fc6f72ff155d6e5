"""Every kind of device goes through the same tests. The GPUs here are simulated."""

import contextlib
import functools
import multiprocessing
import os
import sys
import time
from collections import Counter
from types import SimpleNamespace

import pynvml
import pytest
import torch

from gemmery.runtime import adapters, sandbox, sensors, timer, watch

LAUNCH_S = 1e-5


class Simulated:
    """Stands in for `torch.cuda` or `torch.xpu`: a queue that works while the host goes on."""

    def __init__(self, asynchronous):
        self.asynchronous, self.host_s, self.done_s = asynchronous, 0.0, 0.0
        self.event_scale, self.capturing = 1.0, None

    def launch(self, work_s, launch_s=LAUNCH_S):
        if self.capturing is not None:
            self.capturing.append(work_s)
            return
        self.host_s += launch_s
        self.done_s = max(self.host_s, self.done_s) + work_s
        if not self.asynchronous:
            self.synchronize()

    def synchronize(self, _=None):
        if self.capturing is not None:
            raise RuntimeError("operation not permitted when stream is capturing")
        self.host_s = max(self.host_s, self.done_s)

    def sleep(self, seconds):
        self.host_s += seconds

    def Event(self, enable_timing):
        event = SimpleNamespace(synchronize=self.synchronize)
        event.record = lambda: setattr(event, "at_s", max(self.host_s, self.done_s))
        event.elapsed_time = lambda end: 1e3 * self.event_scale * (end.at_s - event.at_s)
        return event

    def CUDAGraph(self):
        works_s = []
        return SimpleNamespace(
            capture_begin=lambda *_, **__: setattr(self, "capturing", works_s),
            capture_end=lambda: setattr(self, "capturing", None),
            replay=lambda: self.launch(sum(works_s)),
        )

    @contextlib.contextmanager
    def graph(self, graph):
        graph.capture_begin()
        yield
        graph.capture_end()

    def _sleep(self, cycles):
        self.launch(cycles / 2e9)

    def get_device_properties(self, _):
        return SimpleNamespace(name="Simulated", total_memory=2**30, driver_version="1.2", uuid="ab-12")

    def Stream(self, *_):
        return contextlib.nullcontext()

    stream = device = empty_cache = graph_pool_handle = Stream


class Nvml:
    """Stands in for the library, with the real one's constants."""

    pids, refuses = (2**30,), False  # as seen from outside a container

    def __getattr__(self, name):
        power = SimpleNamespace(nvmlReturn=0, value=SimpleNamespace(uiVal=690_500))
        answers = {
            "nvmlDeviceGetClockInfo": lambda _, clock: {pynvml.NVML_CLOCK_SM: 1500}.get(clock, 2619),
            "nvmlDeviceGetFieldValues": lambda *_: [power],
            "nvmlDeviceGetTemperature": lambda *_: 61,
            "nvmlDeviceGetCurrentClocksEventReasons": lambda _: (
                pynvml.nvmlClocksEventReasonSwPowerCap | pynvml.nvmlClocksEventReasonGpuIdle
            ),
            "nvmlDeviceGetComputeRunningProcesses": lambda _: [SimpleNamespace(pid=x) for x in self.pids],
            "nvmlSystemGetDriverVersion": lambda: "1.2",
        }
        real = getattr(pynvml, name)
        if name.startswith("nvml") and self.refuses:
            return self.refuse
        return answers.get(name, real)

    def refuse(self, *_):
        raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)

    def nvmlInit(self):
        pass

    def nvmlDeviceGetHandleByUUID(self, uuid):
        assert uuid == "GPU-ab-12"


def forget():
    for function in adapters.adapter_of, sensors.sensors_of, watch.events_fault:
        function.cache_clear()


@pytest.fixture
def simulate(monkeypatch):
    def install(kind):
        device = torch.device("cuda" if kind == "rocm" else kind, 0)
        queue = Simulated(asynchronous=kind != "cpu")
        queue.nvml = Nvml()
        if kind != "cpu":
            monkeypatch.setattr(torch, device.type, queue)
            monkeypatch.setattr(torch, "get_device_module", lambda _: queue)
        monkeypatch.setattr(torch.version, "hip", "7.0" if kind == "rocm" else None)
        monkeypatch.setitem(sys.modules, "pynvml", queue.nvml)
        monkeypatch.setattr(time, "perf_counter", lambda: queue.host_s)
        monkeypatch.setattr(time, "sleep", queue.sleep)
        monkeypatch.setattr(watch, "_some_work", lambda _: lambda: queue.launch(1e-4))
        forget()
        return device, queue

    yield install
    forget()


def timed(device, fn, clock):
    return timer.Stopwatch((), device, "warm", clock=clock).measure({"": fn}, **timer.effort(4))[""]


GPU_CLOCKS = [
    ("xpu", "events"),
    *((kind, clock) for kind in ("cuda", "rocm") for clock in ("events", "graphs")),
]


@pytest.mark.parametrize(
    ("kind", "clock"), [*((kind, "host") for kind in ("cpu", "cuda", "rocm", "xpu")), *GPU_CLOCKS]
)
def test_every_clock_waits_for_the_work(kind, clock, simulate):
    device, queue = simulate(kind)
    adapter, result = adapters.adapter_of(device), timed(device, lambda: queue.launch(1e-3), clock)
    assert result.samples_us == pytest.approx([1000] * 4, rel=0.011) and not result.warnings
    assert clock in adapter.clocks and adapter.name() and 0 < adapter.room_bytes() <= adapter.memory_bytes()
    assert adapter.driver() == ("1.2" if kind in ("cuda", "xpu") else None)
    assert bool(result.readings) == (kind == "cuda")


def test_calls_kept_apart_do_not_overlap_and_the_spacer_is_not_counted(simulate, monkeypatch):
    device, queue = simulate("cuda")
    follows_itself = [False]

    def overlapping():
        queue.launch(8e-6 if follows_itself[0] else 10e-6)
        follows_itself[0] = True

    def spacer():
        queue.launch(3e-6)
        follows_itself[0] = False

    monkeypatch.setattr(torch, "zeros", lambda *_, **__: SimpleNamespace(neg_=spacer))
    watches = (timer.Stopwatch((), device, "warm", apart=apart) for apart in (False, True))
    close, apart = (x.measure({"": overlapping}, samples=3)[""] for x in watches)
    assert (close.mean_us, apart.mean_us) == pytest.approx((8, 10), rel=0.01) and "apart" in apart.method


def test_the_first_race_meets_the_driver_in_the_same_state_as_later_ones(simulate, monkeypatch):
    device, queue = simulate("cuda")
    launches, current, launch = Counter(), [None], queue.launch

    @contextlib.contextmanager
    def stream(chosen):
        current[0] = chosen
        yield
        current[0] = None

    def counting(work_s):
        launches[current[0]] += queue.capturing is None
        launch(work_s + 0.3e-6 * (len(launches) > 1 and min(launches.values()) >= 8))

    def pool():  # stands for the launches of a race's captures
        with stream(adapters.adapter_of(device)._capture_stream):
            for _ in range(6):
                counting(0)

    for name, value in {"stream": stream, "launch": counting, "graph_pool_handle": pool}.items():
        monkeypatch.setattr(queue, name, value)
    times_us = [timed(device, lambda: queue.launch(5e-6), "graphs").mean_us for _ in range(3)]
    assert times_us == pytest.approx([5.3] * 3, rel=0.01)


def test_a_slow_host_does_not_lengthen_a_graphs_time(simulate, monkeypatch):
    device, queue = simulate("cuda")
    monkeypatch.setattr(queue, "launch", functools.partial(queue.launch, launch_s=300e-6))
    result = timed(device, lambda: queue.launch(5e-6), "graphs")
    assert result.samples_us == pytest.approx([5] * 4, rel=0.001)


def test_only_graphs_leave_the_host_out(simulate):
    device, queue = simulate("cuda")
    times_us = [timed(device, lambda: queue.launch(2e-6), clock).mean_us for clock in ("events", "graphs")]
    assert times_us == pytest.approx([10, 2], rel=0.01)
    with pytest.raises(ValueError, match="graphs=False"):
        timed(device, queue.synchronize, "graphs")


@pytest.mark.parametrize("scale", [0.9, 1.1, 0, -1])
@pytest.mark.parametrize(("kind", "clock"), GPU_CLOCKS)
def test_events_that_disagree_with_the_host_are_reported(kind, clock, scale, simulate):
    device, queue = simulate(kind)
    queue.event_scale = scale
    result = timed(device, lambda: queue.launch(1e-3), clock)
    assert "Do not trust" in result.warnings[0] and result.mean_us > 0
    assert not timed(device, lambda: queue.launch(1e-3), "host").warnings


def test_sensors_are_recorded_and_company_is_reported(simulate):
    device, queue = simulate("cuda")
    queue.nvml.pids += (os.getpid(),)
    result = timed(device, lambda: queue.launch(0.1), "graphs")
    assert result.readings == ((1500, 2619, 690.5, 61, ("power limit",)),) * 4
    assert "Another process" in result.warnings[0] and "1500 MHz, held down by power limit" in str(result)


def test_a_searchs_own_workers_are_no_company_while_they_idle(simulate):
    device, queue = simulate("cuda")
    queue.nvml.pids += (2**30 + 1,)
    mine, theirs = multiprocessing.Pipe()
    with mine, theirs:
        worker = sandbox.Worker(os.getpid(), mine)
        worker.devices.add(device)
        assert not timed(device, lambda: queue.launch(1e-3), "graphs").warnings
        worker.submit(1, print)
        assert timed(device, lambda: queue.launch(1e-3), "graphs").warnings


def test_a_driver_that_tells_nothing_costs_only_the_readings(simulate):
    device, queue = simulate("cuda")
    queue.nvml.refuses = True
    result = timed(device, lambda: queue.launch(1e-3), "graphs")
    assert result.sm_mhz is None and not result.throttles and not result.warnings


def test_a_plain_race_asks_nvml_nothing(simulate):
    device, queue = simulate("cuda")
    timer.Stopwatch((), device, "warm").measure({"": lambda: queue.launch(1e-3)}, samples=3)
    assert not sensors.sensors_of.cache_info().misses and not watch.events_fault.cache_info().misses


def test_rests_keep_a_burst_apart_from_sustained_load(simulate):
    device, queue = simulate("xpu")
    busy_s = [0.0]

    def heating():
        busy_s[0] = 0 if queue.host_s > queue.done_s + 1e-3 else busy_s[0] + 1e-3
        queue.launch(1e-3 if busy_s[0] < 0.3 else 1.2e-3)

    stopwatch = timer.Stopwatch((), device, "warm")
    sustained, burst = (
        stopwatch.sustained(heating, 1),
        stopwatch.measure({"": heating}, **timer.effort(200))[""],
    )
    assert (burst.mean_us, sustained.mean_us) == pytest.approx((1000, 1200), rel=0.01)
    assert burst.method.endswith("bursts") and sustained.method.endswith("sustained")
