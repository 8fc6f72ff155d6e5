// A ring of stages in shared memory, which producers fill and consumers drain.
#pragma once
#include "arguments.cuh"

// Shared memory holds the stages, then each consumer warp's output staging, then two barriers a stage.
extern __shared__ __align__(1024) char shared[];

// Where TMA puts a byte of a row. Eight rows of one column then lie in eight different banks.
INLINE u32 swizzled(u32 row, u32 byte) { return row * ROW_BYTES + (byte ^ row % 8 * 16); }

// Blocks of a cluster that share factors: those with the same part of K.
INLINE u32 peer_count() { return __clusterDim().x * __clusterDim().y; }
INLINE u32 first_peer() { return __clusterRelativeBlockIdx().z * peer_count(); }

INLINE u32 barrier_address(const Schedule& s, int index) { return shared_address(shared) + s.barriers_at + 8 * index; }

// After the stages' barriers come two more: for the parts of a split K, and for the previous kernel's end.
INLINE u32 parts_landed(const Schedule& s) { return barrier_address(s, 2 * s.stages); }
INLINE u32 previous_ended(const Schedule& s) { return barrier_address(s, 2 * s.stages + 1); }

// A stage is full once both factors have landed. It is empty once every warpgroup of every peer has
// read it, since any of those blocks may be the next to write here.
// A warp sets up its barriers one after another, however many lanes ask, so the warps share the job.
INLINE void init_barriers(const Schedule& s, int warp) {
  const int readers = ELEMENT_BYTES == 8 ? CONSUMERS : WARPGROUPS * peer_count();  // float64: each thread
  if (!elect_one()) return;
  ROLLED for (int stage = warp; stage <= s.stages; stage += CONSUMERS / 32) {
    mbarrier::init(barrier_address(s, 2 * stage), stage < s.stages ? 2 : 1);
    mbarrier::init(barrier_address(s, 2 * stage + 1), stage < s.stages ? readers : 1);
  }
  mbarrier::publish_inits();
}

// Every thread of the block calls this once, before it uses a barrier of its own or of a peer.
INLINE void wait_for_barriers() {
  __syncwarp();
  sync_threads<Meeting::BLOCK, THREADS>();
  if (peer_count() > 1) cluster::meet();
}

// For all consumers. A producer cannot ask whether the previous kernel has ended, so they tell it.
INLINE void wait_for_turn(const Schedule& s) {
  wait_for_previous_kernel();
  if (threadIdx.x == 0) mbarrier::arrive(previous_ended(s));
}

// A position in the ring. It only ever adds to its addresses, which keeps the loops around it short.
struct Ring {
  const Schedule& s;
  u32 full, data;
  int stages_left;
  u32 lap = 0;

  INLINE Ring(const Schedule& s, u32 offset)
      : s(s), full(barrier_address(s, 0)), data(shared_address(shared) + offset), stages_left(s.stages) {}

  INLINE u32 empty() const { return full + 8; }

  INLINE void advance() {
    full += 16, data += s.stage_bytes;
    if (--stages_left == 0) {
      full -= 16 * s.stages, data -= s.stage_bytes * s.stages;
      stages_left = s.stages, lap ^= 1;
    }
  }
};
