// What a stage holds of a dense operand: for A and then for B, each plane's tile of 128-byte rows.
#pragma once
#include "arguments.cuh"

// TMA takes several times longer to fill a row beyond the operand's edge with zeros than to load one.
// So a tile on the edge loads only the lines that exist. The rest of its stage holds leftovers, which
// reach only outputs that do not exist.
template <int OPERAND> struct DenseLoader {
  static constexpr bool K_MAJOR = OPERAND == A ? A_K_MAJOR : B_K_MAJOR;
  static constexpr int TILES = OPERAND == A ? A_TILES : B_TILES;

  const Arguments& args;
  const int plane_bytes = OPERAND == A ? args.pipeline.a_bytes : args.pipeline.b_bytes;
  const int full_lines = (u32)plane_bytes / (TILES * ROW_BYTES);
  bool trims = PLANES == 1 && args.load.trims_edges[OPERAND];

  // The rows of A or columns of B to load.
  INLINE int lines(const Tile& tile) const {
    const int left = max(0, OPERAND == A ? tile.m - tile.row : tile.n - tile.col);
    return trims ? min(full_lines, K_MAJOR ? left : (left + BLOCK_K - 1) & -BLOCK_K) : full_lines;
  }

  INLINE bool on_edge(const Tile& tile) const { return lines(tile) < full_lines; }
  INLINE int offset_bytes() const { return OPERAND == A ? 0 : PLANES * args.pipeline.a_bytes; }
  INLINE int size_bytes(const Tile& tile) const { return PLANES * TILES * lines(tile) * ROW_BYTES; }

  INLINE void prefetch_maps() const {
    UNROLL for (int i = 0; i < (OPERAND == A ? 1 : B_MAPS); ++i) {
      tma::prefetch_map(OPERAND == A ? args.a : args.b[i]);
      if (K_MAJOR && trims) tma::prefetch_map(args.edges[OPERAND + i]);
    }
  }

  // Calls `visit(map, offset, coordinates)` for each TMA box of the stage that starts at element `k`.
  // A box is 128 bytes wide, so an operand whose rows run along M or N takes several.
  template <class Visit> INLINE void for_each_box(const Tile& tile, int k, Visit visit, int later_maps = 0) const {
    const int first = OPERAND == A ? tile.row : tile.col, batch = OPERAND == A ? tile.a_batch : tile.b_batch;
    const int count = lines(tile);
    UNROLL for (int i = 0; i < TILES * PLANES; ++i) {
      const int index = later_maps + (OPERAND == A && i % TILES == 0 ? 0 : 1 + tile.map + i % TILES);
      const TensorMap& whole = index == 0 ? args.a : args.b[index - 1];
      const int z = batch * PLANES + i / TILES, offset = i * (plane_bytes / TILES);
      if constexpr (K_MAJOR) {
        if (count > 0) visit(count < full_lines ? args.edges[index] : whole, offset, int3{k, first, z});
      } else {
        UNROLL for (int line = 0; line < (OPERAND == A ? TILE_M : MAX_WIDTH); line += BLOCK_K)
          if (line < count) visit(whole, offset + line * ROW_BYTES, int3{first + line, k, z});
      }
    }
  }
};
