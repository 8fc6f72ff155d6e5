// A layer's forward pass in training: its activation and gate, and the pre-activations that the backward pass needs.
#pragma once
#include "activations.cuh"
#include "epilogues/operands.cuh"
#include "epilogues/overlapped.cuh"

struct Keeping : WaitingTile {
  using WaitingTile::WaitingTile;
  static constexpr int STEPS = PRODUCTS * CHUNKS, PAIRS = CHUNKS * CHUNK_WORDS;

  // The output leaves at once, since it is computed from the accumulators before they are rounded.
  INLINE void take(Acc (&acc)[ACCUMULATORS], const Tile& tile) {
    begin(tile);
    UNROLL for (int chunk = 0; chunk < CHUNKS; ++chunk) {
      u32 outputs[CHUNK_WORDS];
      UNROLL for (int i = 0; i < CHUNK_WORDS; ++i) outputs[i] = finish_pair(acc, tile, chunk * CHUNK_WORDS + i);
      put(outputs, chunk % 2, 0, chunk);
    }
  }

  INLINE void step(int i) {
    put(words, i % 2, 1 + i / CHUNKS, i % CHUNKS);
    drop_chunk();
  }

 private:
  INLINE u32 finish_pair(const Acc (&acc)[ACCUMULATORS], const Tile& tile, int pair) {
    float2 v = {acc[2 * pair], acc[2 * pair + 1]};
    const Coord at = {0, tile.row + accumulator_row(2 * pair), tile.col + accumulator_col(2 * pair)};
    combine<BiasType, BIAS>(args, tile, at, v, [](float x, float bias) { return x + bias; });
    words[pair] = round_pair<Out>(v.x, v.y);
    v = {activation::ACTIVATION(v.x), activation::ACTIVATION(v.y)};
    if constexpr (GATED) {
      const Acc* up = acc + 2 * (PAIRS + pair);
      words[PAIRS + pair] = round_pair<Out>(up[0], up[1]);
      v = {v.x * up[0], v.y * up[1]};
    }
    return round_pair<Out>(v.x, v.y);
  }

  INLINE void put(const u32* chunk_words, int buffer, int output, int chunk) const {
    wait_for_buffers<1>();
    UNROLL for (int i = 0; i < 4; ++i) store_matrices(quarter(buffer, i), chunk_words + 4 * i);
    send(buffer, output, chunk);
  }
};

using Epilogue = Overlapped<Keeping>;
