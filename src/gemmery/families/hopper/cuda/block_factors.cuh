// What a thread multiplies a stage's sums by, where B has a scale for each block of 128 columns.
#pragma once
#include "arguments.cuh"

// Tiles start at multiples of their width, so a block of B can end only after a whole GROUP of columns.
// Each group lies in one of two blocks, depending on how far into a block its tile starts.
template <int WIDTH> struct BlockFactors {
  static constexpr int GROUP = WIDTH & -WIDTH, LATEST_START = 128 - GROUP, BLOCKS = (LATEST_START + WIDTH + 127) / 128;

  float factors[BLOCKS][2];

  // From the scales of the thread's two rows, and `b(block)`.
  INLINE BlockFactors(const float (&a)[2], auto b) {
    UNROLL for (int block = 0; block < BLOCKS; ++block) {
      const float own = b(block);
      UNROLL for (int row = 0; row < 2; ++row) factors[block][row] = a[row] * own;
    }
  }

  INLINE void promote(Acc* acc, const Acc* sums, const Tile& tile) const {
    UNROLL for (int col = 0; col < WIDTH; col += GROUP) {
      const int early = col / 128, late = (col + LATEST_START) / 128;
      const bool is_late = tile.col % 128 >= 128 - col % 128;
      const float own[2] = {is_late ? factors[late][0] : factors[early][0], is_late ? factors[late][1] : factors[early][1]};
      UNROLL for (int i = col / 2; i < (col + GROUP) / 2; ++i) wgmma::pin(acc[i] += own[(i / 2) % 2] * sums[i]);
    }
  }
};
