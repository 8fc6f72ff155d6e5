// The tiles of a sum of GEMMs. K runs through one pair of operands after another, each of whole stages.
#pragma once
#include "loader.cuh"
#include "raster.cuh"

struct ConcatParams {
  Raster raster;
  int segments[2];  // where in K the second and the third pair begin
};

struct TileOrder {
  using Params = ConcatParams;
  static constexpr bool READS_MEMORY = false;

  const Arguments& args;
  const Params& params;

  INLINE int count() const { return params.raster.tiles; }

  INLINE Tile locate(int index, ClusterPlace place) const {
    Tile tile(args, params.raster.locate(index, place));
    tile.segments = {params.segments[0], params.segments[1]};
    return tile;
  }
};

// Each pair's tensor maps follow those of the pair before.
template <int OPERAND> struct ConcatLoader : DenseLoader<OPERAND> {
  template <class Visit> INLINE void for_each_box(const Tile& tile, int k, Visit visit) const {
    const int pair = (k >= tile.segments.x) + (B_MAPS > 3 && k >= tile.segments.y);
    const int start = pair == 0 ? 0 : pair == 1 ? tile.segments.x : tile.segments.y;
    DenseLoader<OPERAND>::for_each_box(tile, k - start, visit, 2 * pair);
  }
};

#define LOADER ConcatLoader
