// A formula with several 16-bit outputs, such as an activation and the pre-activation that its gradient needs.
//
// The last outputs wait in registers, in the space that one tile of accumulators takes once it is rounded.
// The others leave at once.
#pragma once
#include "epilogues/formula.cuh"
#include "epilogues/overlapped.cuh"

struct SeveralOutputs : WaitingTile {
  using WaitingTile::WaitingTile;
  static constexpr int WAITING = RESULTS > PRODUCTS ? PRODUCTS : 1, AT_ONCE = RESULTS - WAITING;
  static constexpr int STEPS = WAITING * CHUNKS, PAIRS = CHUNKS * CHUNK_WORDS;

  INLINE void prefetch(const Tile& next) const { prefetch_operands(args, next); }

  INLINE void take(Acc (&acc)[ACCUMULATORS], const Tile& tile) {
    begin(tile);
    UNROLL for (int chunk = 0; chunk < CHUNKS; ++chunk) {
      u32 leaving[AT_ONCE][CHUNK_WORDS];
      UNROLL for (int i = 0; i < CHUNK_WORDS; ++i) {
        const int pair = chunk * CHUNK_WORDS + i;
        const Coord at = {0, tile.row + accumulator_row(2 * pair), tile.col + accumulator_col(2 * pair)};
        const ResultPair results(args, tile, at, acc + 2 * pair, acc + 2 * (GATED * PAIRS + pair));
        UNROLL for (int j = 0; j < RESULTS; ++j)
          (j < AT_ONCE ? leaving[j][i] : words[(j - AT_ONCE) * PAIRS + pair]) = round_pair<Out>(results.x[j], results.y[j]);
      }
      UNROLL for (int j = 0; j < AT_ONCE; ++j) put(leaving[j], (chunk * AT_ONCE + j) % 2, j, chunk);
    }
  }

  INLINE void step(int i) {
    put(words, i % 2, AT_ONCE + i / CHUNKS, i % CHUNKS);
    drop_chunk();
  }

 private:
  INLINE void put(const u32* chunk_words, int buffer, int output, int chunk) const {
    wait_for_buffers<1>();
    UNROLL for (int i = 0; i < 4; ++i) store_matrices(staging(buffer) + quarter(i), chunk_words + 4 * i);
    send(buffer, output, chunk);
  }
};

using Epilogue = Overlapped<SeveralOutputs>;
