"""What measurements have taught each family's cost model. `benchmarks/planner` writes the files."""

import functools
import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from gemmery.search.cost import Correction, CostModel
from gemmery.values.gpu import Gpu, known_gpus
from gemmery.values.problem import Problem

VERSION = 2
FOLDER = Path(__file__).with_name("data")
BLOCK_SCALED = "block scales"


def main_loop(problem: Problem) -> str:
    """Each has its own weights."""
    if problem.block_scaled:
        return BLOCK_SCALED
    return str(problem.precision) if problem.mma.planes > 1 else problem.mma.unit


@dataclass(frozen=True)
class Calibration:
    """Of one family. Without measurements it is empty, and the family's terms count as they are."""

    gpus: tuple[str, ...] = ()  # that were measured
    kernels: tuple[str, ...] = ()  # fingerprints of the family's source, as it was measured
    models: dict[str, CostModel] = field(default_factory=dict)  # by main loop
    # By GPU and main loop, the models that have a correction of their own.
    adapted: dict[str, dict[str, CostModel]] = field(default_factory=dict)

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> "Calibration":
        def correction(stored: list[list[Any]]) -> Correction | None:
            layers = [
                (np.array(weights, np.float32), np.array(biases, np.float32)) for weights, biases in stored
            ]
            return Correction(tuple(data["features"]), layers) if layers else None

        common = correction(data["correction"])
        models = {loop: CostModel(**model, correction=common) for loop, model in data["models"].items()}
        adapted = {
            gpu: {loop: models[loop]._replace(correction=correction(stored)) for loop, stored in own.items()}
            for gpu, own in data["adapted"].items()
        }
        return cls(tuple(data["gpus"]), tuple(data["kernels"]), models, adapted)

    def holds_on(self, gpu: Gpu) -> bool:
        return gpu.name in self.gpus or any(gpu.resembles(known_gpus()[name]) for name in self.gpus)

    def model(self, problem: Problem, gpu: Gpu) -> CostModel:
        """The weights serve any GPU roughly. The correction holds only for the SM that it was learnt on."""
        if gpu.is_amd:  # the weights carry Hopper's quirks, such as its slow transposes of int8
            return CostModel()
        loop = main_loop(problem)
        if loop == BLOCK_SCALED and loop not in self.models:
            loop = problem.mma.unit
        model = self.adapted.get(gpu.name, {}).get(loop) or self.models.get(loop) or CostModel()
        return model if self.holds_on(gpu) else model._replace(correction=None)


def path_of(family: str) -> Path:
    return FOLDER / f"{family}.json"


@functools.cache
def of_family(family: str) -> Calibration:
    if not path_of(family).exists():
        return Calibration()
    return Calibration.from_json(json.loads(path_of(family).read_text(encoding="utf-8")))
