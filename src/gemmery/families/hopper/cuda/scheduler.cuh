// Hands a block its tiles. Each producer and consumer has a Scheduler, and all get the same sequence.
//
// The file that SCHEDULER names defines a `TileOrder`, which says what the tiles are:
//   Params                      the kernel's second parameter
//   TileOrder{args, params}
//   READS_MEMORY                whether it must wait for the previous kernel before it knows any tile
//   count()                     how many clusters of tiles there are
//   locate(index, place)        a block's Tile in one of them; each call has a greater index
#pragma once
#include "pipeline.cuh"
#include SCHEDULER

// Each counts the tiles that a launch has claimed. The last claim wraps it back to zero.
__device__ u32 tile_counters[TILE_COUNTERS];

// A cluster starts with the tile of its own index. Without a counter it then strides by the grid's size.
// With one it claims the next free tile, so that clusters which had to wait for an SM get fewer.
//
// The claim reaches the cluster through two slots in each block's shared memory, used in turn. The
// host gives a counter only to tiles with more stages than the pipeline, so by the time that a slot
// is written again, every warp of the cluster has worked on the tile that it named.
struct Scheduler {
  const Arguments& args;
  TileOrder order;
  int index = -1;
  u32 slot;  // where the index after this one appears

  INLINE Scheduler(const Arguments& args, const TileOrder::Params& params)
      : args(args), order{args, params}, slot(scheduler_slots(args.pipeline)) {}

  INLINE bool next_tile(Tile& tile) {
    const bool started = index >= 0;
    index = started ? following() : __clusterIdx().x;
    slot ^= 4;
    if ((started || TileOrder::READS_MEMORY) && index >= order.count()) return false;
    tile = order.locate(index, {});
    if constexpr (SPLIT_K) keep_own_k_range(tile);
    return true;
  }

  INLINE bool on_first_tile() const { return index == __clusterIdx().x; }

  // A's producer calls this as it starts a tile, and `look_ahead` later in it, when the answer has come.
  INLINE void claim_next() {
    if (claims()) ticket = atomicInc(tile_counters + args.counter, order.count() - 1);
  }

  // Whether another tile follows.
  INLINE bool look_ahead() {
    if (claims()) {
      const int claimed = __clusterGridDimInClusters().x + ticket;
      ROLLED for (u32 rank = 0; rank < peer_count(); ++rank) cluster::store_relaxed(cluster::map(slot, rank), claimed);
    }
    return following() < order.count();
  }

 private:
  u32 ticket = 0;

  INLINE bool claims() const { return !SPLIT_K && args.counter >= 0 && __clusterRelativeBlockRank() == 0; }

  INLINE int following() const {
    if constexpr (SPLIT_K) return 0x7fffffff;  // the grid has a cluster for each tile
    if (args.counter < 0) return index + __clusterGridDimInClusters().x;
    int claimed;
    do claimed = cluster::load_relaxed(slot);
    while (claimed <= index);  // indices only grow, so this is still the slot's old value
    return claimed;
  }

  // The grid's z axis splits K.
  static INLINE void keep_own_k_range(Tile& tile) {
    const u32 share = tile.k_blocks / gridDim.z, spare = tile.k_blocks % gridDim.z;
    tile.k += (blockIdx.z * share + min(blockIdx.z, spare)) * BLOCK_K;
    tile.k_blocks = share + (blockIdx.z < spare);
  }
};
