// Filling the ring with TMA. Each factor has a thread of its own, since a small tile is multiplied in
// less time than one thread needs to ask for both.
#pragma once
#include "ring.cuh"

template <int FACTOR> struct Producer {
  static constexpr bool K_MAJOR = FACTOR == A ? A_K_MAJOR : B_K_MAJOR;
  static constexpr int MAPS = FACTOR == A ? 1 : SIDES;  // a gated product's weights lie side by side

  const Arguments& args;
  const Schedule& s = args.schedule;
  const int plane_bytes = FACTOR == A ? s.a_bytes : s.b_bytes;
  const u64 policy = l2::policy(FACTOR == A ? s.stream_a : s.stream_b);
  const Depth depth{s};
  // The blocks that need the same tile of this factor take turns to load it for all of them.
  const u32 sharers = FACTOR == A ? __clusterDim().y : __clusterDim().x;
  const u32 place = FACTOR == A ? __clusterRelativeBlockIdx().y : __clusterRelativeBlockIdx().x;

  INLINE u16 sharer_ranks() const {
    const u32 step = FACTOR == A ? __clusterDim().x : 1, first = __clusterRelativeBlockRank() - place * step;
    u16 ranks = 0;
    ROLLED for (u32 i = 0; i < sharers; ++i) ranks |= 1 << (first + i * step);
    return ranks;
  }

  // Calls `visit(map, offset, coordinates)` for each TMA box of one stage. A box is 128 bytes wide,
  // so a factor whose rows run along M or N takes several.
  template <class Visit> INLINE void for_each_box(Spot tile, int k_block, Visit visit) const {
    const int k = k_block * BLOCK_K, first = FACTOR == A ? tile.row : tile.col;
    const int batch = tile.batch * (FACTOR == A ? s.a_batch_step : s.b_batch_step);
    UNROLL for (int i = 0; i < MAPS * PLANES; ++i) {
      const TensorMap& map = FACTOR == A ? args.a : args.b[i % MAPS];
      const int z = batch * PLANES + i / MAPS, offset = i * (plane_bytes / MAPS);
      if constexpr (K_MAJOR) {
        visit(map, offset, int3{k, first, z});
      } else {
        UNROLL for (int line = 0; line < (FACTOR == A ? TILE_M : MAX_WIDTH); line += BLOCK_K)
          if (line == 0 || line * ROW_BYTES < plane_bytes)
            visit(map, offset + line * ROW_BYTES, int3{first + line, k, z});
      }
    }
  }

  // L2 is coherent, so it may be warmed while the previous kernel still writes this very factor.
  // The blocks that need the same lines take turns. Their number is a power of two.
  // Runs of stages may alternate with gaps as long, which keep DRAM busy while the runs move on from L2.
  template <class While> INLINE void prefetch(Spot cell, int from, While wanted) const {
    constexpr int RUN = 4;
    const int turns = s.prefetchers[FACTOR], mine = FACTOR == A ? cell.col : cell.row;
    const int first = from + (mine - from & turns - 1), end = min(depth.count, s.prefetch_blocks);
    ROLLED for (int i = first; i < end && wanted(i); i += turns)
      for_each_box(corner(s, cell), depth.first + i + i / RUN * RUN * s.prefetch_gaps,
                   [&](const TensorMap& map, int, int3 at) { tma::prefetch(map, at, policy); });
  }

  template <bool SHARED> INLINE void load_tiles(Spot tile) const {
    const u16 ranks = SHARED ? sharer_ranks() : 0;
    Ring ring(s, FACTOR == A ? 0 : PLANES * s.a_bytes);
    u32 turns_to_wait = place;
    int index = __clusterIdx().x;
    wait_for_previous_kernel();

    for (;; tile = locate(s, index)) {
      index += __clusterGridDimInClusters().x;
      // The next kernel starts a little before this one ends, so that its prefetches fill the gap.
      const int end = depth.first + depth.count;
      const int admit_at = index < s.tiles ? -1 : max(depth.first, end - s.lead_blocks);
      ROLLED for (int k = depth.first; k < end; ++k, ring.advance()) {
        if (FACTOR == A && k == admit_at) admit_next_kernel();
        mbarrier::wait(ring.empty(), ring.lap ^ 1);
        if (!SHARED || turns_to_wait == 0)
          for_each_box(tile, k, [&](const TensorMap& map, int offset, int3 at) {
            if constexpr (SHARED) tma::multicast(ring.data + offset, map, at, ring.full, policy, ranks);
            else tma::load(ring.data + offset, map, at, ring.full, policy);
          });
        mbarrier::arrive_expecting(ring.full, PLANES * plane_bytes);
        turns_to_wait = (turns_to_wait ? turns_to_wait : sharers) - 1;
      }
      if (index >= s.tiles) break;
    }

    // Peers still arrive on this block's barriers, which must outlive their last arrival.
    if constexpr (SHARED)
      ROLLED for (int i = 0; i < s.stages; ++i, ring.advance()) mbarrier::wait(ring.empty(), ring.lap ^ 1);
  }

  // For a whole warp.
  INLINE void run() const {
    constexpr int EARLY = 2;  // stages that can be asked for in the time that the barriers take
    if (elect_one()) {
      UNROLL for (int i = 0; i < MAPS; ++i) tma::prefetch_map(FACTOR == A ? args.a : args.b[i]);
      if (FACTOR == A && !SPLIT_K && s.vector_stores) tma::prefetch_map(args.out);
    }
    const Spot cell = cell_of(s, __clusterIdx().x);
    if (elect_one()) prefetch(cell, 0, [](int i) { return i < EARLY; });
    wait_for_barriers();
    if (!elect_one()) return;
    // Once loads may start, a prefetch would only hold them up.
    prefetch(cell, EARLY, [&](int) { return !mbarrier::has_passed(previous_ended(s), 0); });
    if (sharers > 1) load_tiles<true>(corner(s, cell));
    else load_tiles<false>(corner(s, cell));
  }
};
