// Scales for each 128 terms, which a third producer warp adds to each stage. They may have any strides, so it
// copies them one by one. The consumers are spared the addresses, which would come between their wgmmas.
#pragma once
#include "loader.cuh"
#include "producer.cuh"

// Of a stage: the scales of the rows, with a thread's two side by side, and then those of B's two blocks.
constexpr int B_SCALES_AT = 4 * TILE_M, SCALES_BYTES = B_SCALES_AT + 16;

// They lie before the barriers, the first stage's last.
INLINE u32 scales_address(const Pipeline& pipeline) {
  const u32 first = barrier_address(pipeline.params, 0);
  return first - SCALES_BYTES - (pipeline.full - first) * (SCALES_BYTES / 16);
}

// A consumer's, or ones if there are none.
struct StageScales {
  float a[2] = {1, 1}, b[2] = {1, 1};

  INLINE void read(const Pipeline& pipeline) {
    if constexpr (SCALE_BLOCK_N > 0) {
      load_words(a, scales_address(pipeline) + 8 * (threadIdx.x / 4));
      load_words(b, scales_address(pipeline) + B_SCALES_AT);
    }
  }
};

template <int OPERAND> struct ScaledLoader : DenseLoader<OPERAND> {};

template <> struct Producer<B, ScaledLoader<B>> {
  static constexpr int WARPS = SCALE_BLOCK_N > 0 ? 2 : 1, ARRIVALS = 1 + 32 * (WARPS - 1);

  const Arguments& args;

  INLINE void copy_scales(const TileOrder::Params& order) const {
    const int lane = threadIdx.x % 32, place = 64 * (lane / 16) + 8 * (lane % 8) + 4 * ((lane / 8) % 2);
    // Lanes 0 and 1 copy those of B's two blocks, which in a gate are of two weights.
    const int b_tensor = B_SCALES + GATED * (lane % 2), b_col = GATED ? 0 : 128 * lane;
    wait_for_barriers();
    wait_for_previous_kernel();
    Scheduler scheduler(args, order);
    Pipeline pipeline(args.pipeline, 0);
    ROLLED for (Tile tile; scheduler.next_tile(tile);) {
      // Beyond an edge they repeat the last scale, which nothing uses.
      const float* a = args.address<float>(A_SCALES, 0, 0, 0);
      const float* b = args.address<float>(b_tensor, 0, 0, min(tile.col + b_col, args.n - 1) / 128);
      ROLLED for (int i = 0; i < tile.k_blocks; ++i, pipeline.advance()) {
        const u32 to = scales_address(pipeline);
        pipeline.wait_until_empty();
        UNROLL for (int row = 0; row < TILE_M; row += 32)
          copy_word_async(to + 4 * row + place, a + min(tile.row + row + lane, args.m - 1) * args.strides[A_SCALES].row);
        if (lane < 2) copy_word_async(to + B_SCALES_AT + 4 * lane, b);
        mbarrier::arrive_after_copies(pipeline.full);
        a += args.strides[A_SCALES].col, b += args.strides[b_tensor].row;
      }
    }
    wait_for_copies();
  }

  INLINE void run(const TileOrder::Params& order) const {
    if (WARPS > 1 && warp_uniform(threadIdx.x / 32) > CONSUMERS / 32 + 1) copy_scales(order);
    else Producer<B, DenseLoader<B>>{args}.run(order);
  }
};

#define LOADER ScaledLoader
