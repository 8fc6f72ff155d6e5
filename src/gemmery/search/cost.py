"""The cost model: from the work that a configuration does to the time that it takes.

A family counts its work in named terms, each in microseconds at the GPU's nominal rates, and puts
each under the resource that it occupies. Resources work side by side, so the busiest one decides;
terms under `SERIAL` overlap with nothing. Calibration gives each term a weight.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field

from gemmery.values.space import Numbers

SERIAL = "serial"
Work = Mapping[str, Mapping[str, Numbers]]


@dataclass(frozen=True)
class CostModel:
    weights: Mapping[str, float] = field(default_factory=dict)  # a term without one counts as it is
    # Overlap is never perfect: resources combine as a norm of this order, in place of their maximum.
    overlap: float = 4.0

    def time_us(self, work: Work) -> Numbers:
        busy_us = {
            resource: sum(self.weights.get(name, 1.0) * time_us for name, time_us in terms.items())
            for resource, terms in work.items()
        }
        serial_us = busy_us.pop(SERIAL)
        return serial_us + sum(time_us**self.overlap for time_us in busy_us.values()) ** (1 / self.overlap)
