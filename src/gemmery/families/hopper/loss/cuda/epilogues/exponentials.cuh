// The numerators of a softmax, and their sums, as `ExponentialGemm` describes them.
//
// A row's offset is its target's logit. bfloat16 has float32's range, so that nearly always serves the whole row,
// and no tile needs the row's maximum.
#pragma once
#include "store.cuh"

struct Epilogue : StagedStore {
  using StagedStore::StagedStore;
  static constexpr int ROW_TARGETS = 4, SUMS = 5;  // indices in `Arguments::data`
  // The other GEMMs multiply by the sum's reciprocal, which must leave room for small gradients.
  static constexpr float MOST_SUM = 0x1p32f;

  struct alignas(8) RowTarget {
    float offset;
    int target;
  } rows[2];  // of this thread's two rows

  INLINE void prefetch(const Tile& next) {
    UNROLL for (int r = 0; r < 2; ++r)
      rows[r] = *(const RowTarget*)args.address<int>(ROW_TARGETS, 0, min(next.row + accumulator_row(2 * r), next.m - 1), 0);
  }

  INLINE void store(Acc (&acc)[ACCUMULATORS], const Tile& finished) {
    begin(finished);
    leave_out_targets_and_padding(acc);
    float sums[2];
    ROLLED for (bool last_try = false;; last_try = true) {
      exponentiate(acc, sums);
      if (last_try || !__any_sync(~0u, fmaxf(sums[0], sums[1]) > MOST_SUM)) break;
      UNROLL for (int r = 0; r < 2; ++r) {
        const float peak = row_peak(acc, r);
        if (sums[r] > MOST_SUM) rows[r].offset = peak;
      }
    }
    UNROLL for (int r = 0; r < 2; ++r)
      if (const int row = tile.row + accumulator_row(2 * r); threadIdx.x % 4 == 0 && row < tile.m && tile.col < tile.n)
        store_global((float2*)args.address<float>(SUMS, 0, row, 0) + tile.position.y, {sums[r], rows[r].offset});
    __syncwarp();  // else ptxas takes the whole tile loop for divergent, and spills
    if constexpr (!DEFER_STORES) flush();
  }

 private:
  // A target's gradient is minus the sum of the other terms. Subtracting its term from a total would cancel.
  INLINE void leave_out_targets_and_padding(Acc (&acc)[ACCUMULATORS]) const {
    const auto in_tile = [&](int col) { return u32(col - tile.col) < MAX_WIDTH; };
    if (!__any_sync(~0u, in_tile(rows[0].target) || in_tile(rows[1].target) || in_tile(tile.n))) return;
    const int first = tile.col + accumulator_col(0), end = tile.n - first;
    const int targets[] = {rows[0].target - first, rows[1].target - first};
    UNROLL for (int i = 0; i < ACCUMULATORS; ++i) {
      const int col = (i / 4) * 8 + i % 2;
      if (col == targets[(i / 2) % 2] || col >= end) acc[i] = -__uint_as_float(INFINITY_BITS);
    }
  }

  // Four neighbouring lanes share a row.
  template <class F> static INLINE float across_row(float x, F f) {
    x = f(x, __shfl_xor_sync(~0u, x, 1));
    return f(x, __shfl_xor_sync(~0u, x, 2));
  }

  INLINE void exponentiate(const Acc (&acc)[ACCUMULATORS], float (&sums)[2]) {
    sums[0] = sums[1] = 0;
    UNROLL for (int pair = 0; pair < ACCUMULATORS / 2; ++pair) {
      const auto of = [&](float logit) { return math::exp2((logit - rows[pair % 2].offset) * args.scalars[0]); };
      const float x = of(acc[2 * pair]), y = of(acc[2 * pair + 1]);
      words[pair] = round_pair<Out>(x, y);
      sums[pair % 2] += x + y;
    }
    UNROLL for (float& sum : sums) sum = across_row(sum, [](float x, float y) { return x + y; });
  }

  static INLINE float row_peak(const Acc (&acc)[ACCUMULATORS], int r) {
    float peak = acc[2 * r];
    UNROLL for (int i = 2 * r; i < ACCUMULATORS; i += 4) peak = fmaxf(peak, fmaxf(acc[i], acc[i + 1]));
    return across_row(peak, [](float x, float y) { return fmaxf(x, y); });
  }
};
