// The product is the gradient of an activation's or a gate's output. This turns it into the pre-activations'.
#pragma once
#include "activations.cuh"
#include "epilogues/overlapped.cuh"

// One step loads a chunk of each pre-activation into a buffer. The next overwrites it with its gradient.
struct Backpropagating : WaitingTile {
  using WaitingTile::WaitingTile;
  static constexpr int STEPS = 2 * CHUNKS, PRE = 3;  // the first pre-activation's index in `Arguments::data`

  INLINE void take(Acc (&acc)[ACCUMULATORS], const Tile& tile) {
    begin(tile);
    prefetch_chunk(0);
    UNROLL for (int i = 0; i < ACCUMULATORS / 2; ++i) words[i] = round_pair<Out>(acc[2 * i], acc[2 * i + 1]);
  }

  INLINE void step(int i) {
    if (i % 2 == 0) load(i / 2);
    else finish(i / 2);
  }

 private:
  INLINE void prefetch_chunk(int chunk) const {
    const int lane = threadIdx.x % 32, line = row + lane % 16, first = col + chunk * CHUNK_COLS;
    if (chunk < CHUNKS && line < args.m && first < args.n && lane / 16 < OUT_MAPS)
      l2::prefetch(args.address<Out>(PRE + lane / 16, 0, line, first));
  }

  INLINE void load(int chunk) const {
    const int lane = threadIdx.x % 32, first = col + chunk * CHUNK_COLS + (lane % 8) * 8;
    wait_for_buffers<0>();
    UNROLL for (int buffer = 0; buffer < OUT_MAPS; ++buffer)
      ROLLED for (int line = lane / 8; line < 16; line += 4)
        copy_async_if(row + line < args.m && first < args.n, staging(buffer) + swizzled(line, (lane % 8) * 16),
                      args.address<Out>(PRE + buffer, 0, row + line, first), 16);
    prefetch_chunk(chunk + 1);
  }

  INLINE void finish(int chunk) {
    wait_for_copies();
    __syncwarp();
    UNROLL for (int i = 0; i < 4; ++i) {
      u32 pre[4], up[4];
      load_matrices(quarter(0, i), pre);
      if constexpr (OUT_MAPS == 2) load_matrices(quarter(1, i), up);
      UNROLL for (int j = 0; j < 4; ++j) {
        const float2 x = widen_pair<Out>(pre[j]);
        float2 grad = widen_pair<Out>(words[4 * i + j]);
        if constexpr (OUT_MAPS == 2) {
          const float2 factor = widen_pair<Out>(up[j]);
          up[j] = round_pair<Out>(grad.x * activation::ACTIVATION(x.x), grad.y * activation::ACTIVATION(x.y));
          grad = {grad.x * factor.x, grad.y * factor.y};
        }
        pre[j] = round_pair<Out>(gradient::ACTIVATION(x.x, grad.x), gradient::ACTIVATION(x.y, grad.y));
      }
      store_matrices(quarter(0, i), pre);
      if constexpr (OUT_MAPS == 2) store_matrices(quarter(1, i), up);
    }
    UNROLL for (int buffer = 0; buffer < OUT_MAPS; ++buffer) send(buffer, buffer, chunk);
    drop_chunk();
  }
};

using Epilogue = Overlapped<Backpropagating>;
