// The hooks that gemm.cu describes, for an epilogue that needs only some of them.
#pragma once
#include "pipeline.cuh"

struct EpilogueBase {
  static constexpr int DEFERRED_CHUNKS = 0;
  static constexpr bool OVERLAPS = false;

  const Arguments& args;
  const int warp;

  INLINE EpilogueBase(const Arguments& args, int warp) : args(args), warp(warp) {}

  INLINE void prefetch(const Tile&) const {}
  INLINE void store_deferred_chunk() const {}
  INLINE void beside(int) const {}
  INLINE void drain() const {}

  // Shared memory for the output, which follows the stages.
  INLINE char* staging_at(int offset) const { return shared + args.pipeline.stages * args.pipeline.stage_bytes + offset; }
};
