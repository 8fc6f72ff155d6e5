// Split K: each block sums its own K range, and a tile's partials are then added in a fixed order.
//
// A partial is a row-major tile of accumulators. The blocks of one cluster each own some of the
// rows, and send one another those. Deeper splits leave partials in the workspace, for a second kernel.
#pragma once
#include "pipeline.cuh"
#include EPILOGUE

struct alignas(16) Quad {
  Acc values[4];
};

// An odd multiple of 8, which spreads the rows that a warp writes over all banks.
INLINE int partial_pitch(const Arguments& args) { return args.width | 8; }

INLINE Acc* partial_in_workspace(const Arguments& args, int block, int split, int splits) {
  const int size = min(TILE_M, args.m) * partial_pitch(args);
  return (Acc*)args.workspace + (block * splits + split) * size;
}

// For each of this thread's rows that exists, calls `writer(row)`, and that with (col, x, y) for each pair.
template <class Writer>
INLINE void for_each_pair(const Arguments& args, const Acc (&acc)[ACCUMULATORS], const Tile& tile, Writer writer) {
  UNROLL for (int first = 0; first < 4; first += 2) {
    if (tile.row + accumulator_row(first) >= tile.m) continue;
    const auto write = writer(accumulator_row(first));
    UNROLL for (int i = first; i < ACCUMULATORS; i += 4)
      if ((i / 4) * 8 < MIN_WIDTH || (i / 4) * 8 < args.width) write(accumulator_col(i), acc[i], acc[i + 1]);
  }
}

INLINE void write_partial(const Arguments& args, const Acc (&acc)[ACCUMULATORS], const Tile& tile, Acc* partial) {
  for_each_pair(args, acc, tile, [&](int row) {
    return [to = partial + row * partial_pitch(args)](int col, Acc x, Acc y) { *(Pair<Acc>*)(to + col) = {x, y}; };
  });
}

// `reduce` for a transposed or symmetric output. A warp takes 16 rows of 32 columns at a time, so that its
// reads of the partials have no bank conflicts and its writes fill whole sectors.
template <class PartialOf>
INLINE void reduce_transposed(const Arguments& args, const Tile& tile, int first_row, int rows, int splits,
                              PartialOf partial_of, u32 worker, u32 workers) {
  const u32 lane = worker % 32, across = (args.width + 31) / 32;
  const int cols = min(args.width, tile.n - tile.col);
  ROLLED for (u32 piece = worker / 32; (int)(piece / across) * 16 < rows; piece += workers / 32) {
    const int row = (piece / across) * 16 + (lane / 8) * 4, col = (piece % across) * 32 + (lane % 8) * 4;
    if (row >= rows || col >= cols) continue;
    Acc acc[4][4 * B_TILES] = {};
    _Pragma("unroll 2") for (int split = 0; split < splits; ++split) {
      UNROLL for (int i = 0; i < 4; ++i) {
        const Quad quad = *(const Quad*)(partial_of(split) + min(row + i, rows - 1) * partial_pitch(args) + col);
        UNROLL for (int j = 0; j < 4; ++j) acc[i][j] += quad.values[j];
      }
    }
    Epilogue::store_square(args, tile, {tile.batch, tile.row + first_row + row, tile.col + col}, acc, rows - row);
  }
}

// Adds up and stores `rows` rows of the tile from `first_row` on, four columns to a thread, as
// worker `worker` of `workers`. The loads of BURST partials are in flight together.
template <int BURST, class PartialOf>
INLINE void reduce(const Arguments& args, const Tile& tile, int first_row, int rows, int splits, PartialOf partial_of,
                   u32 worker, u32 workers) {
  if constexpr (CAN_TRANSPOSE || MIRRORED)
    if (args.store.transposed || MIRRORED)
      return reduce_transposed(args, tile, first_row, rows, splits, partial_of, worker, workers);
  ROLLED for (int quad = worker; quad < rows * (int)args.split.row_quads.value; quad += workers) {
    int quad_in_row = quad;
    const int row = args.split.row_quads.divmod(quad_in_row), col = 4 * quad_in_row;
    if (tile.col + col >= tile.n) continue;

    Acc acc[4 * B_TILES] = {};
    UNROLL for (int b_tile = 0; b_tile < B_TILES; ++b_tile) {
      ROLLED for (int first = 0; first < splits; first += BURST) {
        Quad quads[BURST] = {};
        UNROLL for (int i = 0; i < BURST; ++i)
          if (first + i < splits)
            quads[i] = *(const Quad*)(partial_of(first + i) + row * partial_pitch(args) + b_tile * args.tile_n() + col);
        UNROLL for (int i = 0; i < 4 * BURST; ++i) acc[4 * b_tile + i % 4] += quads[i / 4].values[i % 4];
      }
    }
    Epilogue::store_quad(args, tile, {tile.batch, tile.row + first_row + row, tile.col + col}, acc);
  }
}

// The blocks of a cluster that split one tile's K. A slab is one sender's partial of one owner's rows.
struct ClusterReduction {
  const Arguments& args;
  const Tile& tile;
  const int splits = __clusterDim().z, me = __clusterRelativeBlockIdx().z;
  const int owned_rows = args.split.owned_rows.value;
  const u32 landed = partials_landed(args.pipeline);

  // Before the main loop.
  INLINE void prepare() const {
    if (args.split.inbox_at && threadIdx.x == 0)
      mbarrier::arrive_expect_tx(landed, splits * rows_of(me) * args.width * sizeof(Acc));
  }

  INLINE void finish(const Acc (&acc)[ACCUMULATORS]) const {
    const bool direct = args.split.inbox_at;
    if (direct) send_from_registers(acc);
    else send_through_stages(acc);
    mbarrier::wait(landed, 0);

    if (!direct) cluster::arrive();
    const auto slab_from = [&](int sender) { return direct ? inbox(sender) : slab_in_stages(me, sender); };
    reduce<2>(args, tile, me * owned_rows, rows_of(me), splits, slab_from, threadIdx.x, CONSUMERS);
    if (!direct) cluster::wait();  // a block's shared memory must outlive the copies from it
  }

  INLINE int rows_of(int owner) const {
    return max(0, min(owned_rows, min(TILE_M, tile.m - tile.row) - owner * owned_rows));
  }

  INLINE u32 rank_of(int owner) const { return __clusterRelativeBlockRank() + (owner - me) * peer_count(); }
  INLINE Acc* slab(int at, int index) const { return (Acc*)(shared + at) + index * owned_rows * partial_pitch(args); }
  INLINE Acc* inbox(int sender) const { return slab(args.split.inbox_at, sender); }

  // First a block's own partial, as one slab for each owner, and then the slabs that the others send.
  INLINE Acc* slab_in_stages(int owner, int sender) const {
    return slab(0, sender == owner ? owner : splits + sender - (sender > owner));
  }

  // Few rows have an inbox beside the stages, so no block waits for another before it sends.
  INLINE void send_from_registers(const Acc (&acc)[ACCUMULATORS]) const {
    cluster::wait();  // until the owners have set up their barriers
    for_each_pair(args, acc, tile, [&](int row) {
      const u32 rank = rank_of(args.split.owned_rows.divmod(row));
      const u32 to = cluster::map(shared_address(inbox(me) + row * partial_pitch(args)), rank);
      return [to, barrier = cluster::map(landed, rank)](int col, Acc x, Acc y) {
        cluster::store_async(to + col * sizeof(Acc), x, y, barrier);
      };
    });
  }

  // Many rows take the place of the stages, and go by one bulk copy to each owner.
  INLINE void send_through_stages(const Acc (&acc)[ACCUMULATORS]) const {
    const u32 row_bytes = partial_pitch(args) * sizeof(Acc);
    cluster::sync();  // every warpgroup of every block is done with its stages
    write_partial(args, acc, tile, (Acc*)shared);
    tma::fence_proxy();
    sync_threads<NamedBarrier::CONSUMERS, CONSUMERS>();
    if (const int owner = threadIdx.x; owner == me) {
      mbarrier::arrive_expect_tx(landed, (splits - 1) * rows_of(me) * row_bytes);
    } else if (owner < splits && rows_of(owner) > 0) {
      const u32 rank = rank_of(owner), from = shared_address(slab_in_stages(owner, owner));
      tma::copy_to_block(cluster::map(shared_address(slab_in_stages(owner, me)), rank), from,
                         rows_of(owner) * row_bytes, cluster::map(landed, rank));
    }
  }
};
