// float8 in a tile of width 256, which needs the least traffic. Registers have no room for a second set of its
// accumulators, so each stage is multiplied and promoted in halves. Each is one block of B, if that has scales.
#pragma once
#include "block_scales.cuh"
#include "consumer.cuh"

struct MainLoop : WgmmaConsumer {
  using WgmmaConsumer::WgmmaConsumer;
  static constexpr bool OVERWRITES = false;
  static constexpr int HALF = MAX_WIDTH / 2;

  BlockScales block_scales{args};

  INLINE void issue_half(Acc (&part)[HALF / 2], int half) const {
    const u32 a = (pipeline.data % (1 << 18)) / 16, b = ((pipeline.data + to_b) % (1 << 18)) / 16;
    wgmma::fence();
    UNROLL for (int step = 0; step < 4; ++step)
      wgmma::multiply<HALF>(part, wgmma::descriptor(a + 2 * step),
                            wgmma::descriptor(b + half * HALF * ROW_BYTES / 16 + 2 * step), step > 0);
    wgmma::commit();
  }

  INLINE void multiply_stage(Acc (&acc)[ACCUMULATORS], Acc (&part)[HALF / 2], const Tile& tile, int stage) {
    float scales[2][2] = {{1, 1}, {1, 1}};  // by half and row
    pipeline.wait_until_full();
    issue_half(part, 0);
    if constexpr (SCALE_BLOCK_N > 0) {
      const float a[2] = {block_scales.a(0, stage), block_scales.a(1, stage)};
      UNROLL for (int half = 0; half < 2; ++half) {
        const float b = block_scales.b(half, stage);
        UNROLL for (int row = 0; row < 2; ++row) wgmma::pin(scales[half][row] = a[row] * b);
      }
      block_scales.look_ahead(args, tile, stage);
    }
    UNROLL for (int half = 0; half < 2; ++half) {
      wgmma::wait<0>();
      if (half == 1) release(pipeline.empty());
      UNROLL for (Acc& value : part) wgmma::pin(value);
      UNROLL for (int i = 0; i < HALF / 2; ++i) wgmma::pin(acc[half * HALF / 2 + i] += scales[half][(i / 2) % 2] * part[i]);
      if (half == 0) issue_half(part, 1);
    }
    pipeline.advance();
  }

  INLINE void multiply(Acc (&acc)[ACCUMULATORS], const Tile& tile, int first, int count) {
    Acc part[HALF / 2] = {};
    if constexpr (SCALE_BLOCK_N > 0) {
      if (first == 0) block_scales.run.load(args, tile, 0);
      block_scales.for_each_stage(first, count, [&](int stage) { multiply_stage(acc, part, tile, stage); });
    } else {
      __builtin_assume(count > 0);
      ROLLED for (int stage = 0; stage < count; ++stage) multiply_stage(acc, part, tile, stage);
    }
  }
};
