// For float8 and for float32 in planes. The tensor cores' accumulator truncates, so they sum one
// stage at a time, and that is promoted: added in float32.
#pragma once
#include "consumer.cuh"

struct MainLoop : WgmmaConsumer {
  using WgmmaConsumer::WgmmaConsumer;
  static constexpr bool OVERWRITES = false;

  INLINE void multiply(Acc (&acc)[ACCUMULATORS], const Tile&, int, int count) {
    Acc stage[ACCUMULATORS] = {};
    with_width(args.width, [&]<int WIDTH>() {
      __builtin_assume(count > 0);
      ROLLED for (int block = 0; block < count; ++block, pipeline.advance()) {
        pipeline.wait_until_full();
        wgmma::fence();
        // Products of planes go smallest first, without those too small for float32 to notice.
        UNROLL for (int order = PLANES - 1; order >= 0; --order)
          UNROLL for (int i = 0; i <= order; ++i) issue<WIDTH>(stage, i, order - i, order < PLANES - 1 || i > 0);
        wgmma::commit();
        wait_for<WIDTH>(stage);
        release(pipeline.empty());
        UNROLL for (int i = 0; i < WIDTH / 2; ++i) acc[i] += stage[i];
      }
    });
  }
};
