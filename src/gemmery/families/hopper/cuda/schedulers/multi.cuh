// The tiles of several weights against one input. The weights' columns of tiles lie side by side in
// one raster, and each weight has its own tensor maps, output and bias.
#pragma once
#include "raster.cuh"

struct Weight {
  int first_col;  // in the grid of tiles
  int n;
  int out, bias;  // as in a Tile
};

struct MultiParams {
  Raster raster;
  Weight weights[B_MAPS];
};

struct TileOrder {
  using Params = MultiParams;
  static constexpr bool READS_MEMORY = false;

  const Arguments& args;
  const Params& params;

  INLINE int count() const { return params.raster.tiles; }

  INLINE Tile locate(int index, ClusterPlace place) const {
    const Coord at = params.raster.locate(index, place);
    Tile tile(args, at);
    UNROLL for (int i = 1; i < B_MAPS; ++i) tile.map += at.col >= params.weights[i].first_col;
    const Weight& weight = params.weights[tile.map];
    tile.col = (at.col - weight.first_col) * args.tile_n();
    tile.n = weight.n, tile.out = weight.out, tile.bias = weight.bias;
    return tile;
  }
};
