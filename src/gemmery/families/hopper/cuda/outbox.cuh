// A warp's finished rows on their way from registers to the output.
#pragma once
#include "epilogue.cuh"
#include "ring.cuh"

// A warp sends its 16 rows in chunks 128 bytes wide, each transposed through shared memory into
// whole lines. Chunks can go one at a time between the next tile's stages: all blocks finish their
// tiles together, and would otherwise idle while that burst of writes drains.
struct Outbox {
  static constexpr int CHUNK_COLS = ROW_BYTES / sizeof(Out), VECTOR_COLS = 16 / sizeof(Out);
  static constexpr int PAIRS = SUMS / SIDES / 2, CHUNKS = (PAIRS * PAIR_WORDS + 15) / 16;

  const Arguments& args;
  u32 words[16 * CHUNKS];
  Spot corner;  // of this warp's rows
  int cols = 0, sent_cols = 0;
  u32 turn = 0;

  INLINE explicit Outbox(const Arguments& args) : args(args) {}

  INLINE bool pending() const { return sent_cols < cols; }

  INLINE void fill(Acc (&sums)[SUMS], Spot tile, int warp) {
    const Schedule& s = args.schedule;
    const auto spot = [&](int i) {
      return Spot{tile.batch, tile.row + row_of_sum(i), tile.col + col_of_sum(i % (SUMS / SIDES))};
    };
    corner = {tile.batch, tile.row + 16 * warp, tile.col};
    cols = corner.row < s.m ? min(s.width / SIDES, s.n - tile.col) : 0;
    sent_cols = 0;
    restore(args, sums, spot);
    UNROLL for (u32& word : words) word = 0;
    UNROLL for (int first = 0; first < PAIRS; first += 16) {
      if (FUSED && 4 * first >= max(cols, MIN_WIDTH / SIDES - WIDTH_STEP)) break;
      UNROLL for (int pair = first; pair < min(first + 16, PAIRS); ++pair)
        finish_pair(args, spot(2 * pair), sums + 2 * pair, sums + (SIDES - 1) * SUMS / 2 + 2 * pair,
                    words + pair * PAIR_WORDS);
    }
  }

  static INLINE void stage(char* staging, const u32* chunk) {
    const u32 lane = threadIdx.x % 32;
    UNROLL for (int i = 0; i < 4; ++i) {
      const u32* four = chunk + 4 * i;
      if constexpr (sizeof(Out) == 2) {
        store_matrices(shared_address(staging) + swizzled(lane % 16, 32 * i + lane / 16 * 16), four);
      } else {
        UNROLL for (int half = 0; half < 2; ++half)
          store_words(shared_address(staging) + swizzled(lane / 4 + 8 * half, 32 * i + lane % 4 * 8), four + 2 * half);
      }
    }
  }

  INLINE void write_vectors(const char* staging, Spot at, int count) const {
    const int lane = threadIdx.x % 32, col = lane % 8 * VECTOR_COLS;
    Out* to = args.address<Out>(OUT, at.batch, at.row + lane / 8, 0) + at.col + col;
    UNROLL for (int i = 0; i < 4; ++i, to += 4 * args.strides[OUT].row) {
      const int row = 4 * i + lane / 8;
      const uint4 vector = *(const uint4*)(staging + swizzled(row, lane % 8 * 16));
      if (col < count && at.row + row < args.schedule.m) store_global((uint4*)to, vector);
    }
  }

  INLINE void write_elements(const char* staging, Spot at, int count) const {
    const int rows = args.schedule.m - at.row;
    ROLLED for (int col = threadIdx.x % 32; col < count; col += 32) {
      Out* to = args.address<Out>(OUT, at.batch, at.row, at.col + col);
      ROLLED for (int first = 0; first < 16; first += 8) {
        Out column[8];
        UNROLL for (int i = 0; i < 8; ++i)
          column[i] = *(const Out*)(staging + first * ROW_BYTES + swizzled(i, col * sizeof(Out)));
        UNROLL for (int i = 0; i < 8; ++i, to += args.strides[OUT].row)
          if (first + i < rows) store_global(to, column[i]);
      }
    }
  }

  INLINE void send_chunk(int warp) {
    const Schedule& s = args.schedule;
    const Spot at = {corner.batch, corner.row, corner.col + sent_cols};
    const int count = min(CHUNK_COLS, cols - sent_cols);
    const bool leader = threadIdx.x % 32 == 0;
    char* staging = shared + s.stages * s.stage_bytes + (warp * s.staging_buffers + turn) * 16 * ROW_BYTES;

    if (s.staging_buffers == 1) tma::wait_for_stores<0>();
    else tma::wait_for_stores<1>();
    __syncwarp();
    UNROLL for (int chunk = 0; chunk < CHUNKS; ++chunk)
      if (sent_cols == chunk * CHUNK_COLS) stage(staging, words + 16 * chunk);
    if (s.tma_stores && count == CHUNK_COLS) {
      tma::publish_shared();
      __syncwarp();
      if (leader) tma::store(args.out, {at.col, at.row, at.batch}, shared_address(staging), l2::policy(s.stream_out));
      turn ^= s.staging_buffers - 1;
    } else {
      __syncwarp();
      if (s.vector_stores && count % VECTOR_COLS == 0) write_vectors(staging, at, count);
      else write_elements(staging, at, count);
    }
    sent_cols += CHUNK_COLS;
  }

  INLINE void flush(int warp) {
    while (pending()) send_chunk(warp);
  }
};
