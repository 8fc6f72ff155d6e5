// A pipeline of stages in shared memory, which producers fill and consumers drain.
#pragma once
#include "arguments.cuh"

// Shared memory holds the stages, then each consumer warp's output staging, then the barriers.
extern __shared__ __align__(1024) char shared[];

// Where TMA puts a byte of a row. Eight rows of one column then lie in eight different banks.
INLINE u32 swizzled(u32 row, u32 byte) { return row * ROW_BYTES + (byte ^ ((row % 8) * 16)); }

// Peers are the blocks of a cluster that share loads: those with the same K range.
INLINE u32 peer_count() { return __clusterDim().x * __clusterDim().y; }
INLINE u32 first_peer() { return __clusterRelativeBlockIdx().z * peer_count(); }

// Each stage has a full and an empty barrier. After those come two more, and then two words for the scheduler.
INLINE u32 barrier_address(const PipelineParams& p, int index) {
  return shared_address(shared) + p.barriers_at + 8 * index;
}

INLINE u32 partials_landed(const PipelineParams& p) { return barrier_address(p, 2 * p.stages); }
INLINE u32 previous_kernel_ended(const PipelineParams& p) { return barrier_address(p, 2 * p.stages + 1); }
INLINE u32 scheduler_slots(const PipelineParams& p) { return barrier_address(p, 2 * p.stages + 2); }

// For all consumer warps, which share the job because a warp initialises barriers one at a time.
// A stage is full once `writers` have arrived and their bytes have landed, and empty once `readers` have released it.
INLINE void init_barriers(const PipelineParams& p, int warp, int writers, int readers) {
  if (!elect_one()) return;
  ROLLED for (int stage = warp; stage <= p.stages; stage += CONSUMERS / 32) {
    mbarrier::init(barrier_address(p, 2 * stage), stage < p.stages ? writers : 1);
    mbarrier::init(barrier_address(p, 2 * stage + 1), stage < p.stages ? readers : 1);
  }
  if (!SPLIT_K && warp == 0) *(u64*)__cvta_shared_to_generic(scheduler_slots(p)) = 0;
  mbarrier::fence_inits();
}

// Every thread of the block calls this once, before it uses a barrier of its own or of a peer.
INLINE void wait_for_barriers(const Arguments& args) {
  __syncwarp();
  sync_threads<NamedBarrier::BLOCK, THREADS>();
  if (peer_count() > 1) cluster::sync();
  // Split K waits for this only when it sends. A producer's exit would count as its arrival, but memcheck holds
  // each thread here until all have come, and a producer cannot exit before the consumers have run.
  if (SPLIT_K && args.split.inbox_at) cluster::arrive();
}

// A thread's current stage. Advancing only adds to addresses, which keeps the loops around it short.
struct Pipeline {
  const PipelineParams& params;
  u32 full, data;
  int stages_left;
  u32 phase = 0;

  // `data` lies `offset` bytes into the stage.
  INLINE Pipeline(const PipelineParams& p, u32 offset)
      : params(p), full(barrier_address(p, 0)), data(shared_address(shared) + offset), stages_left(p.stages) {}

  INLINE u32 empty() const { return full + 8; }
  INLINE void wait_until_full() const { mbarrier::wait(full, phase); }
  INLINE void wait_until_empty() const { mbarrier::wait(empty(), phase ^ 1); }

  INLINE void advance() {
    full += 16, data += params.stage_bytes;
    if (--stages_left == 0) {
      full -= 16 * params.stages, data -= params.stage_bytes * params.stages;
      stages_left = params.stages, phase ^= 1;
    }
  }
};
