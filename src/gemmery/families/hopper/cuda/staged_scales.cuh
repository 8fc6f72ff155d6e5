// Scales for each 128 terms, which two more producer warps add to each stage. They may have any strides, so those
// copy them one by one.
//
// Promotion and the wgmmas use nearly all of the register file's bandwidth. Any other instruction delays them, also
// in another warp: forty more a stage cost a tenth of the speed. So all addresses are computed before the loops.
#pragma once
#include "loader.cuh"
#include "producer.cuh"

// Of a stage: the scales of the rows, with a thread's two side by side, and then those of up to four blocks of B.
constexpr int B_SCALES_AT = 4 * TILE_M, SCALES_BYTES = B_SCALES_AT + 16;
constexpr int B_BLOCKS = MAX_WIDTH <= 128 || MAX_WIDTH == 256 ? 2 : 4;  // that a tile may touch, rounded up

// They lie before the barriers.
INLINE u32 scales_address(const Pipeline& pipeline) {
  return barrier_address(pipeline.params, 0) - pipeline.stages_left * SCALES_BYTES;
}

// A consumer's, or ones if there are none.
struct StageScales {
  const u32 to_a = opaque(8 * (threadIdx.x / 4));
  float a[2] = {1, 1}, b[4] = {1, 1, 1, 1};

  INLINE void read(const Pipeline& pipeline) {
    if constexpr (SCALE_BLOCK_N > 0) {
      load_words(a, scales_address(pipeline) + to_a);
      load_words<B_BLOCKS>((u32*)b, scales_address(pipeline) + B_SCALES_AT);
    }
  }
};

template <int OPERAND> struct ScaledLoader : DenseLoader<OPERAND> {};

template <> struct Producer<B, ScaledLoader<B>> {
  static constexpr int WARPS = SCALE_BLOCK_N > 0 ? 3 : 1, ARRIVALS = 1 + 32 * (WARPS - 1);

  const Arguments& args;

  // Of half the rows, and of every other block of B. In a gate, blocks 0 and 1 are of two weights.
  INLINE void copy_scales(const TileOrder::Params& order, int half) const {
    const int lane = threadIdx.x % 32, b_tensor = B_SCALES + GATED * half, b_block = half + 2 * lane * (B_BLOCKS > 2);
    const u32 place = opaque(2 * TILE_M * half + 64 * (lane / 16) + 8 * (lane % 8) + 4 * ((lane / 8) % 2));
    wait_for_barriers(args);
    wait_for_previous_kernel();
    Scheduler scheduler(args, order);
    Pipeline pipeline(args.pipeline, 0);
    ROLLED for (Tile tile; scheduler.next_tile(tile);) {
      // Beyond an edge they repeat the last scale, which nothing uses.
      const int row = tile.row + TILE_M / 2 * half + lane, col = min(tile.col + 128 * b_block * !GATED, args.n - 1);
      const float *a[WARPGROUPS], *b = args.address<float>(b_tensor, 0, tile.k / BLOCK_K, col / 128);
      UNROLL for (int i = 0; i < WARPGROUPS; ++i)
        a[i] = opaque(args.address<float>(A_SCALES, 0, min(row + 32 * i, args.m - 1), tile.k / BLOCK_K));
      ROLLED for (int left = tile.k_blocks; left > 0; --left, pipeline.advance()) {
        const u32 to = scales_address(pipeline);
        pipeline.wait_until_empty();
        UNROLL for (int i = 0; i < WARPGROUPS; ++i)
          copy_word_async(to + place + 128 * i, a[i]), a[i] += args.strides[A_SCALES].col;
        copy_word_async(to + B_SCALES_AT + 4 * b_block, b, lane < B_BLOCKS / 2), b += args.strides[b_tensor].row;
        mbarrier::arrive_after_copies(pipeline.full);
      }
    }
    wait_for_copies();
  }

  INLINE void run(const TileOrder::Params& order) const {
    const int half = warp_uniform(threadIdx.x / 32) - CONSUMERS / 32 - 2;
    if (WARPS > 1 && half >= 0) copy_scales(order, half);
    else Producer<B, DenseLoader<B>>{args}.run(order);
  }
};

#define LOADER ScaledLoader
