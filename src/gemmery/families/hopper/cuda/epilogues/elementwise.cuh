// From accumulators to the one output of a formula, rounded once.
#pragma once
#include "epilogues/formula.cuh"
#include "planes.cuh"
#include "store.cuh"

// The words of the output at `at` and to its right.
INLINE void finish_pair(const Arguments& args, const Tile& tile, Coord at, const Acc* acc, const Acc* acc2,
                        Word* words, Preloaded preloaded = {}) {
  if constexpr (EXACT_OUTPUT) {
    words[0] = acc[0], words[1] = acc[1];
  } else {
    const ResultPair result(args, tile, at, acc, acc2, preloaded);
    if constexpr (PAIR_WORDS == 1) words[0] = round_pair<Out>(result.x[0], result.y[0]);
    else words[0] = result.x[0], words[1] = result.y[0];
  }
}

// With MOSTLY_FORMULA, there is no main loop to speak of that could hide loads and stores. So the vectors have room of
// their own after the staging buffers, to which they are copied as the tile starts.
struct Epilogue : StagedStore {
  using StagedStore::StagedStore;

  static constexpr int TILE_STEPS = PRELOADED_TILE < 0 ? 0 : CHUNKS;
  static constexpr int PRELOAD_STEPS = PRELOADS && !MOSTLY_FORMULA ? TILE_STEPS + 1 : 0;

  int preload_step = 0;

  INLINE const char* vectors() const {
    if constexpr (!MOSTLY_FORMULA) return staging_at(warp * CHUNK_BYTES);
    return staging_at(args.store.staging_buffers * (CONSUMERS / 32) * CHUNK_BYTES + warp * VECTOR_BYTES);
  }

  INLINE void prefetch(const Tile& next) const {
    prefetch_operands(args, next);
    if constexpr (PRELOADS && MOSTLY_FORMULA) __syncwarp(), copy_vectors(args, next, shared_address(vectors()));
  }

  // Once the previous tile has left, an operand as large as the output passes through the staging buffer into
  // `words`, a chunk each step. The last step copies the vectors, which stay in the buffer.
  INLINE void preload(const Tile& next) {
    if ((DEFER_STORES && stored_cols < cols) || preload_step == PRELOAD_STEPS) return;
    const u32 staging = shared_address(staging_at(warp * CHUNK_BYTES));
    tma::wait_for_stores<0>();
    wait_for_copies();
    __syncwarp();
    UNROLL for (int chunk = 0; chunk < TILE_STEPS; ++chunk)
      if (preload_step == chunk + 1)
        UNROLL for (int i = 0; i < 4; ++i) load_matrices(staging + quarter(i), (u32*)words + 16 * chunk + 4 * i);
    __syncwarp();
    const Coord at = {next.batch, next.row + 16 * warp, next.col + preload_step * CHUNK_COLS};
    if (preload_step++ < TILE_STEPS) copy_chunk(staging, PRELOADED_TILE, at, next.m, next.n);
    else copy_vectors(args, next, staging);
  }

  INLINE void store(Acc (&acc)[ACCUMULATORS], const Tile& finished) {
    constexpr int PER_TILE = ACCUMULATORS / PRODUCTS, PAIRS = PER_TILE / 2;
    const auto coord = [&](int i) {
      return Coord{tile.batch, tile.row + accumulator_row(i), tile.col + accumulator_col(i % PER_TILE)};
    };
    if constexpr (PRELOADS) {
      if constexpr (DEFER_STORES) flush();
      ROLLED while (preload_step < PRELOAD_STEPS) preload(finished);
      preload_step = 0;
      wait_for_copies();
      __syncwarp();
    }
    begin(finished);
    unscale_planes(args, tile, acc, coord);
    if constexpr (TILE_STEPS == 0) UNROLL for (Word& word : words) word = 0;
    UNROLL for (int first = 0; first < PAIRS; first += 16) {
      // Columns that every width of this kernel has are not worth a branch. But with a preloaded tile registers are
      // short, and the branch keeps ptxas from widening all of it at once.
      if (FUSED && 4 * first >= max(cols, TILE_STEPS > 0 ? 0 : MIN_WIDTH / B_TILES - 8)) break;
      UNROLL for (int pair = first; pair < min(first + 16, PAIRS); ++pair) {
        const Acc* two = acc + 2 * pair;
        Word* to = words + pair * PAIR_WORDS;
        const Preloaded preloaded = {u32(*to), vectors(), 8 * (pair % 2), 8 * (pair / 2)};
        finish_pair(args, tile, coord(2 * pair), two, two + GATED * PER_TILE, to, preloaded);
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
