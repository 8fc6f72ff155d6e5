// Brings evenly spaced pieces of a factor into L2, for a product that has yet to start.
#include "ptx.cuh"

#include "config.cuh"

struct Arguments {
  const char* factors[2];  // a gated product has two
  i64 period_bytes;
  int pieces;
};

// One thread to a block. An SM asks for a line each cycle, so the number of blocks sets the pace.
extern "C" __global__ void warm(const __grid_constant__ Arguments args) {
  ROLLED for (int piece = blockIdx.x; piece < args.pieces; piece += gridDim.x)
    tma::prefetch(args.factors[blockIdx.y] + piece * args.period_bytes, PIECE_BYTES);
}
