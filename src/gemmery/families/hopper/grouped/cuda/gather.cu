// Copies a routed GEMM's rows into their sorted order, from where TMA can load them. A warp takes a row.
#include "ptx.cuh"

extern "C" __global__ void gather(const uint4* from, uint4* to, const int* order, i64 pitch, int rows, int vectors, int top) {
  const int row = blockIdx.x * (blockDim.x / 32) + threadIdx.x / 32;
  wait_for_previous_kernel();
  launch_dependents();
  if (row >= rows) return;
  from += (order[row] / top) * pitch, to += (i64)row * vectors;
  constexpr int BATCH = 8;  // loads in flight
  for (int first = threadIdx.x % 32; first < vectors; first += 32 * BATCH) {
    uint4 values[BATCH];
    UNROLL for (int i = 0; i < BATCH; ++i) values[i] = from[min(first + 32 * i, vectors - 1)];
    UNROLL for (int i = 0; i < BATCH; ++i)
      if (first + 32 * i < vectors) to[first + 32 * i] = values[i];
  }
}
