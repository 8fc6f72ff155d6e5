// From codes in shared memory to pairs of 16-bit weights in registers, as wgmma takes them.
#pragma once
#include "plan.cuh"

constexpr u32 twice(u32 half) { return half * 0x10001; }

constexpr int FRACTION_BITS = BFLOAT16 ? 7 : 10, EXPONENT_BIAS = BFLOAT16 ? 127 : 15;

constexpr u32 power_of_two(int exponent) { return twice((exponent + EXPONENT_BIAS) << FRACTION_BITS); }

// The power of two whose unit in the last place is 1. Putting a small integer in its fraction adds that integer.
constexpr u32 INTEGER_BASE = power_of_two(FRACTION_BITS);

INLINE u32 times(u32 x, u32 y) {
  if constexpr (BFLOAT16) asm("mul.rn.bf16x2 %0, %0, %1;" : "+r"(x) : "r"(y));
  else asm("mul.rn.f16x2 %0, %0, %1;" : "+r"(x) : "r"(y));
  return x;
}

INLINE u32 minus(u32 x, u32 y) {
  if constexpr (BFLOAT16) asm("sub.rn.bf16x2 %0, %0, %1;" : "+r"(x) : "r"(y));
  else asm("sub.rn.f16x2 %0, %0, %1;" : "+r"(x) : "r"(y));
  return x;
}

// (x & mask) | rest, which the compiler would make two instructions of where both are constants.
INLINE u32 masked_into(u32 x, u32 mask, u32 rest) {
  asm("lop3.b32 %0, %0, %1, %2, 0xea;" : "+r"(x) : "r"(mask), "r"(rest));
  return x;
}

// Bytes `low` and `high` of a word, each extended by its sign to 16 bits.
INLINE u32 spread(u32 word, int low = 0, int high = 1) {
  asm("prmt.b32 %0, %0, 0, %1;" : "+r"(word) : "r"(0x8080 + 0x11 * low + 0x1100 * high));
  return word;
}

// A narrow float's exponent and fraction are moved into a wide one's, and a multiplication corrects the bias.
// That holds for subnormals too.
INLINE u32 moved_e4m3(u32 spread_bytes) {
  constexpr int SHIFT = FRACTION_BITS - 3;
  return (spread_bytes << SHIFT) & twice(0x8000 | (0x7f << SHIFT));
}

INLINE u32 from_e4m3(u32 spread_bytes) { return times(moved_e4m3(spread_bytes), power_of_two(EXPONENT_BIAS - 7)); }

// In float16 a block's scale corrects the bias too. By itself it would often be subnormal, and lose bits.
constexpr bool SCALE_CORRECTS_BIAS = HAS_BLOCK_SCALES && !BFLOAT16;

INLINE u32 from_e2m1(u32 word, int nibble) {
  constexpr int SHIFT = FRACTION_BITS - 1;
  u32 bits;
  if constexpr (BFLOAT16) {  // one multiplication puts a copy of the code under the sign, and one under the exponent
    const int offset = 4 * (nibble % 2);
    const u32 code = (word >> (8 * (nibble / 2))) & twice(0xf << offset);
    bits = (code * (((1 << 12) + (1 << SHIFT)) >> offset)) & twice(0x8000 | (7 << SHIFT));
  } else {
    const u32 code = word >> (4 * nibble);
    bits = masked_into(code << 12, twice(0x8000), (code << SHIFT) & twice(7 << SHIFT));
  }
  return times(bits, power_of_two(EXPONENT_BIAS - 1));
}

INLINE u32 from_int8(u32 spread_bytes) {
  return minus(masked_into(spread_bytes, twice(0x7f), INTEGER_BASE),
               masked_into(spread_bytes, twice(0x80), INTEGER_BASE));
}

INLINE u32 from_float32(u32 bits) { return round_pair<In>(__uint_as_float(bits), __uint_as_float(bits)); }

template <int WORDS> INLINE void load_words(u32* words, u32 address) {
  if constexpr (WORDS == 1) {
    asm volatile("ld.shared.b32 %0, [%1];" : "=r"(words[0]) : "r"(address));
  } else if constexpr (WORDS == 2) {
    asm volatile("ld.shared.v2.b32 {%0, %1}, [%2];" : "=r"(words[0]), "=r"(words[1]) : "r"(address));
  } else {
    UNROLL for (int i = 0; i < WORDS; i += 4)
      asm volatile("ld.shared.v4.b32 {%0, %1, %2, %3}, [%4];"
                   : "=r"(words[i]), "=r"(words[i + 1]), "=r"(words[i + 2]), "=r"(words[i + 3])
                   : "r"(address + 4 * i));
  }
}

// Thread t of four has this share of one row in one stage. Its pair i is the weights at k = 8i + 2t and the next.
struct FourBitRow {
  u32 codes[4], scales[FOUR_BIT ? SCALE_BYTES / 4 : 1];

  INLINE FourBitRow(u32 stage, int row, int t) {
    load_words<4>(codes, stage + X_BYTES + row * CODE_BYTES + 16 * t);
    load_words<sizeof(scales) / 4>(scales, stage + SCALES_AT + row * SCALE_BYTES);
  }

  INLINE u32 pair(int i) const {
    const u32 word = codes[i / 4];
    const int group = 8 * i / GROUP_SIZE;
    if constexpr (SCHEME == Scheme::int4) {
      const u32 zero = twice(scales[group] & 0xf) + INTEGER_BASE;
      const u32 code = masked_into(word >> (4 * (i % 4)), twice(0xf), INTEGER_BASE);
      return times(minus(code, zero), from_float32(scales[group]));
    } else if constexpr (SCHEME == Scheme::mxfp4) {
      const u32 exponent = __byte_perm(scales[0], 0, 0x4440 + group);
      return times(from_e2m1(word, i % 4), BFLOAT16 ? exponent * twice(1 << 7) : from_float32(exponent << 23));
    } else {
      return times(from_e2m1(word, i % 4), from_e4m3(spread(scales[group / 4], group % 4, group % 4)));
    }
  }
};

// The same of a plain matrix, which TMA has swizzled.
struct EightBitRow {
  u32 codes, scale;

  INLINE EightBitRow(u32 stage, int row, int t, u32 scale)
      : codes(stage + X_BYTES + row * CODE_BYTES + 16 * (row % 8) + 2 * t), scale(scale) {}

  INLINE u32 pair(int i) const {
    u32 bytes;
    asm volatile("ld.shared.u16 %0, [%1];" : "=r"(bytes) : "r"((codes ^ (16 * (i / 2))) + 8 * (i % 2)));
    if constexpr (SCALE_CORRECTS_BIAS) return times(moved_e4m3(spread(bytes)), scale);
    const u32 values = SCHEME == Scheme::int8 ? from_int8(spread(bytes)) : from_e4m3(spread(bytes));
    return HAS_BLOCK_SCALES ? times(values, scale) : values;
  }
};

INLINE auto read_row(u32 stage, int row, int t, u32 block_scale) {
  if constexpr (FOUR_BIT) return FourBitRow(stage, row, t);
  else return EightBitRow(stage, row, t, block_scale);
}

// A warp's rows share one float8 scale in each block. Its threads hold those of 32 blocks, and fetch the next 32.
struct BlockScales {
  const char* address;
  i64 step_bytes;
  int count;
  u32 current, next;

  INLINE BlockScales(const Arguments& args, int weight, int expert, int row, int first_block, int count)
      : count(count) {
    const Layout& layout = args.layouts[weight];
    address = args.weights[weight].scales + (min(row, layout.n - 1) / BLOCK) * layout.scale_row_bytes;
    address += expert * args.grouping.scale_expert_bytes + first_block * layout.scale_block_bytes;
    step_bytes = LANES * layout.scale_block_bytes;
    fetch(0);
  }

  INLINE void fetch(int first) {
    const int i = first + threadIdx.x % 32;
    if (HAS_BLOCK_SCALES && i < count) next = *(const u32*)(address + i * step_bytes);
  }

  // For each `i` in turn.
  INLINE u32 scale(int i) {
    if constexpr (!HAS_BLOCK_SCALES) return 0;
    if (i % 32 == 0) current = from_float32(__float_as_uint(__uint_as_float(next) * (SCALE_CORRECTS_BIAS ? 256 : 1))), fetch(i + 32);
    return __shfl_sync(~0u, current, i % 32);
  }
};
