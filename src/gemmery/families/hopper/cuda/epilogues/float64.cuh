// Stores the float64 main loop's accumulators straight from their registers.
#pragma once
#include "epilogues/base.cuh"

struct Epilogue : EpilogueBase {
  using EpilogueBase::EpilogueBase;

  INLINE void store(Acc (&acc)[ACCUMULATORS], const Tile& tile) const {
    const int first_row = tile.row + (warp / 4) * 64 + (threadIdx.x % 32) / 4;
    const int first_col = tile.col + (warp % 4) * 32 + (threadIdx.x % 4) * 2;
    UNROLL for (int i = 0; i < 8; ++i) {
      UNROLL for (int j = 0; j < 8; ++j) {
        const int row = first_row + 8 * i, col = first_col + (j / 2) * 8 + j % 2;
        const Acc value = acc[16 * (i / 2) + 4 * (j / 2) + 2 * (i % 2) + j % 2];
        if (row < tile.m && col < tile.n) store_global(args.address<double>(tile.out, tile.batch, row, col), value);
      }
    }
  }
};
