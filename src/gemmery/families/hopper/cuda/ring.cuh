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

// A stage is full once both factors have landed. It is empty once every warpgroup of every peer has
// read it, since any of those blocks may be the next to write here.
INLINE void init_barriers(const Schedule& s) {
  const int index = threadIdx.x;
  const int readers = ELEMENT_BYTES == 8 ? CONSUMERS : WARPGROUPS * peer_count();  // float64: each thread
  if (index <= 2 * s.stages) {  // one more, for the parts of a split K
    mbarrier::init(barrier_address(s, index), index == 2 * s.stages ? 1 : index % 2 ? readers : 2);
    mbarrier::publish_inits();
  }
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
