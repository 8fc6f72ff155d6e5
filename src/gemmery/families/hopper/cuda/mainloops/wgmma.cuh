// Accumulates inside the tensor cores, with one stage in flight behind the next.
#pragma once
#include "consumer.cuh"

struct MainLoop : WgmmaConsumer {
  using WgmmaConsumer::WgmmaConsumer;
  static constexpr bool OVERWRITES = true;

  INLINE void multiply(Acc (&acc)[ACCUMULATORS], const Tile& tile, int first, int count) {
    multiply(acc, tile, first, count, [](int) {});
  }

  // Calls `beside(stage)` while each stage's wgmmas are in flight.
  template <class Beside>
  INLINE void multiply(Acc (&acc)[ACCUMULATORS], const Tile& tile, int first, int count, Beside beside) {
    with_width(tile.width, [&]<int WIDTH>() {
      u32 previous = 0;
      __builtin_assume(count > 0);
      ROLLED for (int i = 0; i < count; ++i, pipeline.advance()) {
        pipeline.wait_until_full();
        wgmma::fence();
        UNROLL for (int tile = 0; tile < A_TILES; ++tile)
          issue<WIDTH>(acc + tile * (MAX_WIDTH / 2), 0, 0, SPLIT_K || first > 0 || i > 0, tile);
        wgmma::commit();
        wgmma::wait<1>();
        release(previous, i > 0);
        previous = pipeline.empty();
        beside(first + i);
      }
      UNROLL for (int tile = 0; tile < A_TILES; ++tile) wait_for<WIDTH>(acc + tile * (MAX_WIDTH / 2));
      release(previous);
    });
  }
};
