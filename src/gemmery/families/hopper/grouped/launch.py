"""Launches a grouped GEMM, after a copy of any routed rows that its loads do not gather."""

from gemmery.families.hopper import counters, source
from gemmery.families.hopper.arguments import shared_bytes
from gemmery.families.hopper.grouped.setup import BOX_ROWS, GATHER_THREADS, Kernel, gather_source
from gemmery.families.hopper.operands import tma_operands
from gemmery.families.hopper.tiling import ROW_BYTES
from gemmery.values.launches import Address, CudaStep, Dim3, Parameter, Steps, TensorMap, Workspace, rebound
from gemmery.values.space import ceil_div, round_up

_LINE = ROW_BYTES // 2  # elements


def _tensor_maps(kernel: Kernel) -> dict[str, TensorMap]:
    """By the roles of the dense GEMM."""
    p, (a, b), found = kernel.problem, tma_operands(kernel.dense), {}

    def add(role: str, shape: Dim3, strides: tuple[int, int], box: Dim3, bits: int = 16) -> None:
        found[role] = TensorMap(Address(role), f"UINT{bits}", shape, strides, box)

    if p.jagged == "k":  # see grouped_k.cuh
        for x in (a, b):
            add(x.role, (x.cols, p.k, p.k + 1), (x.pitch_bytes, x.pitch_bytes), (_LINE, _LINE, 1))
    elif kernel.routed:  # see GateUpLoader
        rows = (p.batch - 1) * kernel.group_step + p.n
        add("a", (p.k, rows, 2), (a.pitch_bytes, p.n * a.pitch_bytes), (_LINE, 8, 2))
    else:
        box = _LINE, kernel.tiling.tile_m if a.k_major else _LINE, 1
        add("a", (a.cols, a.rows, p.batch), (a.pitch_bytes, a.batch_pitch_bytes), box)
    if p.jagged == "m" and not kernel.gathers:
        add("b", (p.k, p.m, 1), (b.pitch_bytes, b.batch_pitch_bytes), (_LINE, BOX_ROWS, 1))
    if p.out.rows_aligned_to(16) and not kernel.routed:
        # Where the groups share one matrix, its stride between them is 0.
        size = p.out.element_bytes
        strides = p.out.row_stride * size or round_up(p.n * size, 16), p.out.batch_stride * size
        add("out", (p.n, p.m, p.batch + (p.jagged == "m")), strides, (ROW_BYTES // size, 16, 1), 8 * size)
    return found


def _gather(kernel: Kernel, rows: Workspace) -> CudaStep:
    """Copies the tokens in the order of their experts."""
    p = kernel.problem
    values = *map(Address, ("a", rows, "order")), p.a.row_stride // 8, p.m, p.k // 8, kernel.top
    grid = ceil_div(p.m, GATHER_THREADS // 32), 1, 1
    return CudaStep(
        gather_source(), "gather", grid, GATHER_THREADS, tuple(map(Parameter.of, "PPPqiii", values))
    )


def build(kernel: Kernel) -> Steps:
    p, t, args, maps = kernel.problem, kernel.tiling, kernel.arguments(), _tensor_maps(kernel)
    args.fill(
        a=maps["a"],
        b=[maps.get("b")],
        out=[maps.get("out")],
        data=map(Address, kernel.dense.operands),
        counter=counters.CLAIMED if kernel.claims_tiles else counters.NONE,
    )
    grid, parameters = (
        (kernel.clusters * t.cluster[0], t.cluster[1], 1),
        (args.parameter(), kernel.params().parameter()),
    )
    gemm = CudaStep(kernel.source, "gemm", grid, source.threads(t), parameters, shared_bytes(args), t.cluster)
    if not kernel.copies:
        return rebound([gemm], {"a": "b", "b": "a"} if p.jagged == "m" else {})
    rows = Workspace(p.m * p.k * p.a.element_bytes)
    return [_gather(kernel, rows), *rebound([gemm], {"a": "b", "b": rows})]
