// From the product of float32 operands' planes, as pack.cu made them, back to the operands' product.
#pragma once
#include "arguments.cuh"
#include "embedding.cuh"

// One element, by plain FMA from the caller's own operands.
INLINE float recompute(const Arguments& args, Coord at, int b_tensor) {
  const float* a = args.address<float>(A, at.batch, at.row, 0);
  const auto b = [&](int k) {
    if constexpr (!EMBEDDED_B) return *args.address<float>(b_tensor, at.batch, k, at.col);
    const float* matrix = args.address<float>(B, at.batch, 0, 0);
    return with_embedded_sign(matrix[embedded_offset(args.strides[B], k, at.col)], k, at.col);
  };
  float sum = 0;
  ROLLED for (int k = 0; k < args.k && sum == sum; k += 8)  // nothing undoes a NaN
    UNROLL for (int i = k; i < k + 8; ++i)
      if (i < args.k) sum = fmaf(a[i * args.strides[A].col], b(i), sum);
  return sum;
}

// An e such that every finite element of one batch of an operand is below 2^e. These lanes share the search.
INLINE int exponent_bound(const Arguments& args, int operand, int batch, u32 lanes) {
  const uint4* exponents = (const uint4*)args.planes.exponents[operand];
  const int blocks = args.planes.pack_blocks[min(operand, B)], end = ((batch + 1) * blocks + 15) / 16;
  const int rank = __popc(lanes & ((1u << (threadIdx.x % 32)) - 1));
  u32 four = 0;  // a running maximum in each byte
  _Pragma("unroll 4") for (int first = (batch * blocks) / 16; first < end; first += __popc(lanes)) {
    const uint4 x = exponents[min(first + rank, end - 1)];
    four = __vmaxu4(four, __vmaxu4(__vmaxu4(x.x, x.y), __vmaxu4(x.z, x.w)));
  }
  const u32 two = __vmaxu4(four, four >> 16);
  return (int)__reduce_max_sync(lanes, max(two & 255, (two >> 8) & 255)) - 126;
}

// Whether the gain that bfloat16 planes carry may have made an element or a sum overflow.
INLINE bool gain_may_overflow(const Arguments& args, const Tile& tile, u32 lanes) {
  int a = 0, b = -126;
  ROLLED for (int operand = 0; operand <= B_TILES; ++operand) {
    const int bound = exponent_bound(args, operand, operand == A ? tile.a_batch : tile.b_batch, lanes);
    if (operand == A) a = bound;
    else b = max(b, bound);
  }
  const int k_bits = 32 - __clz(args.k);
  return max(a, b) + BFLOAT16_GAIN_BITS > 127 || a + b + 2 * BFLOAT16_GAIN_BITS + k_bits > 127;
}

// Undoes the planes' scaling in `acc`, whose element i lies at `coord(i)`. Infinities and NaN that
// the operands brought are already right. Only those that the gain may have caused are recomputed.
template <int COUNT, class Locate>
INLINE void unscale_planes(const Arguments& args, const Tile& tile, Acc (&acc)[COUNT], Locate coord) {
  const auto b_tile = [](int i) { return i / (COUNT / B_TILES); };
  if constexpr (SCALED_PLANES) {
    const int* rows = (const int*)args.planes.exponents[A] + tile.a_batch * (i64)tile.m;
    UNROLL for (int i = 0; i < COUNT; ++i) {
      const int* cols = (const int*)args.planes.exponents[B + b_tile(i)] + tile.b_batch * (i64)tile.n;
      const Coord at = coord(i);
      acc[i] = times_power_of_two(acc[i], rows[min(at.row, tile.m - 1)] + cols[min(at.col, tile.n - 1)]);
    }
  } else if constexpr (PLANES > 1) {
    u64 suspects = 0;
    UNROLL for (int i = 0; i < COUNT; ++i) {
      suspects |= u64(!is_finite(acc[i])) << i;
      acc[i] *= 1 / (BFLOAT16_GAIN * BFLOAT16_GAIN);
    }
    const u32 lanes = SPLIT_K ? __activemask() : ~0u;
    if (__any_sync(lanes, suspects != 0) && !gain_may_overflow(args, tile, lanes)) suspects = 0;
    for (; suspects; suspects &= suspects - 1) {
      const int suspect = __ffsll(suspects) - 1;
      const Coord at = coord(suspect);
      if (at.row >= tile.m || at.col >= tile.n) continue;
      const float exact = recompute(args, at, b_tile(suspect) ? B2 : B);
      UNROLL for (int i = 0; i < COUNT; ++i) acc[i] = i == suspect ? exact : acc[i];
    }
    __syncwarp(lanes);  // else ptxas takes the whole tile loop for divergent, and spills
  }
}
