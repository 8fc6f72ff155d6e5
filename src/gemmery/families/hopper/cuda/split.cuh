// Split K: each block sums its own part, and the parts of a tile are then added in a fixed order.
//
// A part is a row-major tile of accumulators. The blocks of one cluster each own some of the
// rows, and send one another those. Deeper splits leave parts in the workspace, for a second kernel.
#pragma once
#include "epilogue.cuh"
#include "ring.cuh"

struct alignas(16) Quad {
  Acc sums[4];
};

// An odd multiple of 8, which spreads the rows that a warp writes over all banks.
INLINE int part_pitch(const Schedule& s) { return s.width | 8; }
INLINE int part_size(const Schedule& s) { return min(TILE_M, s.m) * part_pitch(s); }

INLINE Acc* part_in_workspace(const Arguments& args, int block, int split, int splits) {
  return args.scratch<Acc>(args.schedule.partials_at) + (block * splits + split) * part_size(args.schedule);
}

// Calls `put(row)(col, x, y)` for each pair of this thread's sums whose row exists.
template <class Put> INLINE void for_each_pair(const Schedule& s, const Acc (&sums)[SUMS], Spot tile, Put put) {
  UNROLL for (int half = 0; half < 4; half += 2) {
    if (tile.row + row_of_sum(half) >= s.m) continue;
    const auto put_in_row = put(row_of_sum(half));
    UNROLL for (int i = half; i < SUMS; i += 4)
      if (i / 4 * 8 < MIN_WIDTH || i / 4 * 8 < s.width) put_in_row(col_of_sum(i), sums[i], sums[i + 1]);
  }
}

INLINE void write_part(const Arguments& args, const Acc (&sums)[SUMS], Spot tile) {
  Acc* part = part_in_workspace(args, blockIdx.x * gridDim.y + blockIdx.y, blockIdx.z, gridDim.z);
  for_each_pair(args.schedule, sums, tile, [&](int row) {
    Acc* to = part + row * part_pitch(args.schedule);
    return [to](int col, Acc x, Acc y) { store_global((Pair<Acc>*)(to + col), {x, y}); };
  });
}

// Adds up and finishes `rows` rows from `tile` on, four columns to a thread, as worker `worker` of
// `workers`. The loads of BURST parts are in flight together.
template <int BURST, class PartOf>
INLINE void add_parts(const Arguments& args, Spot tile, int rows, int splits, PartOf part_of, u32 worker, u32 workers) {
  const Schedule& s = args.schedule;
  const int tile_n = s.width / SIDES;
  ROLLED for (int quad = worker; quad < rows * (int)s.row_quads.value; quad += workers) {
    int quad_in_row = quad;
    const int row = s.row_quads.split(quad_in_row), col = 4 * quad_in_row;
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
  const Schedule& s = args.schedule;
  const int splits = __clusterDim().z, me = __clusterRelativeBlockIdx().z, share = s.owned_rows.value;
  const int rows = min(share, min(TILE_M, s.m - tile.row) - me * share), slab = share * part_pitch(s);
  const u32 landed = barrier_address(s, 2 * s.stages);
  if (threadIdx.x == 0 && rows > 0) mbarrier::arrive_expecting(landed, splits * rows * s.width * sizeof(Acc));

  cluster::meet();  // the rows land in the stages, so every block must be done with its own
  for_each_pair(s, sums, tile, [&](int row) {
    const u32 owner = __clusterRelativeBlockRank() + (s.owned_rows.split(row) - me) * peer_count();
    const u32 to = cluster::map(shared_address((Acc*)shared + me * slab + row * part_pitch(s)), owner);
    return [to, barrier = cluster::map(landed, owner)](int col, Acc x, Acc y) {
      cluster::send(to + col * sizeof(Acc), x, y, barrier);
    };
  });

  if (rows <= 0) return;
  mbarrier::wait_for_cluster(landed, 0);
  const auto part_of = [&](int split) { return (const Acc*)shared + split * slab; };
  add_parts<2>(args, {tile.batch, tile.row + me * share, tile.col}, rows, splits, part_of, threadIdx.x, CONSUMERS);
}
