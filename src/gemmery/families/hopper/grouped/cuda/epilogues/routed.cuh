// A gate's formula for a tile that GateUpLoader has filled. Of each four accumulators, the first
// two are a gate's for two tokens, and the others up's. So a warpgroup has 32 outputs of each token.
#pragma once
#include "epilogues/base.cuh"

struct Epilogue : EpilogueBase {
  using EpilogueBase::EpilogueBase;
  static constexpr int LINE_BYTES = 32 * sizeof(Out), CHUNK_TOKENS = 64 * ROW_BYTES / LINE_BYTES;

  INLINE void store(Acc (&acc)[ACCUMULATORS], const Tile& tile) const {
    const int lane = threadIdx.x % 32, thread = threadIdx.x % 128, tokens = tile.n - tile.col;
    const int outputs = args.m / 2, first_output = tile.row / 2 + 32 * (warp / 4);
    char* staging = staging_at((warp / 4) * 64 * ROW_BYTES);
    float biases[2] = {};  // the gate's and up's
    if (BIAS >= 0 && tile.bias >= 0) {
      const int output = min(first_output + 8 * (warp % 4) + lane / 4, outputs - 1);
      UNROLL for (int i = 0; i < 2; ++i)
        biases[i] = widen(*args.address<BiasType>(tile.bias, tile.batch, output + i * outputs, 0));
    }
    const auto gated = [&](int i) {
      float result;
      formula(acc[i], acc[i + 2], biases, args.scalars, &result);
      return result;
    };

    UNROLL for (int chunk = 0; chunk < MAX_WIDTH; chunk += CHUNK_TOKENS) {
      if (chunk >= tokens) break;
      sync_threads<NamedBarrier::WARPGROUP, 128>(warp / 4);
      UNROLL for (int token = chunk; token < min(chunk + CHUNK_TOKENS, MAX_WIDTH); token += 32) {
        if (token >= tokens) break;
        u32 words[4];
        UNROLL for (int i = 0; i < 4; ++i) words[i] = round_pair<Out>(gated(token / 2 + 4 * i), gated(token / 2 + 4 * i + 1));
        store_transposed_matrices(shared_address(staging) + place(token - chunk + lane, warp % 4), words);
      }
      sync_threads<NamedBarrier::WARPGROUP, 128>(warp / 4);
      const int output = first_output + 8 * (thread % 4);
      UNROLL for (int i = 0; i < CHUNK_TOKENS; i += 32) {
        const int token = i + thread / 4;
        const uint4 vector = *(const uint4*)(staging + place(token, thread % 4));
        if (chunk + token < tokens && output < outputs)
          store_global((uint4*)args.address<Out>(OUT, 0, output, tile.col + chunk + token), vector);
      }
    }
  }

 private:
  // The offset of 16 bytes of a token's line. Eight tokens in a row then lie in eight different banks.
  static INLINE u32 place(u32 token, u32 quarter) { return token * LINE_BYTES + 16 * (quarter ^ ((token / 2) % 4)); }
};
