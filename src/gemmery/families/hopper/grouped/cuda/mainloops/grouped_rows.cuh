// The usual main loop, with loaders for tiles of any width, for gathered rows, and for gates.
#pragma once
#include "loader.cuh"
#include "producer.cuh"

// A tile's rows of the input, in as many boxes as they need. Extra rows in the last box only
// reach accumulators that are never stored.
struct RowLoader : DenseLoader<B> {
  static INLINE int size_bytes(const Tile& tile) { return ((tile.width + BOX_ROWS - 1) & -BOX_ROWS) * ROW_BYTES; }

  template <class Visit> INLINE void for_each_box(const Tile& tile, int k, Visit visit) const {
    ROLLED for (int row = 0; row < tile.width; row += BOX_ROWS)
      visit(args.b[0], row * ROW_BYTES, int3{k, tile.col + row, tile.b_batch});
  }
};

// For each warp, eight rows of the gate and the same eight of up, so that a thread holds both sums of an
// output. The tensor map has every expert's rows in its second dimension, and the two halves in its third.
struct GateUpLoader : DenseLoader<A> {
  template <class Visit> INLINE void for_each_box(const Tile& tile, int k, Visit visit) const {
    UNROLL for (int warp = 0; warp < TILE_M / 16; ++warp)
      visit(args.a, 16 * warp * ROW_BYTES, int3{k, tile.a_batch + tile.row / 2 + 8 * warp, 0});
  }
};

// The barrier's phase also lasts until this thread's earlier calls of `copy_async_if` have landed.
INLINE void track_copies(u32 barrier) {
  asm volatile("cp.async.mbarrier.arrive.shared::cta.b64 [%0];" ::"r"(barrier) : "memory");
}

// Hopper's TMA cannot gather, so every producer warp but A's copies: eight threads for each row.
struct GatherLoader;

template <> struct Producer<B, GatherLoader> {
  static constexpr int WARPS = (THREADS - CONSUMERS) / 32 - 1, ARRIVALS = 1;
  static constexpr int ROW_STEP = 4 * WARPS, ROWS = (MAX_WIDTH + ROW_STEP - 1) / ROW_STEP;

  const Arguments& args;

  INLINE void run(const TileOrder::Params& params) const {
    const int thread = threadIdx.x - CONSUMERS - 32, first_row = thread / 8, vector = thread % 8;
    wait_for_barriers(args);
    wait_for_previous_kernel();
    Scheduler scheduler(args, params);
    Pipeline pipeline(args.pipeline, args.pipeline.a_bytes);
    ROLLED for (Tile tile; scheduler.next_tile(tile);) {
      u32 starts[ROWS];  // of this thread's rows, in units of 16 bytes
      UNROLL for (int i = 0; i < ROWS; ++i) {
        int pair = params.order[min(tile.col + first_row + i * ROW_STEP, tile.n - 1)];
        starts[i] = params.top.divmod(pair) * u32(args.strides[B].col / 8);
      }
      ROLLED for (int k = 8 * vector; k < tile.k_blocks * BLOCK_K; k += BLOCK_K, pipeline.advance()) {
        const bool exists = k < args.k && tile.b_batch == 0;
        const uint4* from = (const uint4*)args.data[B] + (exists ? k / 8 : 0);
        pipeline.wait_until_empty();
        UNROLL for (int i = 0; i < ROWS; ++i) {
          // The swizzle repeats after eight rows, and so after two steps.
          const u32 to = swizzled(first_row + (i % 2) * ROW_STEP, 16 * vector) + (i - i % 2) * ROW_STEP * ROW_BYTES;
          copy_async_if(first_row + i * ROW_STEP < tile.width, pipeline.data + to, from + starts[i], exists ? 16 : 0);
        }
        track_copies(pipeline.full);
        sync_threads<NamedBarrier::WARPGROUP, 32 * WARPS>(WARPGROUPS);
        if (thread == 0) mbarrier::arrive(pipeline.full);
      }
    }
    wait_for_copies();
  }
};

template <int OPERAND> struct GroupedLoaders { using Type = WEIGHT_LOADER; };
template <> struct GroupedLoaders<B> { using Type = ROW_LOADER; };

template <int OPERAND> using GroupedLoader = typename GroupedLoaders<OPERAND>::Type;

#define LOADER GroupedLoader
#include "mainloops/wgmma.cuh"
