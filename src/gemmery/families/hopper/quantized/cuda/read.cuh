// From a stage in shared memory to the codes and scales that a thread widens.
#pragma once
#include "float8.cuh"
#include "tiles.cuh"

// One row's, for one block of 8-bit codes.
struct GroupScales {
  float of[BLOCK / GROUP_SIZE];
};

// Thread t's share of one row of a plain matrix, which TMA has swizzled. wgmma dictates the order of K, and so takes
// two codes at a time. mma.sync only needs x to agree, and takes the 32 codes from 32t on in two loads. Half of the
// threads start with the second, which keeps their loads of x in different banks.
struct EightBitRow {
  u32 address;
  GroupScales scales;
  u32 words[8];

  INLINE u32 bytes(int i) const {
    if constexpr (BY_WARPS) return spread(words[i / 2], 2 * (i % 2), 2 * (i % 2) + 1);
    u32 bytes;
    asm volatile("ld.shared.u16 %0, [%1];" : "=r"(bytes) : "r"((address ^ (16 * (i / 2))) + 8 * (i % 2)));
    return spread(bytes);
  }

  INLINE u32 unscaled(int i) const { return SCHEME == Scheme::int8 ? from_int8(bytes(i)) : from_e4m3(bytes(i)); }
  INLINE float scale(int i) const { return scales.of[8 * i / GROUP_SIZE]; }
  INLINE u32 pair(int i) const { return eight_bit_pair(bytes(i), block_scale(scale(i))); }
};

// For a float8 x, `scales` has the factor of the whole row.
INLINE auto read_row(u32 stage, int row, GroupScales scales) {
  const int t = threadIdx.x % 4;
  if constexpr (FOUR_BIT) {
    FourBitRow share;
    load_words<4>(share.codes, stage + X_BYTES + row * CODE_BYTES + 16 * t);
    load_words<sizeof(share.scales) / 4>(share.scales, stage + SCALES_AT + row * SCALE_BYTES);
    if constexpr (FLOAT8_X) return Float8Row(share, scales.of[0]);
    else return share;
  } else {
    const u32 codes = stage + X_BYTES + row * CODE_BYTES;
    EightBitRow share{codes + 16 * (row % 8) + 2 * t, scales};
    UNROLL for (int i = 0; i < 2 && BY_WARPS; ++i) load_words<4>(share.words + 4 * i, codes + 16 * ((2 * t + t / 2) ^ i ^ (row % 8)));
    return share;
  }
}

// For mma.sync: eight rows of x in steps `step` and `step + 1`, in the order in which the weights are read.
INLINE void read_x(u32 rows, int step, u32* pairs) {
  const u32 lane = threadIdx.x % 32, t = lane % 4;
  if constexpr (FOUR_BIT) {
    const u32 own = (lane % 8) * 128 + 16 * ((lane / 8) ^ (lane % 8));
    load_matrices(rows + (own ^ (32 * (step % 4))) + (step / 4) * (X_BYTES / 2), pairs);
  } else {
    const u32 own = (t / 2) * (X_BYTES / 2) + (lane / 4) * 128 + 16 * ((4 * (t % 2) + 2 * (t / 2)) ^ (lane / 4));
    load_words<4>(pairs, rows + (own ^ (8 * step)));
  }
}

// The scales that bypass the pipeline. A kernel would otherwise start or end with a wait for DRAM.
INLINE void prefetch_scales(const Arguments& args, const Tile& tile, int row) {
  const int block = min(KRange(args, tile).first + LANES * int(threadIdx.x % 32), args.blocks - 1);
  UNROLL for (int side = 0; side < SIDES; ++side) {
    const Weight& weight = args.weights[tile.weight + side];
    const i64 own = min(tile.col + row, weight.n - 1);
    if constexpr (HAS_SCALES_N && !FLOAT8_X) l2::prefetch(weight.scales_n + own * weight.scales_n_stride);
    if constexpr (HAS_BLOCK_SCALES)
      l2::prefetch(weight.scales + (own / SCALE_ROWS) * weight.scale_row_bytes + block * (BLOCK / GROUP_SIZE) * weight.scale_step_bytes);
  }
}

// Reads one row's scales ahead of its 8-bit blocks. The threads that share them each hold one block's.
struct ScaleReader {
  static constexpr int SHARERS = SCALE_ROWS > 1 ? 32 : 4, GROUPS = HAS_BLOCK_SCALES ? BLOCK / GROUP_SIZE : 0;

  const char* address;
  i64 group_bytes;
  int count;
  GroupScales current, next;

  INLINE ScaleReader(const Weight& weight, int expert, int row, int first_block, int count)
      : group_bytes(weight.scale_step_bytes), count(count) {
    address = weight.scales + (min(row, weight.n - 1) / SCALE_ROWS) * weight.scale_row_bytes;
    address += expert * weight.scale_expert_bytes + first_block * GROUPS * group_bytes;
    if constexpr (FLOAT8_X) current.of[0] = reciprocal_row_scale(weight, row);
    fetch(0);
  }

  INLINE void fetch(int first) {
    const int i = first + threadIdx.x % SHARERS;
    UNROLL for (int group = 0; group < GROUPS; ++group)
      if (i < count) next.of[group] = *(const float*)(address + (i * LANES * GROUPS + group) * group_bytes);
  }

  // For each `i` in turn.
  INLINE GroupScales read(int i) {
    if constexpr (FLOAT8_X) return current;
    GroupScales found = {};
    if (HAS_BLOCK_SCALES && i % SHARERS == 0) current = next, fetch(i + SHARERS);
    UNROLL for (int group = 0; group < GROUPS; ++group) found.of[group] = __shfl_sync(~0u, current.of[group], i % SHARERS, SHARERS);
    return found;
  }
};

// A thread's two rows of weights, in each of its lane's blocks of one tile.
struct WeightReader {
  static constexpr bool SHARE_SCALES = SIDES == 1 && SCALE_ROWS > 1;

  const RowPair rows;
  const int count;
  ScaleReader first, second;

  INLINE WeightReader(const Arguments& args, const Tile& tile, RowPair rows, KRange range, int lane)
      : rows(rows), count((range.count - lane + LANES - 1) / LANES),
        first(args.weights[tile.weight], tile.expert, tile.col + rows.first, range.first + lane, count),
        second(args.weights[tile.weight + SIDES - 1], tile.expert, tile.col + (SIDES == 2 ? rows.first : rows.second),
               range.first + lane, SHARE_SCALES ? 0 : count) {}

  // Block `i`, from a stage that is full.
  INLINE auto read_full(const Cursor<LANES>& cursor, int i) {
    const GroupScales scales = first.read(i), second_scales = SHARE_SCALES ? scales : second.read(i);
    struct {
      decltype(read_row(0, 0, {})) first, second;
    } both{read_row(cursor.data, rows.first, scales), read_row(cursor.data, rows.second, second_scales)};
    return both;
  }

  INLINE auto read(const Cursor<LANES>& cursor, int i) {
    mbarrier::wait(cursor.full, cursor.phase);
    return read_full(cursor, i);
  }
};
