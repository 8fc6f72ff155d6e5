"""CUDA C++ for NVIDIA Hopper: TMA, wgmma and clusters. `cuda/gemm.cu` is the place to start reading."""

from collections.abc import Collection, Hashable

from gemmery.families.hopper import packing
from gemmery.families.hopper.bound import floors as floors
from gemmery.families.hopper.model import work as work
from gemmery.families.hopper.operands import packed_bytes, tma_operands
from gemmery.families.hopper.space import space as space
from gemmery.families.hopper.tiling import ROW_BYTES, Tiling
from gemmery.families.hopper.variants import VARIANTS
from gemmery.runtime import nvrtc
from gemmery.values import dtypes
from gemmery.values.gpu import Gpu
from gemmery.values.launches import Steps, rebound
from gemmery.values.problem import SWAPPED_ROLES, Problem
from gemmery.values.space import Config, ceil_div

NAME = "hopper"
_DTYPES = {*dtypes.FLOATS, "int8", "float8_e4m3fn", "float8_e5m2"}
_AMORTISING_SIZE = 640  # each packed element is then used this many times
# The kernels count rows, tiles and packed vectors in signed 32 bits. Half of that range leaves room for
# padding, and for the tile that a cluster claims past the last one.
_INDEX_LIMIT = 2**30


def _indices_fit(problem: Problem) -> bool:
    tiles = problem.batch * ceil_div(problem.m, 64) * ceil_div(problem.n, 8)
    vectors = max(x.packed_bytes for x in tma_operands(problem)) // 16
    # Prefetching with gaps reaches twice as far along K, and each batch has up to three planes.
    return max(problem.m, problem.n, 2 * problem.k, 3 * problem.batch, tiles, vectors) < _INDEX_LIMIT


def _operands_match(problem: Problem) -> bool:
    """A kernel is compiled for one layout and dtype on each side, and for one dtype of bias."""
    layouts = {(x.is_a, x.batches, x.k_major, x.source.dtype) for x in tma_operands(problem)}
    biases = {x.dtype for part in problem.by_output.values() if (x := part.epilogue.bias)}
    return len(layouts) == 2 and len(biases) <= 1


def accepts(problem: Problem, gpu: Gpu) -> bool:
    if gpu.arch != "sm_90" or (variant := VARIANTS.get(type(problem))) is None:
        return False
    if problem.block_scaled and not (
        problem.scaled_in_blocks_of(ROW_BYTES) and problem.mma.unit == "float8" and problem.batch == 1
    ):
        return False
    if not {problem.a.dtype, problem.b.dtype} <= _DTYPES or problem.mma.unit == "float32":
        return False
    if problem.a.dtype == "float64" and (problem.fused or problem.precision == "ozaki"):
        return False
    return problem.k > 0 and variant.accepts(problem) and _indices_fit(problem) and _operands_match(problem)


def missing(gpu: Gpu) -> str | None:
    return None if (nvrtc.version() or (0,)) >= (12,) else "NVRTC 12 and cuda-bindings"


def unrivalled(problem: Problem) -> bool:
    """Another family can win only against float64's single tile, or where packing is much of the work."""
    if problem.a.dtype == "float64":
        return False
    return not packed_bytes(problem) or min(problem.m, problem.n, 4 * problem.k) >= _AMORTISING_SIZE


def as_launched(problem: Problem, gpu: Gpu, config: Config) -> tuple[Problem, Tiling]:
    """The problem that the kernel sees, with its operands swapped if the configuration says so."""
    if config["swapped"]:
        problem = problem.transposed()
    return problem, Tiling(problem, gpu, {**config, "swapped": 0})


def _roles(config: Config) -> dict[str, str]:
    """Maps the kernel's operand roles to the caller's, where they differ."""
    return SWAPPED_ROLES | {"a2": "b2"} if config["swapped"] else {}


def build(problem: Problem, gpu: Gpu, config: Config) -> Steps:
    from gemmery.families.hopper import launch  # imports the driver, which only a CUDA machine has

    steps = launch.slab_by_slab(*as_launched(problem, gpu, config), gpu, "mn"[config["swapped"]])
    return rebound(steps, _roles(config))


def build_for_any_k(problem: Problem, gpu: Gpu, config: Config) -> Steps:
    """For a weight's gradient that needs no packing. Its `Rows` and `spare_rows` count along K."""
    from gemmery.families.hopper import launch

    return rebound(launch.with_fewer_terms(*as_launched(problem, gpu, config), gpu), _roles(config))


def planes(problem: Problem, gpu: Gpu, config: Config) -> dict[str, tuple[Hashable, int]]:
    """wgmma reads a plane either way, so an operand's transpose has the same ones."""
    problem, roles = problem.transposed() if config["swapped"] else problem, _roles(config)
    return {
        roles.get(x.role, x.role): ((x.source, x.batches, x.rows, x.cols), packing.copy_bytes(problem, x))
        for x in packing.packed(problem)
        if packing.shares_planes(problem)
    }


def build_on_planes(problem: Problem, gpu: Gpu, config: Config, ready: Collection[str]) -> Steps:
    from gemmery.families.hopper import launch

    (problem, tiling), roles = as_launched(problem, gpu, config), _roles(config)
    given = {x.role: roles.get(x.role, x.role) for x in packing.packed(problem)}
    copies = {own: (role, "planes") for own, role in given.items()}
    stale = {own: copies[own] for own, role in given.items() if role not in ready}
    return rebound([*packing.steps(problem, stale), *launch.multiply(problem, tiling, gpu, copies)], roles)
