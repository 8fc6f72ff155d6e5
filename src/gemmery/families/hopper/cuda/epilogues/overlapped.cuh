// For epilogues that move several tensors as large as the output. A finished tile waits in
// registers as rounded words, and is processed in steps while the next tile's wgmmas are in flight.
#pragma once
#include "epilogues/base.cuh"

// A warp's 16 rows of the tile, in chunks of 64 columns. It has two buffers of one chunk, and TMA clips the edges.
struct WaitingTile : EpilogueBase {
  using EpilogueBase::EpilogueBase;
  static constexpr int CHUNK_COLS = 64, CHUNK_WORDS = 16, CHUNKS = MAX_WIDTH / B_TILES / CHUNK_COLS;

  u32 words[ACCUMULATORS / 2];  // the next chunk's come first
  int row, col;

  INLINE void begin(const Tile& tile) { row = tile.row + 16 * warp, col = tile.col; }

  // Registers take only constant indices, and moving them is cheaper than code for each chunk.
  INLINE void drop_chunk() {
    UNROLL for (int i = CHUNK_WORDS; i < ACCUMULATORS / 2; ++i) words[i - CHUNK_WORDS] = words[i];
  }

  INLINE u32 staging(int buffer) const { return shared_address(staging_at((2 * warp + buffer) * 16 * ROW_BYTES)); }

  // Until TMA has read all buffers but those of the latest PENDING calls of `send`.
  template <int PENDING> INLINE void wait_for_buffers() const {
    tma::wait_for_stores<PENDING>();
    __syncwarp();
  }

  INLINE void send(int buffer, int output, int chunk) const {
    tma::fence_proxy();
    __syncwarp();
    if (threadIdx.x % 32 == 0)
      tma::store(args.out[output], {col + chunk * CHUNK_COLS, row, 0}, staging(buffer), l2::policy(args.store.evict_first));
    tma::commit_stores();
  }
};

// `Work` has `take(acc, tile)`, and then wants `step(i)` for each i below STEPS.
template <class Work> struct Overlapped : Work {
  using Work::Work;
  static constexpr bool OVERLAPS = true;

  int done = Work::STEPS, due_stage = 0;

  INLINE void beside(int stage) {
    if (stage != due_stage || done == Work::STEPS) return;
    Work::step(done++);
    due_stage += max(1, min(4, (Work::args.k_blocks - 1) / Work::STEPS));
  }

  INLINE void store(Acc (&acc)[ACCUMULATORS], const Tile& tile) {
    flush();
    Work::take(acc, tile);
    done = 0, due_stage = Work::warp / 4;  // the warpgroups share the warp schedulers, so they alternate
  }

  INLINE void drain() {
    flush();
    tma::wait_for_stores<0>();
  }

 private:
  INLINE void flush() {
    ROLLED while (done < Work::STEPS) Work::step(done++);
  }
};
