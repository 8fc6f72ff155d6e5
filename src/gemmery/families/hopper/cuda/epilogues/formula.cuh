// Reads the operands of the epilogue's formula from global memory, and evaluates it.
//
// `config.cuh` has the formula, as printing.py describes, and `for_each_operand(f)`, which calls
// `f.operator()<T, ACCESS>(i)` for operand i of type T.
#pragma once
#include "arguments.cuh"

// Two neighbours of an operand. Beyond the output's edge it repeats the last ones, which
// nobody stores: without branches, all of a tile's loads are in flight together.
template <class T, Access ACCESS> INLINE float2 read_pair(const Arguments& args, const Tile& tile, Coord at) {
  const int tensor = ACCESS.tensor == BIAS ? tile.bias : ACCESS.tensor;
  if (tensor < 0) return {};
  const T* row = args.address<T>(tensor, at.batch, ACCESS.has_rows ? min(at.row, tile.m - 1) : 0, 0);
  if constexpr (ACCESS.paired) {
    const Pair<T> pair = *(const Pair<T>*)(row + (u32)min(at.col, tile.n - 2));
    return {widen(pair.x), widen(pair.y)};
  } else {
    const i64 step = ACCESS.has_cols ? args.strides[tensor].col : 0;
    return {widen(row[min(at.col, tile.n - 1) * step]), widen(row[min(at.col + 1, tile.n - 1) * step])};
  }
}

// What has been loaded during the main loop.
struct Preloaded {
  u32 tile_pair;        // of the tensor PRELOADED_TILE
  const char* vectors;  // the warp's buffer
  int row, col;         // from the thread's first accumulator on; constants, which become the loads' offsets

  template <class T, Access ACCESS> INLINE float2 pair() const {
    // If the compiler knew its bits, it would compute each address with an OR.
    const int first = opaque(ACCESS.has_rows ? threadIdx.x % 32 / 4 : 2 * (threadIdx.x % 4));
    const T* vector = (const T*)(vectors + ACCESS.preloaded_at) + first;
    if constexpr (ACCESS.has_rows) return {widen(vector[row]), widen(vector[row])};
    else if constexpr (sizeof(T) == 2) return widen_pair<T>(*(const u32*)(vector + col));
    else return *(const float2*)(vector + col);
  }
};

// The results at `at` and to its right.
struct ResultPair {
  float x[RESULTS], y[RESULTS];

  INLINE ResultPair(const Arguments& args, const Tile& tile, Coord at, const Acc* acc, const Acc* acc2, Preloaded preloaded = {}) {
    float left[OPERANDS + 1], right[OPERANDS + 1];
    for_each_operand([&]<class T, Access ACCESS>(int i) {
      float2 pair;
      if constexpr (ACCESS.tensor == PRELOADED_TILE) pair = widen_pair<T>(preloaded.tile_pair);
      else if constexpr (ACCESS.preloaded_at >= 0) pair = preloaded.pair<T, ACCESS>();
      else pair = read_pair<T, ACCESS>(args, tile, at);
      left[i] = pair.x, right[i] = pair.y;
    });
    formula(acc[0], acc2[0], left, args.scalars, x);
    formula(acc[1], acc2[1], right, args.scalars, y);
  }
};

// Prefetches this tile of each operand as large as the output into L2, so that it arrives during the main loop.
INLINE void prefetch_operands(const Arguments& args, const Tile& tile) {
  for_each_operand([&]<class T, Access ACCESS>(int) {
    if constexpr (ACCESS.has_rows && ACCESS.paired && ACCESS.tensor != BIAS) {
      constexpr int LINE = 128 / sizeof(T);
      const int row = tile.row + threadIdx.x / 2, end = min(tile.col + args.tile_n(), tile.n);
      if (row < tile.m)
        ROLLED for (int col = tile.col + (threadIdx.x % 2) * LINE; col < end; col += 2 * LINE)
          l2::prefetch(args.address<T>(ACCESS.tensor, tile.batch, row, col));
    }
  });
}

// Starts to copy the warp's part of the preloaded vectors.
// A row ends on a multiple of 16 bytes. A column is float32, or else contiguous and aligned.
INLINE void copy_vectors(const Arguments& args, const Tile& tile, u32 staging) {
  for_each_operand([&]<class T, Access ACCESS>(int) {
    if constexpr (ACCESS.preloaded_at >= 0 && ACCESS.has_rows) {
      constexpr int EACH = sizeof(T) == 4 ? 1 : 8;
      const int i = (threadIdx.x % 32) * EACH, row = tile.row + 16 * int(threadIdx.x / 32) + i;
      const T* from = args.address<T>(ACCESS.tensor, tile.batch, row, 0);
      const u32 to = staging + ACCESS.preloaded_at + i * sizeof(T);
      const bool exists = i < 16 && row < tile.m;
      if constexpr (EACH > 1) copy_async_if(exists, to, from, min(EACH, tile.m - row) * sizeof(T));
      else copy_word_async(to, from, exists);
    } else if constexpr (ACCESS.preloaded_at >= 0) {
      constexpr int EACH = 16 / sizeof(T);
      const int count = min(MAX_WIDTH, tile.n - tile.col);
      const T* from = args.address<T>(ACCESS.tensor, tile.batch, 0, 0) + tile.col;
      UNROLL for (int done = 0, i = (threadIdx.x % 32) * EACH; done < MAX_WIDTH; done += 32 * EACH, i += 32 * EACH)
        copy_async_if(i < count, staging + ACCESS.preloaded_at + i * sizeof(T), from + i, 16);
    }
  });
}
