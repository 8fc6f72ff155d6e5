// The functions that printed formulas call. Each passes NaN on.
#pragma once
#include "base.cuh"

namespace math {

// These four are within two units in the last place of float32. The first two flush subnormals.
INLINE float exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

INLINE float reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// IEEE's versions call a subroutine, which makes ptxas run the wgmmas one at a time.
INLINE float divide(float x, float y) {
  asm("div.full.f32 %0, %0, %1;" : "+f"(x) : "f"(y));
  return x;
}

INLINE float sqrt(float x) {
  asm("sqrt.approx.f32 %0, %0;" : "+f"(x));
  return x;
}

INLINE float maximum(float x, float y) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(x) : "f"(y));
  return x;
}

INLINE float minimum(float x, float y) {
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(x) : "f"(y));
  return x;
}

// Squaring reaches the subnormals in fewer instructions than a test would.
INLINE float exp(float x) {
  const float root = exp2(0.72134752f * x);
  return root * root;
}

INLINE float sigmoid(float x) { return reciprocal(1 + exp2(-1.44269504f * x)); }

// Near zero the exponential form cancels, and the series takes over.
INLINE float tanh(float x) {
  const float square = x * x, series = x + x * square * (square * (2.f / 15) - 1.f / 3);
  return fabsf(x) < 0.125f ? series : 1 - 2 * reciprocal(1 + exp2(2.88539008f * x));
}

// One instruction. On Hopper its relative error is under 2**-16, which a 16-bit result hides.
INLINE float rough_tanh(float x) {
  asm("tanh.approx.f32 %0, %0;" : "+f"(x));
  return x;
}

// Its error is small beside 1, and not beside a result near 0. That suits 8 bits with a scale.
INLINE float rough_sigmoid(float x) { return 0.5f * rough_tanh(0.5f * x) + 0.5f; }

// Φ(x). The polynomial is a minimax fit of log2 Φ(-t) on [0, 6] that goes on falling beyond. It
// errs by under 1e-7 in Φ, at half the cost of erff, and stays accurate in the negative tail.
INLINE float normal_cdf(float x) {
  constexpr float FIT[] = {-8.58913097e-7f, 1.50193036e-5f, -6.90216111e-5f, -4.17716568e-4f, 7.41793448e-3f,
                           -5.27246967e-2f, -4.59141910e-1f, -1.15111136f, -1.0f};
  float log_tail = FIT[0];
  UNROLL for (int i = 1; i < 9; ++i) log_tail = log_tail * fabsf(x) + FIT[i];
  const float tail = exp2(log_tail);
  return x < 0 ? tail : 1 - tail;
}

}  // namespace math
