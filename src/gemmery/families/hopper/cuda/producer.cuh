// Filling the pipeline with TMA. Each operand has a thread of its own, since a small tile is
// multiplied in less time than one thread needs to ask for both.
#pragma once
#include "scheduler.cuh"

// `Loader` says what a stage holds of the operand, as the one in loader.cuh does.
template <int OPERAND, class Loader> struct Producer {
  static constexpr int WARPS = 1;  // a specialisation for B may take every warp that A leaves
  static constexpr int ARRIVALS = 1;  // on each stage's full barrier

  const Arguments& args;
  const Loader loader{args};
  const u64 policy = l2::policy(args.load.evict_first[OPERAND]);
  // The blocks that need the same tile of this operand take turns to multicast it to all of them.
  const u32 sharers = OPERAND == A ? __clusterDim().y : __clusterDim().x;
  const u32 place = OPERAND == A ? __clusterRelativeBlockIdx().y : __clusterRelativeBlockIdx().x;

  INLINE u16 multicast_mask() const {
    const u32 step = OPERAND == A ? __clusterDim().x : 1, first = __clusterRelativeBlockRank() - place * step;
    u16 ranks = 0;
    ROLLED for (u32 i = 0; i < sharers; ++i) ranks |= 1 << (first + i * step);
    return ranks;
  }

  // Prefetches the first tile's stages into L2, from stage `from` on and while `wanted(stage)`.
  // L2 is coherent, so that is safe even while the previous kernel still writes this operand.
  // The blocks that need the same lines divide the stages among them. Their number is a power of two.
  // With `prefetch_gaps`, every other run of stages is left out: those keep DRAM busy while the
  // prefetched ones are read from L2.
  template <class While> INLINE void prefetch(const Tile& tile, int from, While wanted) const {
    constexpr int RUN = 4;
    const LoadParams& p = args.load;
    const int turns = p.prefetchers[OPERAND], mine = OPERAND == A ? tile.position.y : tile.position.x;
    const int first = from + ((mine - from) & (turns - 1)), end = min(tile.k_blocks, p.prefetch_stages);
    ROLLED for (int i = first; i < end && wanted(i); i += turns)
      loader.for_each_box(tile, tile.k + (i + (i / RUN) * RUN * p.prefetch_gaps) * BLOCK_K,
                          [&](const TensorMap& map, int, int3 at) { tma::prefetch(map, at, policy); });
  }

  template <bool MULTICAST> INLINE void load_tiles(Scheduler& scheduler, Tile tile) const {
    const u16 mask = MULTICAST ? multicast_mask() : 0;
    Pipeline pipeline(args.pipeline, loader.offset_bytes());
    u32 stages_to_skip = place;
    const auto load_tile = [&](const Loader& loader) {
      const int end = tile.k + tile.k_blocks * BLOCK_K;
      const int look_ahead_at = max(tile.k, end - args.load.lead_stages * BLOCK_K);
      ROLLED for (int k = tile.k; k < end; k += BLOCK_K, pipeline.advance()) {
        // The next kernel starts a little before this one ends, so that its prefetches fill the gap.
        if (OPERAND == A && k == look_ahead_at && !scheduler.look_ahead()) launch_dependents();
        pipeline.wait_until_empty();
        if (!MULTICAST || stages_to_skip == 0)
          loader.for_each_box(tile, k, [&](const TensorMap& map, int offset, int3 at) {
            if constexpr (MULTICAST) tma::multicast(pipeline.data + offset, map, at, pipeline.full, policy, mask);
            else tma::load(pipeline.data + offset, map, at, pipeline.full, policy);
          });
        mbarrier::arrive_expect_tx(pipeline.full, loader.size_bytes(tile));
        stages_to_skip = (stages_to_skip ? stages_to_skip : sharers) - 1;
      }
    };
    // Whole tiles get a loop of their own, which is shorter. For narrow ones it sets the pace.
    Loader whole = loader;
    whole.trims = false;
    wait_for_previous_kernel();

    do {
      if constexpr (OPERAND == A) scheduler.claim_next();
      if (loader.on_edge(tile)) load_tile(loader);
      else load_tile(whole);
    } while (scheduler.next_tile(tile));

    if constexpr (OPERAND == B) {
      const u32 block = (blockIdx.x * gridDim.y + blockIdx.y) * gridDim.z + blockIdx.z;
      args.next_weights.run(block, gridDim.x * gridDim.y * gridDim.z);
    }

    // Peers still arrive on this block's barriers, which must outlive their last arrival.
    if constexpr (MULTICAST)
      ROLLED for (int i = 0; i < args.pipeline.stages; ++i, pipeline.advance()) pipeline.wait_until_empty();
  }

  // For a whole warp.
  INLINE void run(const TileOrder::Params& order) const {
    constexpr int EARLY = 2;  // stages that can be prefetched while the consumers set up the barriers
    if (elect_one()) {
      loader.prefetch_maps();
      if (OPERAND == A && !SPLIT_K && args.store.vectorized)
        UNROLL for (const TensorMap& map : args.out) tma::prefetch_map(map);
    }
    if constexpr (TileOrder::READS_MEMORY) wait_for_previous_kernel();
    Scheduler scheduler(args, order);
    Tile tile;
    const bool has_work = scheduler.next_tile(tile);
    if (has_work && elect_one()) prefetch(tile, 0, [](int i) { return i < EARLY; });
    wait_for_barriers(args);
    if (!has_work || !elect_one()) return;
    // Once loads may start, a prefetch would only hold them up.
    prefetch(tile, EARLY, [&](int) { return !mbarrier::test_wait(previous_kernel_ended(args.pipeline), 0); });
    if (sharers > 1) load_tiles<true>(scheduler, tile);
    else load_tiles<false>(scheduler, tile);
  }
};
