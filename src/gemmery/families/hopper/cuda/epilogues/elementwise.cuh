// From accumulators to the output: scales, addends, activation and gate, rounded once.
#pragma once
#include "activations.cuh"
#include "epilogues/operands.cuh"
#include "planes.cuh"
#include "store.cuh"

// The words of the output at `at` and to its right. `ups` are the second product's accumulators, if gated.
INLINE void finish_pair(const Arguments& args, const Tile& tile, Coord at, const Acc* acc, const Acc* ups,
                        Word* words) {
  if constexpr (EXACT_OUTPUT) {
    words[0] = acc[0], words[1] = acc[1];
  } else {
    float2 v = {(float)acc[0], (float)acc[1]};
    const auto times = [](float x, float y) { return x * y; };
    const auto plus = [](float x, float y) { return x + y; };
    combine<float, SCALE_A>(args, tile, at, v, times);
    combine<float, SCALE_B>(args, tile, at, v, times);
    if constexpr (HAS_ALPHA) v = {args.scalars[0] * v.x, args.scalars[0] * v.y};
    combine<CType, C>(args, tile, at, v, [&](float x, float c) { return x + args.scalars[1] * c; });
    if (tile.bias >= 0) combine<BiasType, BIAS>(args, tile, at, v, plus, tile.bias);
    v = {activation::ACTIVATION(v.x), activation::ACTIVATION(v.y)};
    if constexpr (GATED) v = {v.x * ups[0], v.y * ups[1]};
    combine<ResidualType, RESIDUAL>(args, tile, at, v, plus);
    if constexpr (PAIR_WORDS == 1) words[0] = round_pair<Out>(v.x, v.y);
    else words[0] = v.x, words[1] = v.y;
  }
}

// Prefetches this tile of an operand as large as the output into L2, so that it arrives during the main loop.
template <class T, Access ACCESS> INLINE void prefetch_addend(const Arguments& args, const Tile& tile) {
  if constexpr (ACCESS.has_rows && ACCESS.paired) {
    constexpr int LINE = 128 / sizeof(T);
    const int row = tile.row + threadIdx.x / 2, end = min(tile.col + args.width, tile.n);
    if (row < tile.m)
      ROLLED for (int col = tile.col + (threadIdx.x % 2) * LINE; col < end; col += 2 * LINE)
        l2::prefetch(args.address<T>(ACCESS.tensor, tile.batch, row, col));
  }
}

struct Epilogue : StagedStore {
  using StagedStore::StagedStore;

  INLINE void prefetch(const Tile& next) const {
    prefetch_addend<CType, C>(args, next);
    prefetch_addend<ResidualType, RESIDUAL>(args, next);
  }

  INLINE void store(Acc (&acc)[ACCUMULATORS], const Tile& finished) {
    constexpr int PER_TILE = ACCUMULATORS / PRODUCTS, PAIRS = PER_TILE / 2;
    const auto coord = [&](int i) {
      return Coord{tile.batch, tile.row + accumulator_row(i), tile.col + accumulator_col(i % PER_TILE)};
    };
    begin(finished);
    unscale_planes(args, tile, acc, coord);
    UNROLL for (Word& word : words) word = 0;
    UNROLL for (int first = 0; first < PAIRS; first += 16) {
      // Columns that every width of this kernel has are not worth a branch.
      if (FUSED && 4 * first >= max(cols, MIN_WIDTH / B_TILES - 8)) break;
      UNROLL for (int pair = first; pair < min(first + 16, PAIRS); ++pair) {
        const Acc* two = acc + 2 * pair;
        finish_pair(args, tile, coord(2 * pair), two, two + GATED * PER_TILE, words + pair * PAIR_WORDS);
      }
    }
    if constexpr (!DEFER_STORES) flush();
  }

  // After split K: stores four neighbours in a row from `at` on, of which the first exists.
  static INLINE void store_quad(const Arguments& args, const Tile& tile, Coord at, Acc (&acc)[4 * B_TILES]) {
    store_four(args, args.address<Out>(tile.out, at.batch, at.row, at.col), args.strides[tile.out].col,
               finish_quad(args, tile, at, acc), tile.n - at.col);
  }

  // The same for a transposed or symmetric output: four rows of four from `at` on, of which `rows` exist.
  static INLINE void store_square(const Arguments& args, const Tile& tile, Coord at, Acc (&acc)[4][4 * B_TILES],
                                  int rows) {
    Four by_row[4];
    const auto address = [&](int row, int col) { return args.address<Out>(tile.out, at.batch, row, col); };
    UNROLL for (int i = 0; i < 4; ++i) {
      by_row[i] = finish_quad(args, tile, {at.batch, at.row + i, at.col}, acc[i]);
      if (MIRRORED && i < rows) store_four(args, address(at.row + i, at.col), 1, by_row[i], tile.n - at.col);
    }
    UNROLL for (int j = 0; j < 4; ++j) {
      Four column;
      UNROLL for (int i = 0; i < 4; ++i) column.elements[i] = by_row[i].elements[j];
      if (at.col + j < tile.n)
        store_four(args, MIRRORED ? address(at.col + j, at.row) : address(at.row, at.col + j), 1, column, rows);
    }
  }

 private:
  union alignas(4 * sizeof(Out)) Four {
    Word words[2 * PAIR_WORDS];
    Out elements[4];
  };

  static INLINE Four finish_quad(const Arguments& args, const Tile& tile, Coord at, Acc (&acc)[4 * B_TILES]) {
    const auto coord = [&](int i) { return Coord{at.batch, at.row, at.col + i % 4}; };
    unscale_planes(args, tile, acc, coord);
    Four four;
    UNROLL for (int i = 0; i < 4; i += 2)
      finish_pair(args, tile, coord(i), acc + i, acc + 4 * GATED + i, four.words + (i / 2) * PAIR_WORDS);
    return four;
  }

  static INLINE void store_four(const Arguments& args, Out* to, i64 step, Four four, int count) {
    if (args.store.vectorized && count >= 4) {
      store_global((Four*)to, four);
    } else {
      UNROLL for (int i = 0; i < 4; ++i)
        if (i < count) store_global(to + i * step, four.elements[i]);
    }
  }
};
