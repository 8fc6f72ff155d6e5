// An L2 prefetch as a kernel of its own, for a branch of a graph.
#include "ptx.cuh"

#include "config.cuh"
#include "prefetch.cuh"

// One thread to a block. An SM asks for a line each cycle, so the number of blocks sets the pace.
extern "C" __global__ void prefetch_l2(const __grid_constant__ Prefetch prefetch) {
  prefetch.run(blockIdx.x, gridDim.x);
}
