// The order in which clusters cover a batch of rectangles.
#pragma once
#include "arguments.cuh"

// Clusters walk each group of a few tile rows column by column, and turn back for the next group,
// so that the tiles in flight share their operands in L2. All counts are in clusters.
struct Raster {
  int tiles, cols, last_group;
  Divisor batch_tiles, group_tiles, group_rows, last_group_rows;

  // A block's place in the grid of tiles.
  INLINE Coord locate(int index, ClusterPlace place) const {
    const int batch = batch_tiles.divmod(index);
    const int group = group_tiles.divmod(index);
    const int step = group == last_group ? last_group_rows.divmod(index) : group_rows.divmod(index);
    return in_group(batch, group, index, step, place);
  }

  INLINE Coord in_group(int batch, int group, int own_row, int step, ClusterPlace place) const {
    const int row = group * group_rows.value + own_row, col = group % 2 ? cols - 1 - step : step;
    return {batch, int(row * place.shape.x + place.index.x), int(col * place.shape.y + place.index.y)};
  }
};
