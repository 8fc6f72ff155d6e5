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

INLINE void write_part(const Schedule& s, const Acc (&sums)[SUMS], Spot tile, Acc* part) {
  UNROLL for (int half = 0; half < 4; half += 2) {
    if (tile.row + row_of_sum(half) >= s.m) continue;
    Acc* row = part + row_of_sum(half) * part_pitch(s);
    UNROLL for (int i = half; i < SUMS; i += 4)
      if (i / 4 * 8 < MIN_WIDTH || i / 4 * 8 < s.width) *(Pair<Acc>*)(row + col_of_sum(i)) = {sums[i], sums[i + 1]};
  }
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
          if (first + i < splits)
            parts[i] = *(const Quad*)(part_of(first + i) + row * part_pitch(s) + side * tile_n + col);
        UNROLL for (int i = 0; i < 4 * BURST; ++i) sums[4 * side + i % 4] += parts[i / 4].sums[i % 4];
      }
    }

    restore(args, sums, spot);
    union alignas(4 * sizeof(Out)) Result {
      Word words[2 * PAIR_WORDS];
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

// The stages make way for this block's part, as one slab of rows for each owner, and after it the
// slabs that the other blocks send.
INLINE void add_in_cluster(const Arguments& args, const Acc (&sums)[SUMS], Spot tile) {
  const Schedule& s = args.schedule;
  const int splits = __clusterDim().z, me = __clusterRelativeBlockIdx().z;
  const auto rows_of = [&](int owner) { return min(s.owned_rows, min(TILE_M, s.m - tile.row) - owner * s.owned_rows); };
  const auto slab = [&](int owner, int sender) {
    const int place = sender == owner ? owner : splits + sender - (sender > owner);
    return (Acc*)shared + place * s.owned_rows * part_pitch(s);
  };
  const u32 landed = parts_landed(s), row_bytes = part_pitch(s) * sizeof(Acc);

  cluster::meet();  // every warpgroup of every block is done with its stages
  write_part(s, sums, tile, (Acc*)shared);
  tma::publish_shared();
  sync_threads<Meeting::CONSUMERS, CONSUMERS>();
  if (const int owner = threadIdx.x; owner == me) {
    mbarrier::arrive_expecting(landed, (splits - 1) * max(0, rows_of(me)) * row_bytes);
  } else if (owner < splits && rows_of(owner) > 0) {
    const u32 rank = __clusterRelativeBlockRank() + (owner - me) * peer_count();
    tma::copy_to_block(cluster::map(shared_address(slab(owner, me)), rank), shared_address(slab(owner, owner)),
                       rows_of(owner) * row_bytes, cluster::map(landed, rank));
  }
  mbarrier::wait(landed, 0);

  cluster::arrive();
  const Spot first = {tile.batch, tile.row + me * s.owned_rows, tile.col};
  add_parts<2>(args, first, rows_of(me), splits, [&](int sender) { return slab(me, sender); }, threadIdx.x, CONSUMERS);
  cluster::wait();  // a block's shared memory must outlive the copies from it
}
