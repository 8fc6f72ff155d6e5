// Draining the ring with wgmma.
#pragma once
#include "ring.cuh"

// Calls `f.operator()<WIDTH>()` with the run-time `width` as a constant, which wgmma needs.
template <int LOW = MIN_WIDTH, int HIGH = MAX_WIDTH, class F> INLINE void with_width(int width, F f) {
  if constexpr (LOW == HIGH) {
    f.template operator()<LOW>();
  } else {
    constexpr int MIDDLE = LOW + (HIGH - LOW) / WIDTH_STEP / 2 * WIDTH_STEP;
    if (width <= MIDDLE) with_width<LOW, MIDDLE>(width, f);
    else with_width<MIDDLE + WIDTH_STEP, HIGH>(width, f);
  }
}

// One warpgroup's end of the ring. It multiplies its own 64 rows of A by the whole tile of B.
struct Consumer {
  Ring ring;
  u32 to_b, to_peer;
  bool reports;

  INLINE Consumer(const Schedule& s, int warpgroup) : ring(s, warpgroup * 64 * ROW_BYTES) {
    to_b = PLANES * s.a_bytes - warpgroup * 64 * ROW_BYTES;
    // The warpgroup's thread i tells peer i when a stage is empty.
    const u32 thread = threadIdx.x % 128;
    reports = thread < peer_count();
    to_peer = cluster::map(ring.full, first_peer() + (reports ? thread : 0)) - ring.full;
  }

  INLINE void release(u32 empty) const { mbarrier::arrive_in_cluster_if(reports, empty + to_peer); }

  // Starts sums (+)= A's plane `i` times B's plane `j`, for the current stage.
  template <int WIDTH> INLINE void start(Acc (&sums)[SUMS], int i, int j, bool keep) const {
    constexpr int A_STEP = A_K_MAJOR ? 32 : 16 * ROW_BYTES, B_STEP = B_K_MAJOR ? 32 : 16 * ROW_BYTES;
    const u32 a = (ring.data + i * ring.s.a_bytes) % (1 << 18) / 16;
    const u32 b = (ring.data + to_b + j * ring.s.b_bytes) % (1 << 18) / 16;
    UNROLL for (int step = 0; step < 4; ++step)
      wgmma::multiply<WIDTH>(sums, wgmma::descriptor(a + step * A_STEP / 16),
                             wgmma::descriptor(b + step * B_STEP / 16), keep || step > 0);
  }

  template <int WIDTH> static INLINE void finish(Acc (&sums)[SUMS]) {
    wgmma::wait<0>();
    UNROLL for (int i = 0; i < WIDTH / 2; ++i) wgmma::pin(sums[i]);
  }

  // Sums `count` stages inside the tensor cores, one stage in flight behind the next.
  template <int WIDTH> INLINE void accumulate(Acc (&sums)[SUMS], int count, bool keep) {
    u32 previous = 0;
    __builtin_assume(count > 0);
    ROLLED for (int i = 0; i < count; ++i, ring.advance()) {
      mbarrier::wait(ring.full, ring.lap);
      wgmma::begin();
      start<WIDTH>(sums, 0, 0, keep || i > 0);
      wgmma::commit();
      wgmma::wait<1>();
      mbarrier::arrive_in_cluster_if(reports && i > 0, previous + to_peer);
      previous = ring.empty();
    }
    finish<WIDTH>(sums);
    release(previous);
  }

  // The tensor cores' accumulator truncates, so here it only sums one stage, which is then added
  // in float32. Products of planes go smallest first, without those too small for float32 to notice.
  template <int WIDTH> INLINE void promote(Acc (&sums)[SUMS], Acc (&part)[SUMS], int count) {
    __builtin_assume(count > 0);
    ROLLED for (int block = 0; block < count; ++block, ring.advance()) {
      mbarrier::wait(ring.full, ring.lap);
      wgmma::begin();
      UNROLL for (int order = PLANES - 1; order >= 0; --order)
        UNROLL for (int i = 0; i <= order; ++i) start<WIDTH>(part, i, order - i, order < PLANES - 1 || i > 0);
      wgmma::commit();
      finish<WIDTH>(part);
      release(ring.empty());
      UNROLL for (int i = 0; i < WIDTH / 2; ++i) sums[i] += part[i];
    }
  }

  // sums (+)= the next `count` stages. A kernel that promotes always adds.
  INLINE void multiply(Acc (&sums)[SUMS], int count, bool keep) {
    Acc part[SUMS] = {};
    with_width(ring.s.width, [&]<int WIDTH>() {
      if constexpr (PROMOTE) promote<WIDTH>(sums, part, count);
      else accumulate<WIDTH>(sums, count, keep);
    });
  }
};
