// What the epilogues with 8-bit results share.
#pragma once
#include "epilogues/base.cuh"

struct ByteStore : EpilogueBase {
  using EpilogueBase::EpilogueBase;

  // `word(i)` has the results of accumulators i, i + 1, i + 4 and i + 5. The output's rows end on a multiple of 16.
  // A warp stages 16 rows of 128 columns at a time, so that it stores whole lines.
  template <class MakeWord> INLINE void store_bytes(const Tile& tile, MakeWord word) const {
    constexpr int COLS = MAX_WIDTH / B_TILES;
    const char* staging = staging_at(warp * 16 * ROW_BYTES);
    const int lane = threadIdx.x % 32, cols = min(args.tile_n(), tile.n - tile.col);
    UNROLL for (int first = 0; first < COLS; first += ROW_BYTES) {
      __syncwarp();
      UNROLL for (int col = first; col < min(first + ROW_BYTES, COLS); col += 32) {
        u32 four[4];
        UNROLL for (int i = 0; i < 4; ++i) four[i] = word(min(col + 16 * (i / 2), COLS - 16) / 2 + 2 * (i % 2));
        store_matrices(shared_address(staging) + swizzled(lane % 16, col - first + (lane / 16) * 16), four);
      }
      __syncwarp();
      UNROLL for (int i = 0; i < 4; ++i) {
        const int line = 4 * i + lane / 8, row = tile.row + 16 * warp + line, col = first + (lane % 8) * 16;
        // Word j holds columns 2j and 2j + 1, and then 2j + 8 and 2j + 9.
        const uint4 v = *(const uint4*)(staging + swizzled(line, (lane % 8) * 16));
        const uint4 ordered = {__byte_perm(v.x, v.y, 0x5410), __byte_perm(v.z, v.w, 0x5410),
                               __byte_perm(v.x, v.y, 0x7632), __byte_perm(v.z, v.w, 0x7632)};
        if (row < tile.m && col < cols)
          store_global((uint4*)args.address<Out>(tile.out, tile.batch, row, tile.col + col), ordered);
      }
    }
  }
};
