"""Which of scheduler.cuh's tile counters a launch may use.

A counter is zero between launches, so launches that are ordered can share one, and no others can.
"""

import itertools

from gemmery.values.launches import Counter

TILE_COUNTERS = 16384
NONE = -1  # clusters then take tiles round-robin

_numbers = itertools.count()
_counters: dict[tuple[int, int], int] = {}


def for_stream(stream: int) -> int:
    """Each stream has its own, and another in each graph that it captures, until they run out."""
    from gemmery.runtime import capture  # only a CUDA machine has it

    queue = capture.queue_id(stream)
    if queue not in _counters:
        if (number := next(_numbers)) >= TILE_COUNTERS:
            return NONE
        _counters[queue] = number
    return _counters[queue]


CLAIMED = Counter(for_stream)
