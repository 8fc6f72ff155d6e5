// For the Ozaki scheme: int32 sums leave as their int8 remainders, which is a quarter of the traffic.
//
// `config.cuh` gives MODULI. Batch i uses modulus i, wrapping around.
#pragma once
#include "epilogues/base.cuh"

struct Epilogue : EpilogueBase {
  using EpilogueBase::EpilogueBase;

  // The remainders nearest zero of two pairs of sums, as a word. The quotient is exact for sums under 2^30.
  static INLINE u32 remainders(const Acc* first, const Acc* second, Modulus modulus) {
    const auto of = [&](int sum) { return sum - ((__mulhi(sum, modulus.reciprocal) + 32) >> 6) * modulus.value; };
    return __byte_perm(__byte_perm(of(first[0]), of(first[1]), 0x40), __byte_perm(of(second[0]), of(second[1]), 0x40),
                       0x5410);
  }

  // A warp stages 16 rows of 128 columns at a time, so that it stores whole lines.
  INLINE void store(Acc (&acc)[ACCUMULATORS], const Tile& tile) const {
    const Modulus modulus = MODULI[(u32)tile.batch % (sizeof(MODULI) / sizeof(Modulus))];
    const char* staging = staging_at(warp * 16 * ROW_BYTES);
    const int lane = threadIdx.x % 32, cols = min(args.width, tile.n - tile.col);
    UNROLL for (int first = 0; first < MAX_WIDTH; first += ROW_BYTES) {
      __syncwarp();
      UNROLL for (int col = first; col < min(first + ROW_BYTES, MAX_WIDTH); col += 32) {
        u32 four[4];
        UNROLL for (int i = 0; i < 4; ++i) {
          const Acc* sums = acc + min(col + 16 * (i / 2), MAX_WIDTH - 16) / 2 + 2 * (i % 2);
          four[i] = remainders(sums, sums + 4, modulus);
        }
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
