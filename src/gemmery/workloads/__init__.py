"""The GEMMs in a model, a trace, a log, a table or a running program. `record` imports the rest lazily."""

import contextlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from gemmery.workloads.workload import Workload


def record() -> "contextlib.AbstractContextManager[Workload]":
    """Collects the GEMMs that this thread and its backward passes run, gemmery's and PyTorch's alike.

    with gemmery.record() as workload:
        model(x)
    workload.save("workload.json")
    """
    from gemmery.workloads.recording import recording

    return recording()
