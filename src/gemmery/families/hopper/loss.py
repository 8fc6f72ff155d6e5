"""The schedulers of the fused loss's GEMMs, which read the number of tokens from GPU memory."""

from gemmery.families.hopper.schedulers import DENSE, Raster, Scheduler, raster
from gemmery.families.hopper.structs import Divisor, divisor, struct
from gemmery.values.loss import SEGMENT_CLASSES

DeviceMParams = struct("DeviceMParams", raster=Raster, cluster_rows=Divisor)
_CONFIG = f"constexpr int COUNTS = 3, SEGMENT_CLASSES = {SEGMENT_CLASSES};\n"  # COUNTS indexes the operands

DEVICE_K = DENSE._replace(header="schedulers/device_k.cuh", config=_CONFIG)
DEVICE_M = Scheduler(
    "schedulers/device_m.cuh",
    lambda _: DeviceMParams,
    lambda _, t: DeviceMParams(raster=raster(t), cluster_rows=divisor(t.tile_m * t.cluster[0])),
    _CONFIG,
)
