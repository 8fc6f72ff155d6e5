"""From a grouped GEMM and a configuration to the parts of gemm.cu and its run-time values."""

from dataclasses import replace
from functools import cached_property

from gemmery.families.hopper import source
from gemmery.families.hopper.arguments import LoadParams, PipelineParams, StoreParams, arguments_type
from gemmery.families.hopper.operands import tma_operands
from gemmery.families.hopper.schedulers import Raster, raster
from gemmery.families.hopper.structs import I32, I64, POINTER, Divisor, Struct, divisor, strides, struct
from gemmery.families.hopper.tiling import MAX_STAGES, ROW_BYTES, Tiling
from gemmery.values.gpu import Gpu
from gemmery.values.grouped import GroupedGemm, RoutedGemm
from gemmery.values.launches import Address
from gemmery.values.problem import Gemm, Problem
from gemmery.values.space import Config, round_up

MOST_GROUPS = 1024  # their table then fits beside four of the largest stages
GATHER_THREADS = 256
BOX_ROWS = 32  # of the input, for each TMA load
WIDTH_STEP = 16
_RASTER_PIECES = 8
_LEAST_STAGES = 4
# Producer's and consumers', with three warpgroups: the producer needs more, for its rows' addresses.
_GATHERING_REGISTERS = 80, 144

GroupParams = struct(
    "GroupParams", offs=POINTER, stride=I64, count=I32, total=I32, table_at=I32, piece=Divisor
)
GroupedRowParams = struct(
    "GroupedRowParams", groups=GroupParams, order=POINTER, top=Divisor, raster_tiles=Divisor, weight_tiles=I32
)
GroupedKParams = struct("GroupedKParams", groups=GroupParams, raster=Raster)


def as_dense(p: GroupedGemm) -> Gemm:
    """The batched GEMM of which the kernel computes a part: every group against the whole jagged axis."""
    n = 2 * p.n if isinstance(p, RoutedGemm) else p.n
    a = p.a if p.a.row_stride or p.shape("a")[1] > 1 else p.a._replace(row_stride=round_up(p.k, 8))
    dense = Gemm(p.batch, p.m, n, p.k, a, p.b, p.out, epilogue=p.epilogue)
    return dense if p.jagged == "k" else dense.transposed()


def gather_source() -> source.Source:
    return source.Source("gather.cu", "", "")


class Kernel:
    """A configuration has the dense kernel's choices, and `gathers`.

    With `gathers`, a routed GEMM gathers its rows as it loads them. Otherwise they are copied in order first,
    which lets TMA multicast them.
    """

    def __init__(self, problem: Problem, gpu: Gpu, config: Config) -> None:
        assert isinstance(problem, GroupedGemm)
        self.problem, self.gpu, self.config = problem, gpu, config
        self.routed, self.gathers = isinstance(problem, RoutedGemm), bool(config["gathers"])
        self.top = problem.top if isinstance(problem, RoutedGemm) else 1
        self.copies = self.routed and not self.gathers
        self.dense = as_dense(
            replace(problem, a=problem.a._replace(row_stride=problem.k)) if self.copies else problem
        )
        self.tiling = Tiling(self.dense, gpu, {**config, "swapped": 0, "sliced": 0, "cluster_k": 1})

    @cached_property
    def source(self) -> source.Source:
        width, plain = self.tiling.width, "epilogues/elementwise.cuh"
        if self.problem.jagged == "k":
            widths = range(width, width + 1, WIDTH_STEP)
            parts = source.Parts(
                "schedulers/grouped_k.cuh", "mainloops/wgmma.cuh", plain, GroupedKParams, widths
            )
        else:
            parts = source.Parts(
                "schedulers/grouped_rows.cuh",
                "mainloops/grouped_rows.cuh",
                "epilogues/routed.cuh" if self.routed else plain,
                GroupedRowParams,
                range(WIDTH_STEP, width + 1, WIDTH_STEP),
                f"#define WEIGHT_LOADER {'GateUpLoader' if self.routed else 'DenseLoader<A>'}\n"
                f"#define ROW_LOADER {'GatherLoader' if self.gathers else 'RowLoader'}\n"
                f"constexpr int WIDTH_STEP = {WIDTH_STEP};\n"
                f"constexpr int BOX_ROWS = {BOX_ROWS}, RASTER_PIECES = {_RASTER_PIECES};\n",
                _GATHERING_REGISTERS if self.gathers and self.tiling.warpgroups == 3 else None,
                formula=self.problem.formula,
            )
        return source.assembled(self.dense, self.tiling, parts)

    @property
    def clusters(self) -> int:
        p, t = self.problem, self.tiling
        most_tiles = t.tiles if p.jagged == "k" else t.rows * (p.m // t.width + min(p.batch + 1, p.m))
        return int(min(most_tiles, t.capacity << t.halved))

    @cached_property
    def _memory(self) -> tuple[Struct, int, int]:
        """The pipeline, the number of staging buffers after it, and where the table of groups follows."""
        p, t = self.problem, self.tiling
        a_bytes, b_bytes, table_bytes = t.tile_m * ROW_BYTES, t.width * ROW_BYTES, 8 * (p.batch + 2)
        free_bytes, stage_bytes = t.free_bytes - table_bytes, a_bytes + b_bytes
        stages = min((free_bytes - t.tail_bytes) // stage_bytes, MAX_STAGES)
        if p.jagged == "m" and t.k_blocks >= 2 * _LEAST_STAGES:  # so that tiles can be claimed
            stages = min(stages, t.k_blocks // 2)
        buffers = 2 if stages * stage_bytes + 2 * t.tail_bytes <= free_bytes else 1
        table_at = stages * stage_bytes + buffers * t.tail_bytes
        pipeline = PipelineParams(
            a_bytes=a_bytes,
            b_bytes=b_bytes,
            stage_bytes=stage_bytes,
            stages=stages,
            barriers_at=table_at + table_bytes,
        )
        return pipeline, buffers, table_at

    @property
    def claims_tiles(self) -> bool:
        """Tiles differ in width, so taking them in turn would leave some SMs idle. See scheduler.cuh."""
        return self.problem.jagged == "m" and self.tiling.k_blocks >= 2 * self._memory[0].stages

    @property
    def group_step(self) -> int:
        """From one group's weights to the next, in the tensor map's coordinate for that."""
        weights = tma_operands(self.dense)[0]
        return weights.batch_pitch_bytes // weights.pitch_bytes if self.routed else 1

    def arguments(self) -> Struct:
        p, dense, (pipeline, buffers, _) = self.problem, self.dense, self._memory
        reads_weights_once = p.jagged == "m" and 2 * p.m <= p.busy_groups * self.tiling.width
        load = LoadParams(
            batch_steps=(self.group_step, 0),
            evict_first=(reads_weights_once, 0),
            prefetchers=(1, 1),
            lead_stages=_LEAST_STAGES,
        )
        store = StoreParams(
            staging_buffers=buffers,
            evict_first=p.size_bytes("out") > self.gpu.l2_bytes,
            transposed=p.jagged == "m",
            vectorized=p.out.rows_aligned_to(16),
        )
        return arguments_type(dense)(
            m=dense.m,
            n=dense.n,
            k=dense.k,
            k_blocks=self.tiling.k_blocks,
            width=self.tiling.width,
            pipeline=pipeline,
            load=load,
            store=store,
            strides=[strides(x.strides) for x in dense.operands.values()],
        )

    def params(self) -> Struct:
        """The scheduler's parameters."""
        p, t = self.problem, self.tiling
        groups = GroupParams(
            offs=Address("offs"),
            stride=p.offs.col_stride,
            count=p.batch,
            total=p.total,
            table_at=self._memory[2],
            piece=divisor(t.width),
        )
        if p.jagged == "k":
            return GroupedKParams(groups=groups, raster=raster(t))
        return GroupedRowParams(
            groups=groups,
            order=Address("order") if self.gathers else None,
            top=divisor(self.top),
            raster_tiles=divisor(_RASTER_PIECES * t.rows),
            weight_tiles=t.rows,
        )
