// How an epilogue reads its scales and addends.
#pragma once
#include "arguments.cuh"

// Two neighbours of an epilogue operand. Beyond the output's edge it repeats the last ones, which
// nobody stores: without branches, all of a tile's loads are in flight together.
template <class T, Access ACCESS>
INLINE float2 read_pair(const Arguments& args, const Tile& tile, int tensor, Coord at) {
  const T* row = args.address<T>(tensor, at.batch, ACCESS.has_rows ? min(at.row, tile.m - 1) : 0, 0);
  if constexpr (ACCESS.paired) {
    const Pair<T> pair = *(const Pair<T>*)(row + min(at.col, tile.n - 2));
    return {widen(pair.x), widen(pair.y)};
  } else {
    const i64 step = ACCESS.has_cols ? args.strides[tensor].col : 0;
    return {widen(row[min(at.col, tile.n - 1) * step]), widen(row[min(at.col + 1, tile.n - 1) * step])};
  }
}

// v = f(v, the operand's pair), if the kernel has that operand.
template <class T, Access ACCESS, class F>
INLINE void combine(const Arguments& args, const Tile& tile, Coord at, float2& v, F f, int tensor = ACCESS.tensor) {
  if constexpr (ACCESS.tensor >= 0) {
    const float2 other = read_pair<T, ACCESS>(args, tile, tensor, at);
    v = {f(v.x, other.x), f(v.y, other.y)};
  }
}
