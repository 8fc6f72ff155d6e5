// The tiles of a GEMM's first rows, whose number an earlier kernel has written.
#pragma once
#include "raster.cuh"

struct DeviceMParams {
  Raster raster;         // of all rows
  Divisor cluster_rows;  // of the output, in one cluster
};

struct TileOrder {
  using Params = DeviceMParams;
  static constexpr bool READS_MEMORY = true;

  const Arguments& args;
  const Raster& raster;
  int rows;  // in clusters

  INLINE TileOrder(const Arguments& args, const Params& params) : args(args), raster(params.raster) {
    int end = min(*(const int*)args.data[COUNTS], args.m) + params.cluster_rows.value - 1;
    rows = params.cluster_rows.divmod(end);
  }

  INLINE int count() const { return rows * raster.cols; }

  INLINE Tile locate(int index, ClusterPlace place) const {
    const u32 group = raster.group_tiles.divmod(index), full = raster.group_rows.value;
    const u32 height = min(full, rows - group * full);
    return Tile(args, raster.in_group(0, group, index % height, index / height, place));
  }
};
