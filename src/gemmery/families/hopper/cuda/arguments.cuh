// What the host tells every GEMM kernel, and what a scheduler tells its warps.
//
// `config.cuh` is generated. It fixes only what the instructions force: dtypes, layouts, the
// number of consumer warpgroups and a range of tile widths. Everything else is a run-time value,
// so that a handful of kernels serves every shape.
//
// structs.py reads the argument structs from these files. So their fields come first, with no blank line among them.
#pragma once
#include "dtypes.cuh"
#include "math.cuh"
#include "ptx.cuh"

// How the epilogue reads one of its operands.
struct Access {
  int tensor;               // its index in `Arguments::data`
  bool has_rows, has_cols;  // false where it is broadcast
  bool paired;              // two neighbours are one aligned load
  int preloaded_at;         // negative, unless it is a vector that waits in the warp's staging buffer
};

#include "config.cuh"
#include "prefetch.cuh"

constexpr int ROW_BYTES = 128;  // one swizzled row of shared memory, and the depth of a stage
constexpr int BLOCK_K = ROW_BYTES / ELEMENT_BYTES;
constexpr int TILE_M = 64 * WARPGROUPS;
constexpr int CONSUMERS = 128 * WARPGROUPS;
// A gated GEMM's two weights lie side by side in one wgmma. If they are swapped to A's side, which
// transposes the output, each has a wgmma of its own.
constexpr int PRODUCTS = GATED ? 2 : 1, A_TILES = CAN_TRANSPOSE ? PRODUCTS : 1, B_TILES = PRODUCTS / A_TILES;
constexpr int ACCUMULATORS = A_TILES * MAX_WIDTH / 2;  // of each thread
constexpr int A = 0, B = 1, OUT = 2, B2 = 3, A_SCALES = 3 + GATED, B_SCALES = 4 + GATED;  // indices in `Arguments::data`

struct PipelineParams {
  int a_bytes, b_bytes, stage_bytes;  // one plane of each operand, and a whole stage
  int stages, barriers_at;
};

struct LoadParams {
  int batch_steps[2];  // of A and B: 0 where all batches share the operand
  int trims_edges[2];  // see loader.cuh
  int evict_first[2];  // whether it is read only once
  int prefetch_stages, prefetch_gaps, prefetchers[2];
  int lead_stages;  // how long before its last load a block lets the next kernel start
};

struct StoreParams {
  int staging_buffers;
  int whole_tiles;  // there is a buffer for each chunk of a tile
  int evict_first;
  int transposed;  // the output's columns are contiguous
  int vectorized;  // its contiguous lines are aligned to 16 bytes
};

struct SplitParams {
  Divisor row_quads;   // a tile's columns, in fours
  Divisor owned_rows;  // of a tile, for each block of a cluster
  int inbox_at;        // in shared memory, or 0 if the partials do not fit beside the stages
};

struct PlaneParams {
  const char* exponents[3];  // of A, B and B2
  int pack_blocks[2];        // how many blocks of pack.cu wrote each batch of A and B
};

struct Arguments {
  TensorMap a, b[B_MAPS], out[OUT_MAPS];  // b[1] is a gate's second weight, on either side
  TensorMap edges[1 + B_MAPS];            // of `a` and each `b`, with boxes that end where the operand does
  float scalars[SCALARS];
  char* data[TENSORS];
  char* workspace;  // for split K's partials
  int counter;  // see scheduler.cuh
  int m, n, k, k_blocks;
  int width;  // of the wgmma
  PipelineParams pipeline;
  LoadParams load;
  StoreParams store;
  SplitParams split;
  PlaneParams planes;
  Prefetch next_weights;  // in a graph, those of the GEMM after this one
  Strides strides[TENSORS];

  INLINE int tile_n() const { return width / B_TILES; }

  template <class T> INLINE T* address(int tensor, int batch, int row, int col) const {
    const Strides& s = strides[tensor];
    return (T*)data[tensor] + batch * s.batch + row * s.row + col * s.col;
  }
};

// An element of the output, or a tile in the grid of tiles.
struct Coord {
  int batch, row, col;
};

// One block's piece of work. Its coordinate is that of its first element.
struct Tile : Coord {
  int m, n;              // where its output's rows and columns end
  int width;             // of its wgmmas
  int k, k_blocks;       // its K range: the first element, and the number of stages
  int2 segments;         // segment offsets in K, for a loader that joins several ranges of it
  int a_batch, b_batch;  // which matrix of each operand
  int map;               // which tensor map of B and of the output
  int out, bias;         // indices in `Arguments::data`; the bias's is -1 if there is none
  int2 position;         // its row and column in the grid of tiles

  Tile() = default;

  // A tile of a plain batched GEMM. Other schedulers start from one, and change what differs.
  INLINE Tile(const Arguments& args, Coord at)
      : Coord{at.batch, at.row * TILE_M, at.col * args.tile_n()}, m(args.m), n(args.n), width(args.width),
        k(0), k_blocks(args.k_blocks), a_batch(at.batch * args.load.batch_steps[A]), b_batch(at.batch * args.load.batch_steps[B]),
        map(0), out(OUT), bias(BIAS), position{at.row, at.col} {}
};

// A block's place among those of its cluster that share loads: x runs along M and y along N.
struct ClusterPlace {
  dim3 shape = __clusterDim(), index = __clusterRelativeBlockIdx();
};

// Where this thread's accumulator `i` of a wgmma lies in its tile.
INLINE int accumulator_row(int i) { return (threadIdx.x / 32) * 16 + (threadIdx.x % 32) / 4 + ((i % 4) / 2) * 8; }
INLINE int accumulator_col(int i) { return (i / 4) * 8 + (threadIdx.x % 4) * 2 + i % 2; }
