// From finished sums to the output's bits: scales, addends, activation and gate, rounded once.
#pragma once
#include "activations.cuh"
#include "arguments.cuh"

// Two neighbours in a row of the output take this many words. A Word is two 16-bit elements, or one
// in its own type: casting an accumulator's bits makes ptxas run the wgmmas one at a time.
constexpr int PAIR_WORDS = sizeof(Out) / 2;

// Two neighbours of an epilogue operand. Beyond the output's edge it repeats the last ones, which
// nobody stores: without branches, all of a tile's loads are in flight together.
template <class T, Access ACCESS> INLINE float2 read_pair(const Arguments& args, Spot at) {
  const Schedule& s = args.schedule;
  const T* row = args.address<T>(ACCESS.index, at.batch, ACCESS.has_rows ? min(at.row, s.m - 1) : 0, 0);
  if constexpr (ACCESS.paired) {
    const Pair<T> pair = *(const Pair<T>*)(row + min(at.col, s.n - 2));
    return {widen(pair.x), widen(pair.y)};
  } else {
    const i64 step = ACCESS.has_cols ? args.strides[ACCESS.index].col : 0;
    return {widen(row[min(at.col, s.n - 1) * step]), widen(row[min(at.col + 1, s.n - 1) * step])};
  }
}

template <class T, Access ACCESS, class F> INLINE void combine(const Arguments& args, Spot at, float2& v, F f) {
  if constexpr (ACCESS.index >= 0) {
    const float2 other = read_pair<T, ACCESS>(args, at);
    v = {f(v.x, other.x), f(v.y, other.y)};
  }
}

// `sums` are the product's at `at` and to its right; `ups` are the second product's, if gated.
INLINE void finish_pair(const Arguments& args, Spot at, const Acc* sums, const Acc* ups, Word* words) {
  if constexpr (EXACT_OUTPUT) {
    words[0] = sums[0], words[1] = sums[1];
  } else {
    const auto times = [](float x, float y) { return x * y; };
    const auto plus = [](float x, float y) { return x + y; };
    float2 v = {(float)sums[0], (float)sums[1]};
    combine<float, SCALE_A>(args, at, v, times);
    combine<float, SCALE_B>(args, at, v, times);
    if constexpr (HAS_ALPHA) v = {args.alpha * v.x, args.alpha * v.y};
    combine<CFormat, C>(args, at, v, [&](float x, float c) { return x + args.beta * c; });
    combine<BiasFormat, BIAS>(args, at, v, plus);
    v = {activation::ACTIVATION(v.x), activation::ACTIVATION(v.y)};
    if constexpr (SIDES == 2) v = {v.x * ups[0], v.y * ups[1]};
    combine<ResidualFormat, RESIDUAL>(args, at, v, plus);
    if constexpr (PAIR_WORDS == 1) words[0] = round_pair<Out>(v.x, v.y);
    else words[0] = v.x, words[1] = v.y;
  }
}

// Asks L2 for this tile of an operand as large as the output, so that it arrives during the sums.
template <class T, Access ACCESS> INLINE void prefetch_tile(const Arguments& args, Spot tile) {
  if constexpr (ACCESS.has_rows && ACCESS.paired) {
    constexpr int LINE = 128 / sizeof(T);
    const Schedule& s = args.schedule;
    const int row = tile.row + threadIdx.x / 2, end = min(tile.col + s.width, s.n);
    if (row < s.m)
      ROLLED for (int col = tile.col + threadIdx.x % 2 * LINE; col < end; col += 2 * LINE)
        l2::prefetch(args.address<T>(ACCESS.index, tile.batch, row, col));
  }
}

INLINE void prefetch_addends(const Arguments& args, Spot tile) {
  prefetch_tile<CFormat, C>(args, tile);
  prefetch_tile<ResidualFormat, RESIDUAL>(args, tile);
}

// One element of a float32 product, by plain FMA from the caller's own factors.
INLINE float recompute(const Arguments& args, Spot at, int side) {
  const int right = side ? B2 : B;
  const float *a = args.address<float>(A, at.batch, at.row, 0), *b = args.address<float>(right, at.batch, 0, at.col);
  float sum = 0;
  ROLLED for (int k = 0; k < args.schedule.k && sum == sum; k += 8)  // nothing undoes a NaN
    UNROLL for (int i = k; i < k + 8; ++i)
      if (i < args.schedule.k) sum = fmaf(a[i * args.strides[A].col], b[i * args.strides[right].row], sum);
  return sum;
}

// Undoes what splitting float32 factors did to `sums`, whose element i lies at `spot(i)`: the
// scaling, the overflow that scaling can cause, and the NaN that the planes of an infinity make.
template <int COUNT, class Locate> INLINE void restore(const Arguments& args, Acc (&sums)[COUNT], Locate spot) {
  if constexpr (PLANES > 1) {
    const Schedule& s = args.schedule;
    const auto side = [](int i) { return i / (COUNT / SIDES); };
    u64 suspects = 0;
    UNROLL for (int i = 0; i < COUNT; ++i) {
      suspects |= u64(!is_finite(sums[i])) << i;
      if constexpr (SCALED_PLANES) {
        const Spot at = spot(i);
        const int* rows = args.scratch<int>(s.exponents_at[0]) + at.batch * s.a_batch_step * (i64)s.m;
        const int* cols = args.scratch<int>(s.exponents_at[1 + side(i)]) + at.batch * s.b_batch_step * (i64)s.n;
        sums[i] = times_power_of_two(sums[i], rows[min(at.row, s.m - 1)] + cols[min(at.col, s.n - 1)]);
      } else {
        sums[i] *= 1 / (BFLOAT16_GAIN * BFLOAT16_GAIN);
      }
    }
    for (; suspects; suspects &= suspects - 1) {
      const int suspect = __ffsll(suspects) - 1;
      const Spot at = spot(suspect);
      if (at.row >= s.m || at.col >= s.n) continue;
      const float exact = recompute(args, at, side(suspect));
      UNROLL for (int i = 0; i < COUNT; ++i) sums[i] = i == suspect ? exact : sums[i];
    }
  }
}
