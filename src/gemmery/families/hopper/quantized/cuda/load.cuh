// Filling the pipeline. PRODUCERS threads take its stages in turn, since one could not keep up with narrow tiles.
#pragma once
#include "tiles.cuh"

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
  const int rows = max(0, min(COLUMNS, args.weights[tile.weight].n - tile.col));
  const u32 code_bytes = (FOUR_BIT || !rows ? rows : COLUMNS) * CODE_BYTES;
  const u32 scale_bytes = FOUR_BIT ? ((rows + 3) & ~3) * SCALE_BYTES : 0;

  INLINE i64 stored(int block) const { return (i64)tile.expert * args.blocks + block; }

  INLINE const char* codes(int weight, int block) const {
    return args.weights[weight].codes + stored(block) * args.weights[weight].code_block_bytes + (i64)tile.col * CODE_BYTES;
  }

  INLINE const char* scales(int weight, int block) const {
    return args.weights[weight].scales + stored(block) * args.weights[weight].scale_step_bytes + (i64)tile.col * SCALE_BYTES;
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

// One tile's rows of x, in as many boxes as they need. Further rows only reach accumulators that are never stored.
struct InputLoader {
  const Arguments& args;
  int row, rows = WIDTH;

  INLINE InputLoader(const Arguments& args, const Tile& tile) : args(args), row(tile.row) {
    if constexpr (CHOSEN) row = tile.expert * args.expert_rows;
    if constexpr (MANY_WIDTHS) rows = GROUPED ? (tile.end - row + args.box_rows - 1) & -args.box_rows : args.box_rows;
  }

  INLINE u32 size_bytes() const { return rows * BLOCK * X_TILES; }

  INLINE void load(int block, u32 stage, u32 full) const {
    const u64 policy = l2::policy(false);
    if constexpr (PAIRED && FLOAT8_X) {  // the blocks of the pair load for both in turn
      if (block % 2 == blockIdx.x % 2) tma::multicast(stage, args.x, int3{0, row, block}, full, policy, 3);
    } else if constexpr (PAIRED) {  // each block of the pair loads half for both
      const int half = blockIdx.x % 2;
      tma::multicast(stage + half * (X_BYTES / 2), args.x, int3{0, row, 2 * block + half}, full, policy, 3);
    } else if constexpr (MANY_WIDTHS) {
      ROLLED for (int i = 0; i < rows; i += args.box_rows)
        UNROLL for (int half = 0; half < 2; ++half)
          tma::load(stage + half * (X_BYTES / 2) + i * 128, args.x, int3{0, row + i, 2 * block + half}, full, policy);
    } else {
      tma::load(stage, args.x, int3{0, row, X_TILES * block}, full, policy);
    }
  }
};

// L2 is coherent, so the first blocks may be fetched into it while the previous kernel still runs.
// Of 8-bit blocks every other four are left out: those keep DRAM busy while the rest are read from L2.
INLINE void prefetch_weights(const Arguments& args, const auto& tiles, int producer) {
  tma::prefetch_map(args.x);
  if (args.prefetch_blocks == 0 || blockIdx.x >= tiles.count()) return;
  const Tile tile = tiles.locate(blockIdx.x);
  const KRange range(args, tile);
  const WeightLoader weights{args, tile};
  // Every tile needs the same x, so each asks for one block of it.
  if (!HAS_EXPERTS && producer == 0 && blockIdx.x < range.count)
    UNROLL for (int i = 0; i < (PAIRED || MANY_WIDTHS ? X_TILES : 1); ++i)
      tma::prefetch(args.x, int3{0, tile.row, X_TILES * (range.first + (int)blockIdx.x) + i}, l2::policy(false));
  ROLLED for (int i = producer; i < args.prefetch_blocks; i += PRODUCERS) {
    const int block = FOUR_BIT ? i : i + (i & ~3);
    if (block >= range.count || mbarrier::test_wait(previous_kernel_ended(), 0)) break;
    weights.prefetch(range.first + block, l2::policy(false));
  }
}

INLINE void announce(const Cursor<PRODUCERS>& cursor, const Tile& tile) {
  mbarrier::wait(cursor.empty(), cursor.phase ^ 1);
  cursor.tile() = {tile.row, tile.end, tile.col, tile.expert};
}

// For one thread of each producer. The previous kernel must have ended if the weights are experts.
INLINE void produce(const Arguments& args, const auto& tiles, int producer) {
  const u64 weight_policy = l2::policy(args.reads_weights_once);
  Cursor<PRODUCERS> cursor{producer};
  int i = producer;
  ROLLED for (int index = blockIdx.x, next; index < tiles.count(); index = next) {
    const Tile tile = tiles.locate(index);
    const KRange range(args, tile);
    const WeightLoader weights{args, tile};
    const InputLoader x(args, tile);
    next = tiles.following(index);
    if (!HAS_EXPERTS && index == blockIdx.x) wait_for_previous_kernel();
    if constexpr (HAS_EXPERTS) announce(cursor, tile);
    if (GROUPED && !tile.has_weights()) mbarrier::arrive(cursor.full), cursor.advance(args.stages);
    ROLLED for (; i < range.count; i += PRODUCERS, cursor.advance(args.stages)) {
      if (i >= range.count - args.lead_blocks && next >= tiles.count()) launch_dependents();
      mbarrier::wait(cursor.empty(), cursor.phase ^ 1);
      x.load(range.first + i, cursor.data, cursor.full);
      weights.load(range.first + i, cursor.data, cursor.full, weight_policy);
      mbarrier::arrive_expect_tx(cursor.full, x.size_bytes() + SIDES * (weights.code_bytes + weights.scale_bytes));
    }
    i -= range.count;
  }
  if constexpr (HAS_EXPERTS) announce(cursor, {}), mbarrier::arrive(cursor.full);  // a tile without rows is the end
  if (producer == 0) args.next_weights.run(blockIdx.x * gridDim.y + blockIdx.y, gridDim.x * gridDim.y);
  // The other block still arrives on this one's barriers, which must outlive that.
  if constexpr (PAIRED)
    ROLLED for (; i < args.stages; i += PRODUCERS, cursor.advance(args.stages))
      mbarrier::wait(cursor.empty(), cursor.phase ^ 1);
}
