// The tiles that reach the lower triangle of a symmetric GEMM. store.cuh writes each of them twice.
//
// Tiles need not be square, so that their width can be cut to fill the last wave. Those on the diagonal
// overlap their own or a neighbour's mirror image, and write the same bits there.
#pragma once
#include "arguments.cuh"

// All counts are in clusters.
struct Triangle {
  int tiles, rows, cols, group_rows;
  int cluster_cols;      // of the output, in one cluster
  Divisor cluster_rows;  // likewise
  Divisor batch_tiles;
};

// As in a raster, clusters walk each group of a few rows column by column. Columns get shorter towards
// the diagonal, so `locate` remembers its last column and searches on from there.
struct TileOrder {
  using Params = Triangle;
  static constexpr bool READS_MEMORY = false;

  const Arguments& args;
  const Triangle& triangle;
  int top = 0, col = 0;  // the group's first row, and the column in it
  int passed = 0;        // a batch's tiles before that column

  INLINE int count() const { return triangle.tiles; }

  INLINE Tile locate(int index, ClusterPlace place) {
    const int batch = triangle.batch_tiles.divmod(index);
    if (index < passed) top = col = passed = 0;
    int row;
    ROLLED while (true) {
      int first_element = col * triangle.cluster_cols;
      const int first = max(top, triangle.cluster_rows.divmod(first_element));
      const int end = min(top + triangle.group_rows, triangle.rows);
      const bool group_ended = first >= end || col == triangle.cols;
      row = first + index - passed;
      if (!group_ended && row < end) break;
      passed += group_ended ? 0 : end - first;
      top = group_ended ? end : top;
      col = group_ended ? 0 : col + 1;
    }
    return Tile(args, {batch, int(row * place.shape.x + place.index.x), int(col * place.shape.y + place.index.y)});
  }
};
