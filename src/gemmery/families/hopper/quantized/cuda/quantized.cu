// x times quantized weights, as outᵀ = weights @ xᵀ. The weights are widened in registers, where tensor cores take
// their first operand from, and the rows of x become the instruction's width, which can be as small as 8.
//
// A tile has ROWS of weights, and a warp one or two strips of 16. LANES of warps take blocks of K in turn.
#include "load.cuh"
#include "multiply.cuh"
#include "store.cuh"
#include "widths.cuh"

// What the producer has announced with the current stage. A tile without weights has that stage alone.
INLINE Tile announced(const Arguments& args, Cursor<LANES>& cursor) {
  mbarrier::wait(cursor.full, cursor.phase);
  __syncwarp();  // the compiler then knows that the whole warp has the same tile
  const int4 x = cursor.tile();
  const Tile tile = {x.x, x.y, x.z, x.w};
  if (!tile.has_weights()) release(cursor.empty()), cursor.advance(args.stages);
  return tile;
}

INLINE void consume(const Arguments& args, int warp) {
  const int lane = LANES > 1 ? warp / LANE_WARPS : 0, strip = STRIPS * (warp % LANE_WARPS);
  const RowPair rows(strip, threadIdx.x % 32), last_rows(strip + STRIPS - 1, threadIdx.x % 32);
  const EvenTiles tiles{args};
  Cursor<LANES> cursor{lane};
  if constexpr (!HAS_EXPERTS) prefetch_scales(args, tiles.locate(blockIdx.x), rows.first);
  wait_for_previous_kernel();
  if (threadIdx.x == 0) mbarrier::arrive(previous_kernel_ended());  // which the producers cannot poll for
  int index = blockIdx.x;
  do {
    const Tile tile = HAS_EXPERTS ? announced(args, cursor) : tiles.locate(index);
    if (HAS_EXPERTS && tile.row == tile.end) return;
    const KRange range(args, tile);
    WeightReader readers[] = {{args, tile, rows, range, lane}, {args, tile, last_rows, range, lane}};
    float acc[STRIPS][WIDTH / 2] = {};
    UNROLL for (float& sum : acc[0]) wgmma::pin(sum);
    with_width(tile.end - tile.row, [&]<int USED>() { multiply<USED>(readers, cursor, args.stages, acc); });
    const Epilogue epilogues[] = {{args, tile, rows}, {args, tile, last_rows}};
    if constexpr (FLOAT8_X) apply_x_scales(args, tile, acc[0]);
    if constexpr (SPLIT_K) reduce_and_store(epilogues, acc);
    UNROLL for (int quad = 0; quad < WIDTH / 8 && !SPLIT_K; ++quad) {
      if (quad % 2 == 0 && quad > 0 && 8 * quad >= tile.end - tile.row) break;
      UNROLL for (int s = 0; s < STRIPS; ++s) epilogues[s].store_quad(quad, acc[s] + 4 * quad);
    }
  } while (HAS_EXPERTS || (!SPLIT_K && (index = tiles.following(index)) < tiles.count()));
}

INLINE void run_producer(const Arguments& args, int producer) {
  if constexpr (GROUPED) {
    wait_for_previous_kernel();
    const GroupedTiles tiles{args};
    if (elect_one()) produce(args, tiles, producer);
  } else if constexpr (CHOSEN) {
    if (args.prefetch_blocks == 0) wait_for_previous_kernel();  // which may be choosing the experts
    const ChosenTiles tiles(args);
    if (elect_one()) prefetch_weights(args, tiles, producer), wait_for_previous_kernel(), produce(args, tiles, producer);
  } else if (elect_one()) {
    prefetch_weights(args, EvenTiles{args}, producer);
    produce(args, EvenTiles{args}, producer);
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT_BLOCKS)
quantized(const __grid_constant__ Arguments args) {
  const int warp = warp_uniform(threadIdx.x / 32), producer = warp - CONSUMERS / 32;
  if (threadIdx.x < args.stages) {
    const Cursor<1> cursor{(int)threadIdx.x};
    mbarrier::init(cursor.full, 1);
    mbarrier::init(cursor.empty(), LANE_WARPS * (1 + PAIRED));
    if (threadIdx.x == 0) mbarrier::init(previous_kernel_ended(), 1);
    mbarrier::fence_inits();
  }
  __syncthreads();
  if constexpr (PAIRED) cluster::sync();
  if (producer >= 0) {
    if constexpr (CONSUMER_REGISTERS > 0) shrink_registers<PRODUCER_REGISTERS>();
    if (producer < PRODUCERS) run_producer(args, producer);
  } else {
    if constexpr (CONSUMER_REGISTERS > 0) grow_registers<CONSUMER_REGISTERS>();
    consume(args, warp);
  }
}
