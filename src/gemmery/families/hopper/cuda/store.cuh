// A warp's part of a finished tile, on its way from registers through shared memory to the output.
#pragma once
#include "epilogues/base.cuh"

// Two neighbours in a row of the output take this many words. A Word is two 16-bit elements, or one
// element in its own type: casting an accumulator's bits makes ptxas run the wgmmas one at a time.
constexpr int PAIR_WORDS = sizeof(Out) / 2;

// A warp stores in chunks of 16 lines of 128 bytes, which it stages in shared memory. Where registers
// allow, the chunks are deferred, and go one at a time between the next tile's stages: all blocks
// finish their tiles together, and would otherwise idle while that burst of writes drains.
//
// An epilogue calls `begin`, fills `words` in the accumulators' order, and calls `flush` unless DEFER_STORES.
struct StagedStore : EpilogueBase {
  using EpilogueBase::EpilogueBase;
  static constexpr int CHUNK_COLS = ROW_BYTES / sizeof(Out), CHUNK_BYTES = 16 * ROW_BYTES;
  static constexpr int VECTOR_COLS = 16 / sizeof(Out);
  static constexpr int CHUNKS = ((ACCUMULATORS / PRODUCTS / 2) * PAIR_WORDS + 15) / 16;
  static constexpr int DEFERRED_CHUNKS = DEFER_STORES ? CHUNKS : 0;

  // Up to 16 rows of the output as it lies in memory: for a transposed output, these are its columns.
  struct Chunk {
    Coord at;
    int rows, cols;
    bool whole;  // its lines are full, and TMA clips any rows that it lacks
  };

  Word words[16 * CHUNKS];
  Tile tile;
  int cols = 0, stored_cols = 0;
  int buffer = 0;

  INLINE void begin(const Tile& finished) {
    if constexpr (DEFER_STORES) flush();
    tile = finished;
    // The warps of a warpgroup stage a transposed chunk together, so all take part if the first has rows.
    const int first_row = tile.row + 16 * ((MIRRORED || transposed()) ? (warp & ~3) : warp);
    cols = first_row < tile.m ? min(args.tile_n(), tile.n - tile.col) : 0;
    stored_cols = 0;
  }

  INLINE void store_deferred_chunk() {
    if (DEFER_STORES && stored_cols < cols) store_chunk();
  }

  INLINE void flush() {
    if constexpr (sizeof(Out) == 2 && (MOSTLY_FORMULA || (ELEMENT_BYTES == 1 && !DEFER_STORES && CHUNKS == 4)))
      if (args.store.whole_tiles && store_whole()) return;
    while (stored_cols < cols) store_chunk();
  }

  // Before the block ends, since TMA reads its shared memory.
  INLINE void drain() {
    if constexpr (DEFER_STORES) flush();
    tma::wait_for_stores<0>();
  }

 private:
  // A 16-bit output whose columns are contiguous. It lets the host swap the operands, so that the
  // tile's free width runs along M.
  INLINE bool transposed() const { return CAN_TRANSPOSE && args.store.transposed; }

  // Calls `put(i, four)` for each quarter of the next chunk. Registers take only constant indices.
  template <class Put> INLINE void for_each_quarter(Put put) const {
    UNROLL for (int chunk = 0; chunk < CHUNKS; ++chunk)
      if (stored_cols == chunk * CHUNK_COLS)
        UNROLL for (int i = 0; i < 4; ++i) put(i, words + 16 * chunk + 4 * i);
  }

  INLINE Chunk stage(u32 staging) const {
    const u32 lane = threadIdx.x % 32;
    __syncwarp();
    for_each_quarter([&](int i, const auto* four) {
      if constexpr (sizeof(Out) == 2) {
        store_matrices(staging + quarter(i), four);
      } else {
        store_words(staging + swizzled(lane / 4, 32 * i + (lane % 4) * 8), four);
        store_words(staging + swizzled(lane / 4 + 8, 32 * i + (lane % 4) * 8), four + 2);
      }
    });
    tma::fence_proxy();
    __syncwarp();
    const int row = tile.row + 16 * warp, rows = tile.m - row, count = min(CHUNK_COLS, cols - stored_cols);
    const bool whole = count == CHUNK_COLS && (tile.m == args.m || rows >= 16);
    return {{tile.batch, row, tile.col + stored_cols}, rows, count, whole};
  }

  // A line of a transposed output spans the whole warpgroup, whose warp i receives quarter i.
  INLINE Chunk stage_transposed(u32 staging) const {
    const u32 lane = threadIdx.x % 32, member = warp % 4, first = staging - member * CHUNK_BYTES;
    const u32 place = swizzled(lane % 8 + (lane / 16) * 8, 32 * member + ((lane / 8) % 2) * 16);
    sync_threads<NamedBarrier::WARPGROUP, 128>(warp / 4);
    for_each_quarter([&](int i, const auto* four) {
      if constexpr (sizeof(Out) == 2) store_transposed_matrices(first + i * CHUNK_BYTES + place, four);
    });
    tma::fence_proxy();
    sync_threads<NamedBarrier::WARPGROUP, 128>(warp / 4);
    const int done = stored_cols + 16 * member, row = tile.row + (warp / 4) * 64, count = min(64, tile.m - row);
    return {{tile.batch, tile.col + done, row}, cols - done, count, cols - done >= 16 && count == 64};
  }

  INLINE Out* address(Coord at) const {
    return args.address<Out>(tile.out, at.batch, transposed() ? at.col : at.row, transposed() ? at.row : at.col);
  }

  INLINE i64 pitch() const { return transposed() ? args.strides[tile.out].col : args.strides[tile.out].row; }

  INLINE void write_vectors(const char* staging, const Chunk& chunk) const {
    const int lane = threadIdx.x % 32, col = (lane % 8) * VECTOR_COLS;
    Out* to = address(chunk.at) + (lane / 8) * pitch() + col;
    UNROLL for (int i = 0; i < 4; ++i, to += 4 * pitch()) {
      const int row = 4 * i + lane / 8;
      const uint4 vector = *(const uint4*)(staging + swizzled(row, (lane % 8) * 16));
      if (col < chunk.cols && row < chunk.rows) store_global((uint4*)to, vector);
    }
  }

  INLINE void write_elements(const char* staging, const Chunk& chunk) const {
    ROLLED for (int col = threadIdx.x % 32; col < chunk.cols; col += 32) {
      Out* to = address({chunk.at.batch, chunk.at.row, chunk.at.col + col});
      ROLLED for (int first = 0; first < 16; first += 8) {
        Out column[8];
        UNROLL for (int i = 0; i < 8; ++i)
          column[i] = *(const Out*)(staging + first * ROW_BYTES + swizzled(i, col * sizeof(Out)));
        UNROLL for (int i = 0; i < 8; ++i, to += pitch())
          if (first + i < chunk.rows) store_global(to, column[i]);
      }
    }
  }

  // With a buffer for each chunk, one fence serves them all. It declines an edge that TMA cannot clip.
  INLINE bool store_whole() {
    tma::wait_for_stores<0>();
    if (cols % CHUNK_COLS || tile.m != args.m || transposed() || !args.store.vectorized) return false;
    const auto staging = [&](int chunk) { return shared_address(staging_of(chunk)); };
    __syncwarp();
    UNROLL for (int chunk = 0; chunk < CHUNKS && chunk * CHUNK_COLS < cols; ++chunk)
      UNROLL for (int i = 0; i < 4; ++i) store_matrices(staging(chunk) + quarter(i), (const u32*)words + 16 * chunk + 4 * i);
    tma::fence_proxy();
    __syncwarp();
    if (threadIdx.x % 32 == 0)
      UNROLL for (int chunk = 0; chunk < CHUNKS && chunk * CHUNK_COLS < cols; ++chunk) {
        const int3 at = {tile.col + chunk * CHUNK_COLS, tile.row + 16 * warp, tile.batch};
        tma::store(args.out[tile.map], at, staging(chunk), l2::policy(args.store.evict_first));
      }
    tma::commit_stores();
    return true;
  }

  INLINE const char* staging_of(int index) const { return staging_at((index * (CONSUMERS / 32) + warp) * CHUNK_BYTES); }

  // A symmetric output gets each chunk once more, transposed, on the other side of its diagonal.
  INLINE void store_chunk() {
    ROLLED for (int side = 0; side <= MIRRORED; ++side) write_chunk(side == 1 || transposed());
    stored_cols += CHUNK_COLS;
  }

  INLINE void write_chunk(bool by_columns) {
    const StoreParams& p = args.store;
    const char* staging = staging_of(buffer);
    if (p.staging_buffers == 1) tma::wait_for_stores<0>();
    else tma::wait_for_stores<1>();

    const u32 from = shared_address(staging);
    const Chunk chunk = by_columns ? stage_transposed(from) : stage(from);
    if (p.vectorized && chunk.whole) {
      const int3 at = {chunk.at.col, chunk.at.row, chunk.at.batch};
      if (threadIdx.x % 32 == 0) tma::store(args.out[tile.map], at, from, l2::policy(p.evict_first));
    } else if (p.vectorized && chunk.cols % VECTOR_COLS == 0) {
      write_vectors(staging, chunk);
    } else {
      write_elements(staging, chunk);
    }
    tma::commit_stores();  // an empty group too, so that the wait above counts chunks
    buffer ^= p.staging_buffers > 1;
  }
};
