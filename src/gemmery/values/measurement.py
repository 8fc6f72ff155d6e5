"""Timings with their raw samples, and what may be concluded from two of them."""

import math
import statistics
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

Verdict = Literal["faster", "slower", "tie", "too noisy"]
TOLERANCE = 0.01  # a smaller difference is not worth claiming
_BATCHES = 8
# Where operands lie in memory, and how warm the chip is, differ between runs and not within one.
_BETWEEN_RUNS = 0.015


def _by_student(values: Sequence[float]) -> float:
    from scipy.special import stdtrit  # slow to import, and only reports need it

    if (count := len(values)) < 2:
        return math.inf
    mean = statistics.fmean(values)
    variance = math.fsum((value - mean) ** 2 for value in values) / (count - 1)
    return float(stdtrit(count - 1, 0.975)) * math.sqrt(variance / count)


def _half_interval(series: Sequence[float]) -> float:
    """Half of the 95% interval of a series' mean.

    While clocks drift, neighbouring samples err together, and Student's t on them alone would promise
    too much. The means of a few long batches are nearly independent, so the wider of the two counts.
    """
    size = len(series) // _BATCHES
    if size < 2:
        return _by_student(series)
    batches = [statistics.fmean(series[i : i + size]) for i in range(len(series) % size, len(series), size)]
    return max(_by_student(series), _by_student(batches))


class Reading(NamedTuple):
    """A GPU's sensors at one moment."""

    sm_mhz: int | None
    memory_mhz: int | None
    power_w: float | None
    temperature_c: int | None
    throttles: tuple[str, ...]  # what holds its clock down


class Ratio(NamedTuple):
    """One time over another, as a logarithm, and half of that logarithm's 95% interval."""

    log: float
    half: float

    @property
    def value(self) -> float:
        return math.exp(self.log)

    @property
    def interval(self) -> tuple[float, float] | None:
        low, high = self.log - self.half, self.log + self.half
        return (math.exp(low), math.exp(high)) if self.half < math.inf else None

    def verdict(self, tolerance: float = TOLERANCE) -> Verdict:
        """A difference counts when the interval excludes equality and it exceeds `tolerance`.

        Otherwise it is a tie if the interval rules out three times that, and else too noisy.
        """
        if abs(self.log) > max(self.half, math.log1p(tolerance)):
            return "slower" if self.log > 0 else "faster"
        return "tie" if abs(self.log) + self.half <= 3 * max(tolerance, TOLERANCE) else "too noisy"


@dataclass(frozen=True)
class Measurement:
    """The time of one call. Each sample is the mean of a short run of calls."""

    samples_us: tuple[float, ...]
    method: str
    readings: tuple[Reading, ...] = field(default=(), repr=False)  # taken between samples
    warnings: tuple[str, ...] = ()  # reasons to distrust it
    run_id: bytes | None = field(default=None, repr=False)  # equal for measurements that took turns

    @property
    def mean_us(self) -> float:
        return statistics.fmean(self.samples_us)

    @property
    def median_us(self) -> float:
        return statistics.median(self.samples_us)

    @property
    def std_us(self) -> float:
        return statistics.stdev(self.samples_us) if len(self.samples_us) > 1 else 0.0

    @property
    def interval_us(self) -> tuple[float, float]:
        """The 95% confidence interval of the mean."""
        half = _half_interval(self.samples_us)
        return max(0.0, self.mean_us - half), self.mean_us + half

    @property
    def spread(self) -> float:
        """Half of that interval, as a share of the mean."""
        return _half_interval(self.samples_us) / self.mean_us

    @property
    def throttles(self) -> tuple[str, ...]:
        """What held the clock down for most of the time."""
        seen = Counter(name for reading in self.readings for name in reading.throttles)
        return tuple(name for name, count in seen.items() if 2 * count > len(self.readings))

    @property
    def sm_mhz(self) -> float | None:
        clocks = [reading.sm_mhz for reading in self.readings if reading.sm_mhz]
        return statistics.fmean(clocks) if clocks else None

    def over(self, other: "Measurement") -> Ratio:
        """The ratio of the means. Within one run it is judged round by round, which cancels drift."""
        mine, theirs = self.mean_us, other.mean_us
        if self.run_id and self.run_id == other.run_id and len(self.samples_us) == len(other.samples_us):
            rounds = zip(self.samples_us, other.samples_us, strict=True)
            half = _half_interval([a / mine - b / theirs for a, b in rounds])
        else:
            half = math.hypot(self.spread, other.spread, _BETWEEN_RUNS)
        return Ratio(math.log(mine / theirs), -math.log1p(-half) if half < 1 else math.inf)

    def against(self, other: "Measurement", tolerance: float = TOLERANCE) -> Verdict:
        """Whether this is faster than `other`."""
        return self.over(other).verdict(tolerance)

    def __str__(self) -> str:
        low, high = self.interval_us
        clock = f", {self.sm_mhz:.0f} MHz" if self.sm_mhz else ""
        throttled = f", held down by {' and '.join(self.throttles)}" if self.throttles else ""
        return (
            f"{self.mean_us:.2f} ± {self.std_us:.2f} µs (median {self.median_us:.2f}, 95% interval "
            f"{low:.2f} to {high:.2f}; {len(self.samples_us)} samples, {self.method}{clock}{throttled})"
        )
