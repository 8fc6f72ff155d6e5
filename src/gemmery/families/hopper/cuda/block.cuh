// A block's warps and their roles: two load, and one to three warpgroups multiply.
#pragma once
#include "producer.cuh"

// Runs `consume(warp)` in each of the first CONSUMERS threads. It must call `wait_for_turn`.
//
// A block that has an SM to itself starts only when its predecessor has left, so all of this is on
// the critical path: the producers get ready while the consumers set up the barriers.
template <class Consume> INLINE void run_block(const Arguments& args, Consume consume) {
  const int warp = warp_uniform(threadIdx.x / 32);
  if (warp >= CONSUMERS / 32) {
    if constexpr (CONSUMER_REGISTERS > 0) shrink_registers<PRODUCER_REGISTERS>();
    if (warp == CONSUMERS / 32) Producer<A>{args}.run();
    else if (warp == CONSUMERS / 32 + 1) Producer<B>{args}.run();
    else wait_for_barriers();
  } else {
    init_barriers(args.schedule, warp);
    wait_for_barriers();
    if constexpr (CONSUMER_REGISTERS > 0) grow_registers<CONSUMER_REGISTERS>();
    consume(warp);
  }
}
