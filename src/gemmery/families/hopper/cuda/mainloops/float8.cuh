// float8 in several warpgroups, with any block scales in the stages.
//
// A tile of width 256 needs the least traffic. Registers have no room for a second set of its accumulators, so each
// stage is multiplied and promoted in halves. Each is one block of B, if that has scales.
#pragma once
#include "staged_scales.cuh"

#include "block_factors.cuh"
#include "consumer.cuh"

struct MainLoop : WgmmaConsumer {
  using WgmmaConsumer::WgmmaConsumer;
  static constexpr bool OVERWRITES = false;
  static constexpr int PARTS = MAX_WIDTH == 256 ? 2 : 1;

  template <int WIDTH> INLINE void issue_part(Acc* sums, int part) const {
    const u32 a = (pipeline.data % (1 << 18)) / 16, b = ((pipeline.data + to_b) % (1 << 18)) / 16;
    wgmma::fence();
    UNROLL for (int step = 0; step < 4; ++step)
      wgmma::multiply<WIDTH>(sums, wgmma::descriptor(a + 2 * step),
                             wgmma::descriptor(b + part * WIDTH * ROW_BYTES / 16 + 2 * step), step > 0);
    wgmma::commit();
  }

  // Between two parts another warpgroup has the tensor cores, for little longer than a promotion takes.
  // So whatever else a stage needs is done while a part is in flight.
  INLINE void multiply(Acc (&acc)[ACCUMULATORS], const Tile& tile, int, int count) {
    Acc sums[ACCUMULATORS / PARTS] = {};
    StageScales scales;
    pipeline.wait_until_full();
    scales.read(pipeline);
    with_width(args.width, [&]<int TILE_WIDTH>() {
      constexpr int WIDTH = TILE_WIDTH / PARTS;
      __builtin_assume(count > 0);
      ROLLED for (int stage = 1; stage <= count; ++stage) {
        const u32 empty = pipeline.empty();
        UNROLL for (int part = 0; part < PARTS; ++part) {
          const bool last = part == PARTS - 1;
          issue_part<WIDTH>(sums, part);
          const BlockFactors<WIDTH> factors(scales.a, [&](int block) { return scales.b[part + block]; });
          if (last) pipeline.advance();
          if (last && stage < count) pipeline.wait_until_full(), scales.read(pipeline);
          wgmma::wait<0>();
          if (last) release(empty);
          UNROLL for (int i = 0; i < WIDTH / 2; ++i) wgmma::pin(sums[i]);
          factors.promote(acc + part * WIDTH / 2, sums, tile);
        }
      }
    });
  }
};
