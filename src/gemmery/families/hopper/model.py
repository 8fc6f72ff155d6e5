"""The work that the Hopper kernel does under each configuration, for the cost model."""

import numpy as np

from gemmery.families.hopper.factors import factors, packed_bytes
from gemmery.families.hopper.tiling import ROW_BYTES, Tiling
from gemmery.search.cost import SERIAL, Work
from gemmery.values.gpu import Gpu
from gemmery.values.problem import Problem
from gemmery.values.space import Choices, ceil_div

# Nominal rates, which calibration corrects: bytes per cycle and SM, and cycles.
SHARED_RATE, INGEST_RATE, L2_RATE, STORE_RATE = 128, 64, 40, 16
LAUNCH_CYCLES, LOAD_CYCLES, STEP_CYCLES = 2000, 1200, 100


def work(problem: Problem, gpu: Gpu, choices: Choices) -> Work:
    t, (a, b, *_) = Tiling(problem, gpu, choices), factors(problem)
    cycle_us = 1 / gpu.rated_mhz
    launch_us, dram_us = LAUNCH_CYCLES * cycle_us, 1 / gpu.dram_bytes_per_us
    l2_us = cycle_us / (L2_RATE * gpu.sms)

    # The busiest SM, and the average one.
    clusters = t.tiles * t.slices
    waves = ceil_div(clusters, t.capacity)
    steps, mean_steps = waves * t.steps, clusters * t.cluster_size * t.steps / gpu.sms
    blocks = np.minimum(clusters, t.capacity << t.halved) * t.cluster_size
    paired = t.halved * (waves > 1)
    stages = np.minimum(t.stages, steps)
    # The share of the next kernel's blocks that find room while this one runs.
    slots = gpu.sms * (
        1
        + (
            t.light
            & (np.maximum(stages * t.stage_bytes + t.tail_bytes, t.exchange_bytes) < gpu.shared_bytes / 2)
        )
    )
    early = np.clip(slots / blocks - 1, 0, 1)

    step_flops = (
        2
        * problem.terms
        * t.tile_m
        * t.width
        * (ROW_BYTES // (2 if problem.planes > 1 else problem.a.element_bytes))
    )
    step_us = step_flops * gpu.sms / gpu.flops_per_us(problem.arithmetic)
    read_us = problem.terms * t.warpgroups * (64 + t.width) * ROW_BYTES * (cycle_us / SHARED_RATE)
    ingest_us = t.stage_bytes * (cycle_us / INGEST_RATE)
    a_step_bytes, b_step_bytes = (
        problem.planes * t.a_bytes / t.cluster[1],
        problem.planes * t.b_bytes / t.cluster[0],
    )
    load_us = mean_steps * gpu.sms * (a_step_bytes + b_step_bytes) * l2_us
    # A box whose rows do not start on a line of L2 takes two requests a row.
    a_skew, b_skew = (1 - np.gcd(x.pitch_bytes, ROW_BYTES) / ROW_BYTES for x in (a, b))
    b_skew = b_skew if b.k_major else np.maximum(b_skew, 1 - np.gcd(t.width, 64) / 64)
    skewed_bytes = a_step_bytes * a_skew + b_step_bytes * b_skew
    boxes = problem.planes * np.maximum(
        1 if a.k_major else t.a_bytes // 8192, 1 if b.k_major else t.b_bytes // 8192
    )

    whole, in_cluster, sliced = t.splits == 1, t.cluster[2] > 1, t.slices > 1
    out_bytes = problem.size_bytes("out")
    store_us = (
        np.minimum(t.tile_m, problem.m) * t.tile_n * problem.out.element_bytes * (cycle_us / STORE_RATE)
    )
    ragged = t.tile_n * problem.out.element_bytes % ROW_BYTES > 0
    scalar = not (problem.out.col_stride == 1 and problem.out.rows_aligned_to(16))
    finish_us = whole * problem.fused * t.tile_m * t.tile_n * (cycle_us / 16)
    part_us = t.part_bytes * (cycle_us / STORE_RATE)

    # Tiles in flight share their factors in L2. Each wave fetches its own rows and columns again.
    factor_bytes = sum(problem.size_bytes(x.role) for x in factors(problem))
    wave_lines = 2 * np.sqrt(blocks * t.tile_m * t.width)
    refetch_bytes = np.maximum(0, mean_steps * wave_lines * ROW_BYTES * problem.planes - factor_bytes) * (
        factor_bytes > gpu.l2_bytes / 2
    )
    unstreamed_bytes = problem.size_bytes("a") * (t.cols > 1) + problem.sides * problem.size_bytes("b") * (
        t.rows > 1
    )
    spare_bytes = np.minimum(early * blocks * stages * t.stage_bytes, factor_bytes)
    packed = packed_bytes(problem)
    repacked_bytes = packed + sum(problem.size_bytes(x.role) for x in factors(problem) if x.packed_bytes)

    return {
        SERIAL: {
            "launch": launch_us,
            "late launch": (1 - early) * launch_us,
            "cluster launch": (t.cluster_size > 1) * launch_us / 4,
            "late cluster launch": (1 - early) * (t.cluster_size > 1) * launch_us / 4,
            "first stage": ingest_us,
            "first fetch": (1 - early)
            * np.minimum(blocks * stages * t.stage_bytes, factor_bytes)
            * dram_us
            / 4,
            "last store": whole * store_us / 2,
            "last stores": whole * out_bytes / waves * dram_us / 2,
            "last ragged store": whole * ragged * store_us / 4,
            "last scalar store": scalar * store_us,
            "last epilogue": finish_us,
            "cluster sum": in_cluster * launch_us / 2,
            "cluster parts": in_cluster * part_us / 2,
            "cluster finish": in_cluster * part_us / t.cluster[2] / 2,
            "crowded clusters": in_cluster * paired * t.steps * ingest_us / 4,
            "workspace sum": sliced * launch_us,
            "workspace slices": sliced * t.slices * STEP_CYCLES * cycle_us / 2,
            "workspace parts": t.parts_bytes * dram_us,
            "pack launch": (packed > 0) * launch_us,
            "pack": repacked_bytes * dram_us,
        },
        "tensor cores": {
            "wgmma": steps * step_us,
            "lone warpgroup": (t.warpgroups == 1) * (1 - paired) * steps * step_us / 8,
            "two warpgroups": (t.warpgroups == 2) * steps * step_us / 8,
            "step": steps * STEP_CYCLES * cycle_us / 4,
            "tile": (waves - 1) * STEP_CYCLES * cycle_us,
            "store": (waves - 1) * store_us / 8,
            "unheld store": (waves - 1)
            * ((t.warpgroups == 3) | t.light & (t.warpgroups == 2))
            * (1 - paired)
            * store_us
            / 8,
            "ragged store": (waves - 1) * ragged * store_us / 8,
            "scalar store": (waves - 1) * scalar * store_us / 2,
            "epilogue": (waves - 1) * finish_us,
        },
        "shared memory": {"operand reads": steps * read_us, "stage writes": steps * ingest_us / 4},
        "power": {
            "wgmma energy": mean_steps * step_us * np.minimum(1, problem.m / t.tile_m),
            "shared energy": mean_steps * read_us / 8,
            "L2 energy": load_us / 8,
            "DRAM energy": (problem.total_bytes + refetch_bytes) * dram_us / 8,
        },
        "pipeline": {
            "load latency": steps / (stages << paired) * LOAD_CYCLES * cycle_us,
            "stage latency": steps / (stages << paired) * (step_us + ingest_us),
            "multicast latency": (t.cluster[0] * t.cluster[1] > 1)
            * steps
            / (stages << paired)
            * STEP_CYCLES
            * cycle_us,
        },
        "issue": {
            "stages": steps / (1 + paired) * STEP_CYCLES * cycle_us,
            "boxes": steps / (1 + paired) * boxes * STEP_CYCLES * cycle_us / 2,
            "tiles": waves / (1 + paired) * 4 * STEP_CYCLES * cycle_us,
        },
        "SM ports": {
            "ingest": steps * ingest_us / 2,
            "requests": steps * (a_step_bytes + b_step_bytes) * (cycle_us / INGEST_RATE) / 2,
            "skewed requests": steps * skewed_bytes * (cycle_us / INGEST_RATE) / 2,
        },
        "L2": {
            "loads": load_us / 2,
            "loads of narrow factors": mean_steps
            * gpu.sms
            * (a_step_bytes * (t.rows == 1) + b_step_bytes * (t.cols == 1))
            * l2_us
            / 4,
            "skewed loads": mean_steps * gpu.sms * skewed_bytes * l2_us / 2,
            "L2 stores": out_bytes * l2_us,
            "skewed stores": out_bytes * l2_us * (ragged | scalar),
        },
        "DRAM": {
            "factors": (factor_bytes - spare_bytes) * dram_us,
            "prefetched factors": spare_bytes * dram_us / 2,
            "cached factors": unstreamed_bytes * dram_us / 8,
            "refetches": refetch_bytes * dram_us / 4,
            "output": min(out_bytes, gpu.l2_bytes / 4) * dram_us / 4,
            "spilled output": max(0, problem.total_bytes - factor_bytes - gpu.l2_bytes / 4) * dram_us,
        },
    }
