// The tiles of a head's gradient, as `DeviceKGemm` describes it. An earlier kernel has counted its tokens.
//
// A tile first takes the stages of the tokens whose targets are its rows, with B's rounding errors in B's place.
// Those come at negative K, which counts back from the end of their segment.
#pragma once
#include "loader.cuh"
#include "raster.cuh"

struct TileOrder {
  using Params = Raster;
  static constexpr bool READS_MEMORY = true;

  const Arguments& args;
  const Raster& raster;
  const int k_blocks = min((counts()[0] + BLOCK_K - 1) / BLOCK_K, args.k_blocks);

  INLINE int count() const { return k_blocks ? raster.tiles : 0; }

  INLINE Tile locate(int index, ClusterPlace place) const {
    Tile tile(args, raster.locate(index, place));
    const int top = tile.row - place.index.x * TILE_M;  // a cluster shares its stages
    const int first = targets_from(top + place.shape.x * TILE_M), end = targets_from(top);
    tile.segments.x = (end + BLOCK_K - 1) & -BLOCK_K;
    tile.k = first < end ? (first & -BLOCK_K) - tile.segments.x : 0;
    tile.k_blocks = k_blocks - tile.k / BLOCK_K;
    return tile;
  }

 private:
  INLINE const int* counts() const { return (const int*)args.data[COUNTS]; }
  INLINE int targets_from(int row) const { return row < args.m ? counts()[1 + (u32)row / SEGMENT_CLASSES] : 0; }
};

template <int OPERAND> struct WrappingLoader : DenseLoader<OPERAND> {
  template <class Visit> INLINE void for_each_box(const Tile& tile, int k, Visit visit) const {
    DenseLoader<OPERAND>::for_each_box(tile, k < 0 ? k + tile.segments.x : k, visit, OPERAND == B && k < 0);
  }
};

#define LOADER WrappingLoader
