// A formula of the rounded accumulators and of one or two 16-bit tiles, such as an activation's gradient.
// All of it runs during the next tile's main loop.
#pragma once
#include "epilogues/overlapped.cuh"

// One step loads a chunk of each operand into a buffer. The next overwrites the buffers with the results.
struct StagedOperands : WaitingTile {
  using WaitingTile::WaitingTile;
  static constexpr int STEPS = 2 * CHUNKS, FIRST = 3;  // the first operand's index in `Arguments::data`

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
    if (chunk < CHUNKS && line < args.m && first < args.n && lane / 16 < OPERANDS)
      l2::prefetch(args.address<Out>(FIRST + lane / 16, 0, line, first));
  }

  INLINE void load(int chunk) const {
    wait_for_buffers<0>();
    UNROLL for (int buffer = 0; buffer < OPERANDS; ++buffer)
      copy_chunk(staging(buffer), FIRST + buffer, {0, row, col + chunk * CHUNK_COLS}, args.m, args.n);
    prefetch_chunk(chunk + 1);
  }

  INLINE void finish(int chunk) {
    wait_for_copies();
    __syncwarp();
    UNROLL for (int i = 0; i < 4; ++i) {
      u32 staged[2][4];
      UNROLL for (int buffer = 0; buffer < OPERANDS; ++buffer) load_matrices(staging(buffer) + quarter(i), staged[buffer]);
      UNROLL for (int j = 0; j < 4; ++j) {
        float left[OPERANDS], right[OPERANDS], x[RESULTS], y[RESULTS];
        UNROLL for (int buffer = 0; buffer < OPERANDS; ++buffer) {
          const float2 pair = widen_pair<Out>(staged[buffer][j]);
          left[buffer] = pair.x, right[buffer] = pair.y;
        }
        const float2 acc = widen_pair<Out>(words[4 * i + j]);
        formula(acc.x, 0, left, args.scalars, x);
        formula(acc.y, 0, right, args.scalars, y);
        UNROLL for (int buffer = 0; buffer < RESULTS; ++buffer) staged[buffer][j] = round_pair<Out>(x[buffer], y[buffer]);
      }
      UNROLL for (int buffer = 0; buffer < RESULTS; ++buffer) store_matrices(staging(buffer) + quarter(i), staged[buffer]);
    }
    UNROLL for (int buffer = 0; buffer < RESULTS; ++buffer) send(buffer, buffer, chunk);
    drop_chunk();
  }
};

using Epilogue = Overlapped<StagedOperands>;
