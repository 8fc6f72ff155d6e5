// For the Ozaki scheme: int32 sums leave as their int8 remainders, which is a quarter of the traffic.
//
// `config.cuh` gives MODULI. Batch i uses modulus i, wrapping around.
#pragma once
#include "epilogues/bytes.cuh"

struct Epilogue : ByteStore {
  using ByteStore::ByteStore;

  INLINE void store(Acc (&acc)[ACCUMULATORS], const Tile& tile) const {
    const Modulus modulus = MODULI[(u32)tile.batch % (sizeof(MODULI) / sizeof(Modulus))];
    // The remainder nearest zero. The quotient is exact for sums under 2^30.
    const auto of = [&](int sum) { return sum - ((__mulhi(sum, modulus.reciprocal) + 32) >> 6) * modulus.value; };
    const auto pair = [&](int i) { return __byte_perm(of(acc[i]), of(acc[i + 1]), 0x40); };
    store_bytes(tile, [&](int i) { return __byte_perm(pair(i), pair(i + 4), 0x5410); });
  }
};
