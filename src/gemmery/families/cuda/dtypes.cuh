// The dtypes that kernels read and write outside the tensor cores.
#pragma once
#include "base.cuh"

struct float16 { u16 bits; };
struct bfloat16 { u16 bits; };
struct float8_e4m3fn { unsigned char bits; };
using float32 = float;
using float64 = double;
using int32 = int;
using int8 = signed char;

template <class T> struct alignas(2 * sizeof(T)) Pair { T x, y; };

INLINE float widen(bool value) { return value; }
INLINE float widen(float value) { return value; }
INLINE float widen(bfloat16 value) { return __uint_as_float((u32)value.bits << 16); }

INLINE float widen(float16 value) {
  float wide;
  asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(value.bits));
  return wide;
}

template <class T> INLINE float2 widen_pair(u32 word) { return {widen(T{u16(word)}), widen(T{u16(word >> 16)})}; }

template <> INLINE float2 widen_pair<bfloat16>(u32 word) {
  return {__uint_as_float(word << 16), __uint_as_float(word & 0xffff0000)};
}

// Two values rounded to nearest and packed into a word, `x` in its lowest bits.
template <class T> __device__ u32 round_pair(float x, float y);

template <> INLINE u32 round_pair<float16>(float x, float y) {
  u32 word;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(y), "f"(x));
  return word;
}

template <> INLINE u32 round_pair<bfloat16>(float x, float y) {
  u32 word;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(y), "f"(x));
  return word;
}

template <> INLINE u32 round_pair<float8_e4m3fn>(float x, float y) {
  u16 pair;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(y), "f"(x));
  return pair;
}

template <class T> INLINE void store_one(T* to, float value) {
  if constexpr (sizeof(T) == 4) store_global(to, value);
  else store_global((u16*)to, (u16)round_pair<T>(value, 0));
}

constexpr u32 INFINITY_BITS = 0x7f800000;

INLINE bool is_finite(float value) { return fabsf(value) < __uint_as_float(INFINITY_BITS); }
INLINE bool is_infinite(float value) { return fabsf(value) == __uint_as_float(INFINITY_BITS); }

// float32 is multiplied by this before it is split, to bring its last subnormal into bfloat16's range.
constexpr int BFLOAT16_GAIN_BITS = 16;
constexpr float BFLOAT16_GAIN = 1 << BFLOAT16_GAIN_BITS;

// Of the Ozaki scheme, with 2^38 / value.
struct Modulus {
  int value, reciprocal;
};

// Where a batch of matrices lies, in elements.
struct Strides {
  i64 batch, row, col;
};

// x * 2^exponent, for exponents up to three times as large as a float32's own.
INLINE float times_power_of_two(float x, int exponent) {
  const int third = exponent / 3;
  const float step = __int_as_float((127 + third) << 23);
  return x * __int_as_float((127 + exponent - 2 * third) << 23) * step * step;
}
