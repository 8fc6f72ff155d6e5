// The Hopper product: persistent blocks in which two threads load and one to three warpgroups multiply.
#include "consumer.cuh"
#include "outbox.cuh"
#include "producer.cuh"
#include "split.cuh"

// Without split K: tile after tile, each one's output leaving while the next is summed.
INLINE void consume_tiles(const Arguments& args, Consumer& consumer, int warp) {
  const Schedule& s = args.schedule;
  const int between_chunks = s.k_blocks >= 2 * Outbox::CHUNKS ? 2 : 1;
  Outbox outbox(args);
  Acc sums[SUMS] = {};
  bool sending = false;
  ROLLED for (int index = __clusterIdx().x; index < s.tiles; index += __clusterGridDimInClusters().x) {
    prefetch_addends(args, locate(s, index));
    if constexpr (!HOLD_OUTPUT || PROMOTE)  // also tells the compiler that the old sums are dead
      UNROLL for (Acc& sum : sums) sum = 0;
    int done = 0;
    ROLLED for (int chunk = 0; done < s.k_blocks; ++chunk) {
      const bool interleaved = HOLD_OUTPUT && sending && chunk < Outbox::CHUNKS;
      const int count = interleaved ? min(between_chunks, s.k_blocks - done) : s.k_blocks - done;
      consumer.multiply(sums, count, done > 0);
      done += count;
      if constexpr (HOLD_OUTPUT)
        if (outbox.pending()) outbox.send_chunk(warp);
    }
    if constexpr (HOLD_OUTPUT) outbox.flush(warp);
    outbox.fill(sums, locate(s, index), warp);
    if constexpr (!HOLD_OUTPUT) outbox.flush(warp);
    sending = true;
  }
  if constexpr (HOLD_OUTPUT) outbox.flush(warp);
  tma::wait_for_stores<0>();
}

// With split K: one part of one tile.
INLINE void consume_part(const Arguments& args, Consumer& consumer) {
  const Schedule& s = args.schedule;
  const Spot tile = locate(s, __clusterIdx().x);
  Acc sums[SUMS] = {};
  consumer.multiply(sums, Depth(s).count, true);
  if (__clusterDim().z > 1) add_in_cluster(args, sums, tile);
  else write_part(args, sums, tile);
}

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT_BLOCKS)
gemm(const __grid_constant__ Arguments args) {
  const Schedule& s = args.schedule;
  const int warp = warp_uniform(threadIdx.x / 32);
  init_barriers(s);
  if (threadIdx.x == CONSUMERS) {
    tma::prefetch_map(args.a);
    UNROLL for (const TensorMap& map : args.b) tma::prefetch_map(map);
    if (s.tma_stores) tma::prefetch_map(args.out);
  }
  __syncthreads();
  if (peer_count() > 1) cluster::meet();

  if (warp >= CONSUMERS / 32) {
    if constexpr (CONSUMER_REGISTERS > 0) shrink_registers<PRODUCER_REGISTERS>();
    if (warp == CONSUMERS / 32 && elect_one()) Producer<A>{args}.run();
    if (warp == CONSUMERS / 32 + 1 && elect_one()) Producer<B>{args}.run();
  } else {
    if constexpr (CONSUMER_REGISTERS > 0) grow_registers<CONSUMER_REGISTERS>();
    Consumer consumer(s, warp / 4);
    wait_for_previous_kernel();
    if constexpr (SPLIT_K) consume_part(args, consumer);
    else consume_tiles(args, consumer, warp);
  }
}

#if SPLIT_K
// Finishes a product whose parts lie in the workspace. The grid's x axis runs over the blocks that
// made one part each; `shape` was their clusters' and `splits` their grid's depth.
extern "C" __global__ void __launch_bounds__(128, 4)
add_workspace_parts(const __grid_constant__ Arguments args, dim3 shape, int splits) {
  const u32 x = blockIdx.x / shape.y;
  const Spot tile = locate(args.schedule, x / shape.x, shape, {x % shape.x, blockIdx.x % shape.y});
  const auto part_of = [&](int split) { return part_in_workspace(args, blockIdx.x, split, splits); };
  admit_next_kernel();
  wait_for_previous_kernel();
  add_parts<16>(args, tile, min(TILE_M, args.schedule.m - tile.row), splits, part_of, blockIdx.y * 128 + threadIdx.x, gridDim.y * 128);
}
#endif
