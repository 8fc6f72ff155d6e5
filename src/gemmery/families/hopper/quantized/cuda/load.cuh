// Filling the pipeline. PRODUCERS threads take its stages in turn, since one could not keep up with narrow tiles.
#pragma once
#include "plan.cuh"

INLINE void load_bytes(u32 to, const void* from, u32 bytes, u32 barrier, u64 policy) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, [%3], %4;"
      ::"r"(to), "l"(from), "r"(bytes), "r"(barrier), "l"(policy) : "memory");
}

// One tile's codes and scales.
struct WeightLoader {
  const Arguments& args;
  const Tile tile;
  // A tile that only fills up a pair of blocks has none.
  const int rows = max(0, min(COLUMNS, args.layouts[tile.weight].n - tile.col));
  const u32 code_bytes = (FOUR_BIT || !rows ? rows : COLUMNS) * CODE_BYTES;
  const u32 scale_bytes = FOUR_BIT ? ((rows + 3) & ~3) * SCALE_BYTES : 0;

  INLINE i64 stored(int block) const { return (i64)tile.expert * args.blocks + block; }

  INLINE const char* codes(int weight, int block) const {
    return args.weights[weight].codes + stored(block) * args.layouts[weight].code_block_bytes + (i64)tile.col * CODE_BYTES;
  }

  INLINE const char* scales(int weight, int block) const {
    return args.weights[weight].scales + stored(block) * args.layouts[weight].scale_block_bytes + (i64)tile.col * SCALE_BYTES;
  }

  INLINE void prefetch(int block, u64 policy) const {
    UNROLL for (int side = 0; side < SIDES && rows; ++side) {
      const int weight = tile.weight + side;
      if constexpr (FOUR_BIT) {
        tma::prefetch(codes(weight, block), code_bytes);
        tma::prefetch(scales(weight, block), scale_bytes);
      } else {
        tma::prefetch(args.codes[weight], int3{block * BLOCK, tile.col, tile.expert}, policy);
      }
    }
  }

  INLINE void load(int block, u32 stage, u32 full, u64 policy) const {
    UNROLL for (int side = 0; side < SIDES && rows; ++side) {
      const int weight = tile.weight + side;
      const u32 to = stage + X_BYTES + side * COLUMNS * CODE_BYTES;
      if constexpr (FOUR_BIT) {
        load_bytes(to, codes(weight, block), code_bytes, full, policy);
        load_bytes(stage + SCALES_AT + side * COLUMNS * SCALE_BYTES, scales(weight, block), scale_bytes, full, policy);
      } else {
        tma::load(to, args.codes[weight], int3{block * BLOCK, tile.col, tile.expert}, full, policy);
      }
    }
  }
};

// L2 is coherent, so the first blocks may be fetched into it while the previous kernel still runs.
// Of 8-bit blocks every other four are left out: those keep DRAM busy while the rest are read from L2.
INLINE void prefetch_weights(const Arguments& args, const Tile& tile, int producer) {
  const KRange range(args, tile);
  const WeightLoader weights{args, tile};
  tma::prefetch_map(args.x);
  ROLLED for (int i = producer; i < args.prefetch_blocks; i += PRODUCERS) {
    const int block = FOUR_BIT ? i : i + (i & ~3);
    if (block >= range.count || mbarrier::test_wait(previous_kernel_ended(), 0)) break;
    weights.prefetch(range.first + block, l2::policy(false));
  }
}

INLINE void produce(const Arguments& args, const Tile& first, int producer) {
  const KRange range(args, first);
  const int tiles = args.row_tiles * args.col_tiles;
  const u64 weight_policy = l2::policy(args.row_tiles == 1 || args.grouping.by_rows), x_policy = l2::policy(false);
  Cursor<PRODUCERS> cursor{producer};
  int i = producer;
  ROLLED for (int index = blockIdx.x; index < tiles; index += gridDim.x, i -= range.count) {
    const WeightLoader weights{args, GROUPED || index == blockIdx.x ? first : locate(args, index)};
    const int launch_dependents_from = index + gridDim.x < tiles ? range.count : range.count - args.lead_blocks;
    if (index == blockIdx.x) wait_for_previous_kernel();
    ROLLED for (; i < range.count; i += PRODUCERS, cursor.advance(args.stages)) {
      const int block = range.first + i;
      if (i >= launch_dependents_from) launch_dependents();
      mbarrier::wait(cursor.empty(), cursor.phase ^ 1);
      if constexpr (PAIRED) {  // each block of the pair loads half of x for both
        const int half = blockIdx.x % 2;
        tma::multicast(cursor.data() + half * (X_BYTES / 2), args.x, int3{0, weights.tile.row, 2 * block + half},
                       cursor.full(), x_policy, 3);
      } else {
        tma::load(cursor.data(), args.x, int3{0, weights.tile.row, 2 * block}, cursor.full(), x_policy);
      }
      weights.load(block, cursor.data(), cursor.full(), weight_policy);
      mbarrier::arrive_expect_tx(cursor.full(), X_BYTES + SIDES * (weights.code_bytes + weights.scale_bytes));
    }
  }
  if (producer == 0) args.next_weights.run(blockIdx.x * gridDim.y + blockIdx.y, gridDim.x * gridDim.y);
  // The other block still arrives on this one's barriers, which must outlive that.
  if constexpr (PAIRED)
    ROLLED for (; i < args.stages; i += PRODUCERS, cursor.advance(args.stages))
      mbarrier::wait(cursor.empty(), cursor.phase ^ 1);
}
