// The tiles of a product over its first terms, whose number an earlier kernel has written.
#pragma once
#include "raster.cuh"

struct TileOrder {
  using Params = Raster;
  static constexpr bool READS_MEMORY = true;

  const Arguments& args;
  const Raster& raster;
  const int k_blocks = min((*(const int*)args.data[TOKEN_COUNT] + BLOCK_K - 1) / BLOCK_K, args.k_blocks);

  INLINE TileOrder(const Arguments& args, const Params& raster) : args(args), raster(raster) {}

  INLINE int count() const { return k_blocks ? raster.tiles : 0; }

  INLINE Tile locate(int index, ClusterPlace place) const {
    Tile tile(args, raster.locate(index, place));
    tile.k_blocks = k_blocks;
    return tile;
  }
};
