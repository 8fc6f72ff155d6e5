// A block's warps and their roles: two load, and one to three warpgroups multiply.
#pragma once
#include "producer.cuh"

// Runs `consume(warp)` in each of the first CONSUMERS threads. It must wait for the previous kernel.
template <class Consume> INLINE void run_block(const Arguments& args, Consume consume) {
  const int warp = warp_uniform(threadIdx.x / 32);
  init_barriers(args.schedule);
  if (threadIdx.x == CONSUMERS) {
    tma::prefetch_map(args.a);
    UNROLL for (const TensorMap& map : args.b) tma::prefetch_map(map);
    if (!SPLIT_K && args.schedule.vector_stores) tma::prefetch_map(args.out);
  }
  __syncthreads();
  if (peer_count() > 1) cluster::meet();

  if (warp >= CONSUMERS / 32) {
    if constexpr (CONSUMER_REGISTERS > 0) shrink_registers<PRODUCER_REGISTERS>();
    if (warp == CONSUMERS / 32 && elect_one()) Producer<A>{args}.run();
    if (warp == CONSUMERS / 32 + 1 && elect_one()) Producer<B>{args}.run();
  } else {
    if constexpr (CONSUMER_REGISTERS > 0) grow_registers<CONSUMER_REGISTERS>();
    consume(warp);
  }
}
