// A gate's result as the next GEMM's operand. A tile's 128 columns are one block of that GEMM's K, and the four
// threads of a quad hold a row of them, so they can find its scale.
//
// `config.cuh` gives E4M3_MAX and LEAST_SCALE.
#pragma once
#include "epilogues/bytes.cuh"

struct Epilogue : ByteStore {
  using ByteStore::ByteStore;
  static constexpr int VALUES = ACCUMULATORS / 2, OUT_SCALES = TENSORS - 1;

  INLINE void store(Acc (&acc)[ACCUMULATORS], const Tile& tile) const {
    float values[VALUES], largest[2] = {}, factors[2];
    UNROLL for (int i = 0; i < VALUES; ++i) {
      formula(acc[i], acc[VALUES + i], nullptr, args.scalars, values + i);
      largest[(i / 2) % 2] = math::maximum(largest[(i / 2) % 2], fabsf(values[i]));
    }
    UNROLL for (int i = 0; i < 2; ++i) {
      UNROLL for (int lanes = 1; lanes < 4; lanes *= 2)
        largest[i] = math::maximum(largest[i], __shfl_xor_sync(~0u, largest[i], lanes));
      const float scale = math::maximum(largest[i] * (1 / E4M3_MAX), LEAST_SCALE);
      const int row = tile.row + accumulator_row(2 * i);
      if (threadIdx.x % 4 == 0 && row < tile.m && tile.col < tile.n)
        store_global(args.address<float>(OUT_SCALES, 0, row, tile.col / 128), scale);
      factors[i] = math::reciprocal(scale);
    }
    store_bytes(tile, [&](int i) {
      const float factor = factors[(i / 2) % 2];
      const auto pair = [&](int at) { return round_pair<Out>(values[at] * factor, values[at + 1] * factor); };
      return __byte_perm(pair(i), pair(i + 4), 0x5410);
    });
  }
};
