// Scales for each 128 terms, in a block that has no warp to spare for them. They bypass the pipeline: each
// thread of a warp loads a few, well ahead of their use, and the warp shuffles them to where they are needed.
#pragma once
#include "arguments.cuh"

// The previous kernel may write the scales. So these are ordinary loads: the compiler may move one by `__ldg`
// above `wait_for_previous_kernel`. Beyond an edge they repeat the last scale, which nothing uses.
INLINE float scale_of_a(const Arguments& args, int row, int block) {
  return load_global(args.address<float>(A_SCALES, 0, min(row, args.m - 1), min(block, args.k_blocks - 1)));
}

INLINE float scale_of_b(const Arguments& args, int block, int col) {
  return load_global(args.address<float>(B_SCALES, 0, min(block, args.k_blocks - 1), min(col, args.n - 1) / SCALE_BLOCK_N));
}

INLINE float from_lane(float value, int lane) { return __shfl_sync(~0u, value, lane); }

// The scales of four stages. Each thread of a quad holds one stage's, for the quad's two rows and for a block of B.
struct ScaleRun {
  float a[2], b;

  INLINE void load(const Arguments& args, const Tile& tile, int first_stage) {
    const int lane = threadIdx.x % 32, block = tile.k / BLOCK_K + first_stage + lane % 4;
    UNROLL for (int i = 0; i < 2; ++i) a[i] = scale_of_a(args, tile.row + accumulator_row(2 * i), block);
    if constexpr (SCALE_BLOCK_N > 1) b = scale_of_b(args, block, tile.col + min(lane / 4, 2) * SCALE_BLOCK_N);
  }
};

struct BlockScales {
  ScaleRun run, next_run;

  // Four stages of a narrow tile take less time than a load from DRAM, so the grid fetches the scales into L2.
  INLINE BlockScales(const Arguments& args) {
    const i64 block = (blockIdx.x * gridDim.y + blockIdx.y) * gridDim.z + blockIdx.z;
    const i64 index = 32 * (threadIdx.x * i64(gridDim.x * gridDim.y * gridDim.z) + block);
    const auto prefetch = [&](int tensor, int rows, int cols) {
      const float* line = (const float*)args.data[tensor] + index;
      if (line <= args.address<float>(tensor, 0, rows - 1, cols - 1)) l2::prefetch(line);
    };
    prefetch(A_SCALES, args.m, args.k_blocks);
    prefetch(B_SCALES, args.k_blocks, (args.n - 1) / SCALE_BLOCK_N + 1);
  }

  INLINE float a(int row, int stage) const { return __shfl_sync(~0u, run.a[row], stage, 4); }
  INLINE float b(int block, int stage) const { return from_lane(run.b, 4 * block + stage % 4u); }

  INLINE void look_ahead(const Arguments& args, const Tile& tile, int stage) {
    if (stage % 4u == 0) next_run.load(args, tile, stage + 4);
  }

  // Calls `body(stage)` for `count` of a tile's stages from `first` on. Each call must `look_ahead`.
  // The next run is copied outside the inner loop. Inside, the copy would wait for its load at every stage.
  template <class Body> INLINE void for_each_stage(int first, int count, Body body) {
    int stage = first;
    ROLLED do {
      const int end = min(first + count, (stage | 3) + 1);
      ROLLED do body(stage);
      while (++stage < end);
      if (stage % 4u == 0) run = next_run;
    } while (stage < first + count);
  }
};
