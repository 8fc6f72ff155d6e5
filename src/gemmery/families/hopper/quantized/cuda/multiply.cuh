// The main loops. Both take the same fragments of weights, and leave the same accumulators.
#pragma once
#include "read.cuh"

// Each warp releases a stage once it has no more use for it, and no read of it is pending.
INLINE void release(u32 empty, bool wanted = true) {
  const u32 lane = threadIdx.x % 32;
  if constexpr (PAIRED) mbarrier::arrive_in_cluster_if(wanted && lane < 2, cluster::map(empty, lane % 2));
  else mbarrier::arrive_in_cluster_if(wanted && lane == 0, empty);
}

// If SCALES_SUMS, a block's weights are multiplied without their scales, since it has fewer sums than weights.
INLINE u32 widened(const auto& row, int i) { return SCALES_SUMS ? row.unscaled(i) : row.pair(i); }

INLINE void add_scaled(float* acc, const float* sums, const auto& rows) {
  UNROLL for (int i = 0; i < WIDTH / 2; ++i) acc[i] += sums[i] * (i % 4 < 2 ? rows.first : rows.second).scale(0);
}

// Each run of STEPS instructions is widened while the tensor cores work on the run before.
// With MANY_WIDTHS no wgmma stays in flight from one block to the next: ptxas would reserve its operand's registers
// throughout every other width's loop, run out, and serialize them all.
template <int USED>
INLINE void multiply_by_warpgroups(WeightReader& reader, Cursor<LANES>& cursor, int stages, float* acc, int first, int end) {
  constexpr bool DRAINS = MANY_WIDTHS || SCALES_SUMS;
  constexpr int BLOCK_STEPS = BLOCK / (FLOAT8_X ? 32 : 16);
  u32 previous = 0;
  float block_sums[USED / 2] = {}, *sums = SCALES_SUMS ? block_sums : acc;
  ROLLED for (int i = first; i < end; ++i, cursor.advance(stages)) {
    const auto rows = reader.read(cursor, i);
    const u32 x = (cursor.data % (1 << 18)) / 16;
    UNROLL for (int run = 0; run < BLOCK_STEPS; run += STEPS) {
      u32 weights[STEPS][4];
      UNROLL for (int j = 0; j < 2 * STEPS; ++j) {
        u32* pairs = &weights[j / 2][2 * (j % 2)];
        pairs[0] = widened(rows.first, 2 * run + j), pairs[1] = widened(rows.second, 2 * run + j);
        asm volatile("" : "+r"(pairs[0]), "+r"(pairs[1])::"memory");  // ready before the fence
      }
      wgmma::fence();
      UNROLL for (int step = run; step < run + STEPS; ++step) {
        const u64 descriptor = wgmma::descriptor(x + (step / 4) * (X_BYTES / 32) + 2 * (step % 4));
        wgmma::multiply<USED>(sums, weights[step - run], descriptor, !SCALES_SUMS || step > 0);
      }
      wgmma::commit();
      if (DRAINS && run + STEPS == BLOCK_STEPS) wgmma::wait<0>(), release(cursor.empty());
      else wgmma::wait<1>();
      if (!DRAINS && run == 0) release(previous, i > first);
    }
    previous = cursor.empty();
    UNROLL for (int j = 0; j < USED / 2 && SCALES_SUMS; ++j) wgmma::pin(sums[j]);
    if constexpr (SCALES_SUMS) add_scaled(acc, sums, rows);
  }
  if (!DRAINS) wgmma::wait<0>(), release(previous, end > first);
  UNROLL for (int i = 0; i < USED / 2; ++i) wgmma::pin(acc[i]);
}

// For narrow tiles, where a wgmma's synchronization takes longer than its arithmetic. Each warp reads x for itself,
// so with two STRIPS shared memory has half as much to deliver.
INLINE void multiply_by_warps(auto* readers, Cursor<LANES>& cursor, int stages, float (&acc)[STRIPS][WIDTH / 2]) {
  ROLLED for (int i = 0; i < readers->count; ++i, cursor.advance(stages)) {
    mbarrier::wait(cursor.full, cursor.phase);
    decltype(readers->read(cursor, i)) strips[STRIPS];
    bool small = true;
    UNROLL for (int s = 0; s < STRIPS; ++s) strips[s] = readers[s].read_full(cursor, i), small &= are_small(strips[s].first, strips[s].second);
    float sums[STRIPS][WIDTH / 2] = {};
    const auto multiply_block = [&](auto pair) {
      u32 x[WIDTH / 8][4];  // of two steps
      UNROLL for (int step = 0; step < BLOCK / 16; ++step) {
        UNROLL for (int quad = 0; quad < WIDTH / 8 && step % 2 == 0; ++quad) read_x(cursor.data + 1024 * quad, step, x[quad]);
        UNROLL for (int s = 0; s < STRIPS; ++s) {
          const auto& [first, second] = strips[s];
          const u32 weights[] = {pair(first, 2 * step), pair(second, 2 * step), pair(first, 2 * step + 1), pair(second, 2 * step + 1)};
          UNROLL for (int quad = 0; quad < WIDTH / 8; ++quad)
            multiply_16x8x16((SCALES_SUMS ? sums : acc)[s] + 4 * quad, weights, x[quad] + 2 * (step % 2));
        }
      }
    };
    if (small) multiply_block([](const auto& row, int j) { return small_pair(row, j); });
    else multiply_block([](const auto& row, int j) { return widened(row, j); });
    UNROLL for (int s = 0; s < STRIPS && SCALES_SUMS; ++s) add_scaled(acc[s], sums[s], strips[s]);
    mbarrier::arrive_in_cluster_if(elect_one(), cursor.empty());  // narrow tiles are never paired
  }
}

// Tensor cores keep only about 14 bits of a float8 sum, so the sums must stay short. Registers have no room for a
// second float32 set, so each sum's high half moves to a packed one, and the exact remainder stays in the accumulator.
INLINE void multiply_float8(WeightReader& reader, Cursor<LANES>& cursor, int stages, float* acc) {
  constexpr int PROMOTED_BLOCKS = 8;
  u32 totals[WIDTH / 4] = {};
  // The odd total counts its neighbour's bits as low bits of its own, which the remainder makes up for.
  const auto total = [&](int i) { return __uint_as_float(i % 2 ? totals[i / 2] : totals[i / 2] << 16); };
  ROLLED for (int first = 0; first < reader.count; first += PROMOTED_BLOCKS) {
    UNROLL for (int i = 0; i < WIDTH / 2; ++i) {
      if (i % 2 == 0) totals[i / 2] = permuted(__float_as_uint(acc[i]), __float_as_uint(acc[i + 1]), 0x7632);
      wgmma::pin(acc[i] -= total(i));
    }
    multiply_by_warpgroups<WIDTH>(reader, cursor, stages, acc, first, min(first + PROMOTED_BLOCKS, reader.count));
    UNROLL for (u32& both : totals) asm volatile("" : "+r"(both));  // or they would stay unpacked meanwhile
    UNROLL for (int i = 0; i < WIDTH / 2; ++i) acc[i] += total(i);
  }
}

template <int USED> INLINE void multiply(WeightReader* readers, Cursor<LANES>& cursor, int stages, auto& acc) {
  if constexpr (FLOAT8_X) multiply_float8(*readers, cursor, stages, acc[0]);
  else if constexpr (BY_WARPS) multiply_by_warps(readers, cursor, stages, acc);
  else multiply_by_warpgroups<USED>(*readers, cursor, stages, acc[0], 0, readers->count);
}
