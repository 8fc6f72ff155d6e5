// The activations, by the names that the API gives them. Each passes NaN on.
#pragma once
#include "ptx.cuh"

namespace activation {

// Both are within two units in the last place of float32.
INLINE float exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

INLINE float reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

INLINE float none(float x) { return x; }
INLINE float relu(float x) { return x < 0 ? 0 : x; }
INLINE float sigmoid(float x) { return reciprocal(1 + exp2(-1.44269504f * x)); }
INLINE float silu(float x) { return x * sigmoid(x); }

constexpr float TANH_LINEAR = 1.59576912f, TANH_CUBIC = 0.0713548163f;
INLINE float tanh_cdf(float x) { return sigmoid(x * (TANH_LINEAR + TANH_CUBIC * x * x)); }
INLINE float gelu_tanh(float x) { return x * tanh_cdf(x); }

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

INLINE float gelu(float x) { return x * normal_cdf(x); }

}  // namespace activation

// The gradient of x, if that of its activation is `grad`.
namespace gradient {

INLINE float relu(float x, float grad) { return x <= 0 ? 0 : grad; }

INLINE float sigmoid(float x, float grad) {
  const float s = activation::sigmoid(x);
  return grad * (s - s * s);
}

INLINE float silu(float x, float grad) {
  const float s = activation::sigmoid(x);
  return grad * (s + x * (s - s * s));
}

INLINE float gelu_tanh(float x, float grad) {
  const float s = activation::tanh_cdf(x);
  return grad * (s + x * (s - s * s) * (activation::TANH_LINEAR + 3 * activation::TANH_CUBIC * x * x));
}

INLINE float gelu(float x, float grad) {
  return grad * (activation::normal_cdf(x) + 0.398942280f * x * activation::exp2(-0.721347520f * x * x));
}

}  // namespace gradient
