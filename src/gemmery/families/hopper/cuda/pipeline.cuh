// A ring of stages in shared memory: one thread fills it with TMA, and warpgroups drain it with wgmma.
#pragma once
#include "arguments.cuh"

// Shared memory holds the stages, then each consumer warp's output staging, then two barriers a stage.
extern __shared__ __align__(1024) char shared[];

// Blocks of a cluster that share factors: those with the same part of K.
INLINE u32 peer_count() { return __clusterDim().x * __clusterDim().y; }
INLINE u32 first_peer() { return __clusterRelativeBlockIdx().z * peer_count(); }

// A position in the ring. A stage is full once its bytes have landed, and empty once every
// warpgroup of every peer has read it, since any of those blocks may be the next to write here.
struct Ring {
  const Schedule& s;
  int stage = 0;
  u32 lap = 0;

  INLINE u32 barriers() const { return shared_address(shared) + s.barriers_at; }
  INLINE u32 full() const { return barriers() + 16 * stage; }
  INLINE u32 empty() const { return full() + 8; }
  INLINE u32 a_tile() const { return shared_address(shared) + stage * s.stage_bytes; }
  INLINE u32 b_tile() const { return a_tile() + PLANES * s.a_bytes; }

  INLINE void advance() {
    if (++stage == s.stages) stage = 0, lap ^= 1;
  }

  INLINE void init_stage() const {
    mbarrier::init(full(), 1);
    mbarrier::init(empty(), WARPGROUPS * peer_count());
    mbarrier::publish_inits();
  }
};

// Calls `visit(offset, coordinates)` for each TMA box of one stage of a factor. A box is at most 128
// bytes wide, so a factor whose rows run along M or N takes one for each 64 of them.
template <bool K_MAJOR, class Visit>
INLINE void for_each_box(int plane_bytes, int batch, int first, int k_block, Visit visit) {
  const int k = k_block * BLOCK_K;
  UNROLL for (int plane = 0; plane < PLANES; ++plane) {
    const int z = batch * PLANES + plane, offset = plane * plane_bytes;
    if constexpr (K_MAJOR) {
      visit(offset, int3{k, first, z});
    } else {
      ROLLED for (int i = 0; i < plane_bytes / ROW_BYTES; i += 64)
        visit(offset + i * ROW_BYTES, int3{first + i, k, z});
    }
  }
}

template <class Visit> INLINE void for_each_a_box(const Arguments& args, Spot tile, int k_block, Visit visit) {
  const Schedule& s = args.schedule;
  for_each_box<A_K_MAJOR>(s.a_bytes, tile.batch * s.a_batch_step, tile.row, k_block,
                          [&](int offset, int3 at) { visit(args.a, offset, at); });
}

// A gated product lays its two weights side by side, and one wgmma multiplies both.
template <class Visit> INLINE void for_each_b_box(const Arguments& args, Spot tile, int k_block, Visit visit) {
  const Schedule& s = args.schedule;
  UNROLL for (int side = 0; side < SIDES; ++side)
    for_each_box<B_K_MAJOR>(s.b_bytes, tile.batch * s.b_batch_step, tile.col, k_block, [&](int offset, int3 at) {
      visit(args.b[side], offset + side * (s.b_bytes / SIDES), at);
    });
}

// The blocks that need the same tile of a factor take turns to load it for all of them.
struct Sharing {
  u32 blocks, wait;
  u16 ranks;
  u64 policy;

  INLINE Sharing(u32 blocks, u32 place, u32 rank_step, bool streamed)
      : blocks(blocks), wait(place), ranks(0), policy(l2::policy(streamed)) {
    const u32 first = __clusterRelativeBlockRank() - place * rank_step;
    ROLLED for (u32 i = 0; i < blocks; ++i) ranks |= 1 << (first + i * rank_step);
  }

  INLINE bool take_turn() {
    const bool mine = wait == 0;
    wait = (mine ? blocks : wait) - 1;
    return mine;
  }

  INLINE auto loader(u32 tile, u32 barrier) const {
    return [=, *this](const TensorMap& map, int offset, int3 at) {
      if (blocks > 1) tma::multicast(tile + offset, map, at, barrier, policy, ranks);
      else tma::load(tile + offset, map, at, barrier, policy);
    };
  }
};

INLINE void produce(const Arguments& args) {
  const Schedule& s = args.schedule;
  const dim3 shape = __clusterDim(), place = __clusterRelativeBlockIdx();
  Sharing a(shape.y, place.y, shape.x, s.stream_a), b(shape.x, place.x, 1, s.stream_b);
  const Depth depth(s);
  const int end = depth.first + depth.count;
  int index = __clusterIdx().x;
  Spot tile = locate(s, index);

  // L2 is coherent, so it may be warmed while the previous kernel still writes these very factors.
  const auto prefetch = [](const TensorMap& map, int, int3 at) { tma::prefetch(map, at); };
  ROLLED for (int k = depth.first; k < min(end, depth.first + s.prefetch_blocks); ++k) {
    if (tile.col == 0) for_each_a_box(args, tile, k, prefetch);
    if (tile.row == 0) for_each_b_box(args, tile, k, prefetch);
  }
  if (s.lead_blocks < 0) admit_next_kernel();
  wait_for_previous_kernel();

  Ring ring{s};
  while (true) {
    index += __clusterGridDimInClusters().x;
    const bool last = index >= s.tiles;
    ROLLED for (int k = depth.first; k < end; ++k, ring.advance()) {
      if (last && k + s.lead_blocks >= end) admit_next_kernel();
      mbarrier::wait(ring.empty(), ring.lap ^ 1);
      mbarrier::arrive_expecting(ring.full(), s.stage_bytes);
      if (b.take_turn()) for_each_b_box(args, tile, k, b.loader(ring.b_tile(), ring.full()));
      if (a.take_turn()) for_each_a_box(args, tile, k, a.loader(ring.a_tile(), ring.full()));
    }
    if (last) break;
    tile = locate(s, index);
  }

  // Peers still arrive on this block's barriers, which must outlive their last arrival.
  if (peer_count() > 1)
    ROLLED for (int i = 0; i < s.stages; ++i, ring.advance()) mbarrier::wait(ring.empty(), ring.lap ^ 1);
}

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
  u32 rows_offset, to_peer;
  bool reports;

  INLINE Consumer(const Schedule& s, int warpgroup) : ring{s}, rows_offset(warpgroup * 64 * ROW_BYTES) {
    // The warpgroup's thread i tells peer i when a stage is empty.
    const u32 thread = threadIdx.x % 128;
    reports = thread < peer_count();
    to_peer = cluster::map(ring.barriers(), first_peer() + (reports ? thread : 0)) - ring.barriers();
  }

  INLINE void release(u32 empty) const { mbarrier::arrive_in_cluster_if(reports, empty + to_peer); }

  // Starts sums (+)= A's plane `i` times B's plane `j`, for the current stage.
  template <int WIDTH> INLINE void start(Acc (&sums)[SUMS], int i, int j, bool keep) const {
    constexpr int A_STEP = A_K_MAJOR ? 32 : 16 * ROW_BYTES, B_STEP = B_K_MAJOR ? 32 : 16 * ROW_BYTES;
    const u32 a = (ring.a_tile() + i * ring.s.a_bytes + rows_offset) % (1 << 18) / 16;
    const u32 b = (ring.b_tile() + j * ring.s.b_bytes) % (1 << 18) / 16;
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
      mbarrier::wait(ring.full(), ring.lap);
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
  // in float32. Plane p of a split factor is worth PLANE_RATIO^p: products of planes are summed by
  // Horner's rule, smallest first, and those too small for float32 are left out.
  template <int WIDTH> INLINE void promote(Acc (&sums)[SUMS], Acc (&part)[SUMS], int count) {
    __builtin_assume(count > 0);
    ROLLED for (int block = 0; block < count; ++block, ring.advance()) {
      mbarrier::wait(ring.full(), ring.lap);
      UNROLL for (int order = PLANES - 1; order >= 0; --order) {
        wgmma::begin();
        UNROLL for (int i = 0; i <= order; ++i) start<WIDTH>(part, i, order - i, order < PLANES - 1 || i > 0);
        wgmma::commit();
        if (order > 0 && PLANE_RATIO != 1) {
          finish<WIDTH>(part);
          UNROLL for (int i = 0; i < WIDTH / 2; ++i) part[i] *= PLANE_RATIO;
        }
      }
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
