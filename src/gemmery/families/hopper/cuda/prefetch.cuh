// Prefetches evenly spaced pieces of some operands into L2, for a GEMM that has yet to start.
#pragma once
#include "ptx.cuh"

// It follows a `config.cuh` that gives PIECE_BYTES.
struct Prefetch {
  const char* operands[3];
  i64 period_bytes;  // 0 if there is nothing to prefetch
  int pieces[3];

  // One thread's share.
  INLINE void run(u32 thread, u32 threads) const {
    if (!period_bytes) return;
    ROLLED for (int i = 0; i < 3; ++i)
      ROLLED for (int piece = thread; piece < pieces[i]; piece += threads)
        tma::prefetch(operands[i] + piece * period_bytes, PIECE_BYTES);
  }
};
