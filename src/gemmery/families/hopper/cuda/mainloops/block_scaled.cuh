// float8 with a scale for each 128 terms, in one warpgroup or where each column of B has its own.
#pragma once
#include "block_factors.cuh"
#include "block_scales.cuh"
#include "consumer.cuh"

// One stage's scales of B, if each column has its own.
struct ColumnScales {
  float b[(MAX_WIDTH + 31) / 32];

  INLINE void load(const Arguments& args, const Tile& tile, int stage) {
    UNROLL for (int i = 0; i < (MAX_WIDTH + 31) / 32 && SCALE_BLOCK_N == 1; ++i)
      b[i] = scale_of_b(args, tile.k / BLOCK_K + stage, tile.col + 32 * i + threadIdx.x % 32);
  }
};

struct MainLoop : WgmmaConsumer {
  using WgmmaConsumer::WgmmaConsumer;
  static constexpr bool OVERWRITES = false;

  BlockScales block_scales{args};
  ColumnScales columns;

  template <int WIDTH> INLINE void finish(Acc (&stage)[ACCUMULATORS], const Tile& tile, int index) {
    block_scales.look_ahead(args, tile, index);
    wait_for<WIDTH>(stage);
    release(pipeline.empty());
  }

  template <int WIDTH>
  INLINE void promote_by_blocks(Acc (&acc)[ACCUMULATORS], Acc (&stage)[ACCUMULATORS], const float (&a)[2],
                                const Tile& tile, int index) {
    BlockFactors<WIDTH> factors(a, [&](int block) { return block_scales.b(block, index); });
    UNROLL for (auto& pair : factors.factors) wgmma::pin(pair[0]), wgmma::pin(pair[1]);  // above the wait
    finish<WIDTH>(stage, tile, index);
    factors.promote(acc, stage, tile);
  }

  template <int WIDTH>
  INLINE void promote_by_columns(Acc (&acc)[ACCUMULATORS], Acc (&stage)[ACCUMULATORS], const float (&a)[2],
                                 const Tile& tile, int index) {
    finish<WIDTH>(stage, tile, index);
    UNROLL for (int i = 0; i < WIDTH / 2; i += 4)
      UNROLL for (int j = i; j < i + 2; ++j) {
        const float b = from_lane(columns.b[i / 16], accumulator_col(j % 16));
        acc[j] += (a[0] * b) * stage[j], acc[j + 2] += (a[1] * b) * stage[j + 2];
      }
    columns.load(args, tile, index + 1);
  }

  INLINE void multiply(Acc (&acc)[ACCUMULATORS], const Tile& tile, int first, int count) {
    Acc stage[ACCUMULATORS] = {};
    if (first == 0) block_scales.run.load(args, tile, 0), columns.load(args, tile, 0);
    with_width(args.width, [&]<int WIDTH>() {
      block_scales.for_each_stage(first, count, [&](int index) {
        pipeline.wait_until_full();
        wgmma::fence();
        issue<WIDTH>(stage, 0, 0, false);
        wgmma::commit();
        const float a[2] = {block_scales.a(0, index), block_scales.a(1, index)};
        if constexpr (SCALE_BLOCK_N > 1) promote_by_blocks<WIDTH>(acc, stage, a, tile, index);
        else promote_by_columns<WIDTH>(acc, stage, a, tile, index);
        pipeline.advance();
      });
    });
  }
};
