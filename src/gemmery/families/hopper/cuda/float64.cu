// The float64 product. wgmma has no float64, so each warp reads its fragments from the ring itself.
#include "block.cuh"

static_assert(TILE_M == 128 && MAX_WIDTH == 128, "eight warps take 64 x 32 each");

// Element `k` of a stage, in row `line` of A or column `line` of B.
template <bool K_MAJOR> INLINE double read(u32 tile, u32 line, u32 k) {
  if constexpr (K_MAJOR) return load_shared(tile + swizzled(line, 8 * k));
  else return load_shared(tile + line / BLOCK_K * BLOCK_K * ROW_BYTES + swizzled(k, line % BLOCK_K * 8));
}

INLINE void consume_tiles(const Arguments& args, int warp) {
  const Schedule& s = args.schedule;
  const u32 lane = threadIdx.x % 32, group = lane / 4, member = lane % 4;
  const u32 first_row = warp / 4 * 64 + group, first_col = warp % 4 * 32;
  // A sum over K may take its terms in any order. This one is free of bank conflicts in both layouts.
  const u32 first_k = 0xDA70 >> 4 * member & 15;
  Ring ring(s, 0);
  wait_for_turn(s);

  ROLLED for (int index = blockIdx.x; index < s.tiles; index += gridDim.x) {
    double sums[4][4][4] = {};
    ROLLED for (int block = 0; block < s.k_blocks; ++block, ring.advance()) {
      mbarrier::wait(ring.full, ring.lap);
      UNROLL for (int half = 0; half < 2; ++half) {
        const auto k = [&](int step) { return first_k ^ (2 * half + step); };
        double a[4], b[4][2];
        UNROLL for (int j = 0; j < 8; ++j)
          b[j / 2][j % 2] = read<B_K_MAJOR>(ring.data + s.a_bytes, first_col + j / 2 * 8 + group, k(j % 2));
        UNROLL for (int i = 0; i < 4; ++i) {
          UNROLL for (int j = 0; j < 4; ++j)
            a[j] = read<A_K_MAJOR>(ring.data, first_row + 16 * i + j % 2 * 8, k(j / 2));
          UNROLL for (int j = 0; j < 4; ++j) multiply_16x8x8(sums[i][j], a, b[j]);
        }
      }
      mbarrier::arrive(ring.empty());
    }

    const Spot tile = locate(s, index);
    UNROLL for (int i = 0; i < 8; ++i) {
      const int row = tile.row + first_row + 8 * i;
      UNROLL for (int j = 0; j < 8; ++j) {
        const int col = tile.col + first_col + j / 2 * 8 + 2 * member + j % 2;
        if (row < s.m && col < s.n)
          store_global(args.address<double>(OUT, tile.batch, row, col), sums[i / 2][j / 2][i % 2 * 2 + j % 2]);
      }
    }
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, 1) gemm(const __grid_constant__ Arguments args) {
  run_block(args, [&](int warp) { consume_tiles(args, warp); });
}
