// The tiles of one batched GEMM.
#pragma once
#include "raster.cuh"

struct TileOrder {
  using Params = Raster;
  static constexpr bool READS_MEMORY = false;

  const Arguments& args;
  const Raster& raster;

  INLINE int count() const { return raster.tiles; }
  INLINE Tile locate(int index, ClusterPlace place) const { return Tile(args, raster.locate(index, place)); }
};
