// The hooks that gemm.cu describes, for an epilogue that needs only some of them.
#pragma once
#include "pipeline.cuh"

struct EpilogueBase {
  static constexpr int DEFERRED_CHUNKS = 0, PRELOAD_STEPS = 0;
  static constexpr bool OVERLAPS = false;

  const Arguments& args;
  const int warp;

  INLINE EpilogueBase(const Arguments& args, int warp) : args(args), warp(warp) {}

  INLINE void prefetch(const Tile&) const {}
  INLINE void store_deferred_chunk() const {}
  INLINE void preload(const Tile&) const {}
  INLINE void beside(int) const {}
  INLINE void drain() const {}

  // Shared memory for the output, which follows the stages.
  INLINE char* staging_at(int offset) const { return shared + args.pipeline.stages * args.pipeline.stage_bytes + offset; }

  // Starts to copy 16 rows and 64 columns of a 16-bit tensor to a staging buffer, except what lies beyond m x n.
  INLINE void copy_chunk(u32 staging, int tensor, Coord at, int m, int n) const {
    const int lane = threadIdx.x % 32, col = at.col + (lane % 8) * 8;
    const Out* from = args.address<Out>(tensor, at.batch, at.row + lane / 8, col);
    UNROLL for (int i = 0, line = lane / 8; i < 4; ++i, line += 4, from += 4 * args.strides[tensor].row)
      copy_async_if(at.row + line < m && col < n, staging + swizzled(line, (lane % 8) * 16), from, 16);
  }

  // This lane's offset in such a chunk, for the matrices of its words 4 * i to 4 * i + 3.
  static INLINE u32 quarter(int i) { return swizzled(threadIdx.x % 16, 32 * i + (threadIdx.x % 32 / 16) * 16); }
};
