// Split K: each block sums its own part, and the parts of a tile are then added in a fixed order.
//
// A part is a row-major tile of accumulators. The blocks of one cluster leave theirs in shared
// memory and read each other's. Deeper splits leave them in the workspace, for a second kernel.
#pragma once
#include "epilogue.cuh"
#include "pipeline.cuh"

struct alignas(16) Quad {
  Acc sums[4];
};

// An odd multiple of 8, which spreads the rows that a warp writes over all banks.
INLINE int part_pitch(const Schedule& s) { return s.width | 8; }
INLINE int part_size(const Schedule& s) { return min(TILE_M, s.m) * part_pitch(s); }

INLINE Acc* part_in_workspace(const Arguments& args, int block, int split, int splits) {
  return args.scratch<Acc>(args.schedule.partials_at) + (block * splits + split) * part_size(args.schedule);
}

INLINE void write_part(const Schedule& s, const Acc (&sums)[SUMS], Spot tile, Acc* part) {
  UNROLL for (int i = 0; i < SUMS; i += 2)
    if (i / 4 * 8 < s.width && tile.row + row_of_sum(i) < s.m)
      *(Pair<Acc>*)(part + row_of_sum(i) * part_pitch(s) + col_of_sum(i)) = {sums[i], sums[i + 1]};
}

// Adds up and finishes a tile, four columns to a thread, as worker `worker` of `workers`. The loads
// of BURST parts are in flight together.
template <int BURST, class PartOf>
INLINE void add_parts(const Arguments& args, Spot tile, int splits, PartOf part_of, int worker, int workers) {
  const Schedule& s = args.schedule;
  const int tile_n = s.width / SIDES, quads_per_row = tile_n / 4;
  ROLLED for (int quad = worker; quad < min(TILE_M, s.m - tile.row) * quads_per_row; quad += workers) {
    const int row = quad / quads_per_row, col = quad % quads_per_row * 4;
    const auto spot = [&](int i) { return Spot{tile.batch, tile.row + row, tile.col + col + i % 4}; };
    const int count = s.n - spot(0).col;
    if (count <= 0) continue;

    Acc sums[4 * SIDES] = {};
    UNROLL for (int side = 0; side < SIDES; ++side) {
      ROLLED for (int first = 0; first < splits; first += BURST) {
        Quad parts[BURST] = {};
        UNROLL for (int i = 0; i < BURST; ++i)
          if (first + i < splits) parts[i] = *(const Quad*)(part_of(first + i) + row * part_pitch(s) + side * tile_n + col);
        UNROLL for (int i = 0; i < 4 * BURST; ++i) sums[4 * side + i % 4] += parts[i / 4].sums[i % 4];
      }
    }

    restore(args, sums, spot);
    union alignas(4 * sizeof(Out)) Result {
      u32 words[2 * PAIR_WORDS];
      Out elements[4];
    } result;
    UNROLL for (int i = 0; i < 4; i += 2)
      finish_pair(args, spot(i), sums + i, sums + 4 * (SIDES - 1) + i, result.words + i / 2 * PAIR_WORDS);
    Out* to = args.address<Out>(OUT, tile.batch, spot(0).row, spot(0).col);
    if (s.vector_stores && count >= 4) {
      store_global((Result*)to, result);
    } else {
      UNROLL for (int i = 0; i < 4; ++i)
        if (i < count) store_global(to + i * args.strides[OUT].col, result.elements[i]);
    }
  }
}

INLINE void add_in_cluster(const Arguments& args, const Acc (&sums)[SUMS], Spot tile) {
  const u32 splits = __clusterDim().z, rank = __clusterRelativeBlockRank() - first_peer();
  sync_threads<CONSUMERS>();  // the part overwrites stages that another warpgroup may be reading
  write_part(args.schedule, sums, tile, (Acc*)shared);
  cluster::sync();
  const auto part_of = [&](int split) { return cluster::map((Acc*)shared, rank + split * peer_count()); };
  const int worker = (threadIdx.x / 32 * splits + __clusterRelativeBlockIdx().z) * 32 + threadIdx.x % 32;
  add_parts<4>(args, tile, splits, part_of, worker, splits * CONSUMERS);
  cluster::meet();  // a block's shared memory must outlive the others' reads
}
