// The Hopper GEMM: persistent blocks in which two producer threads load, and one to three
// consumer warpgroups multiply. `config.cuh` names the three files that make up a kernel.
//
// SCHEDULER says which tiles there are. scheduler.cuh describes it.
//
// MAIN_LOOP defines `MainLoop(args, warp)`:
//   Loader<A>, Loader<B>               what a stage holds, as in loader.cuh
//   readers()                          how many arrivals empty a stage
//   multiply(acc, tile, first, count)  adds `count` of the tile's stages, from stage `first` on
//   OVERWRITES                         whether stage 0 replaces the accumulators, which then need no zeroing
//
// EPILOGUE defines `Epilogue(args, warp)`, usually on top of store.cuh:
//   prefetch(tile)                     before the tile's main loop
//   store(acc, tile)                   after it
//   DEFERRED_CHUNKS                    how many calls of store_deferred_chunk() it wants during the next tile
//   PRELOAD_STEPS                      and how many of preload(tile) after those
//   OVERLAPS                           or whether it wants beside(stage) while each of that tile's stages is in flight
//   drain()                            after the last tile
//   store_quad(args, tile, at, acc)    instead of all those, if K is split; store_square, if CAN_TRANSPOSE or MIRRORED
#include "producer.cuh"
#include MAIN_LOOP
#include EPILOGUE

#if !SPLIT_K

// Tile after tile, each one's output leaving while the next is multiplied.
INLINE void consume(const Arguments& args, Scheduler& scheduler, auto& main_loop, int warp) {
  constexpr int CHUNKS = Epilogue::DEFERRED_CHUNKS, PAUSES = CHUNKS + Epilogue::PRELOAD_STEPS;
  Epilogue epilogue(args, warp);
  Acc acc[ACCUMULATORS] = {};
  ROLLED for (Tile tile; scheduler.next_tile(tile);) {
    epilogue.prefetch(tile);
    // Zeroing also tells the compiler that the old values are dead, which frees registers for the epilogue.
    if constexpr (!MainLoop::OVERWRITES || CHUNKS == 0)
      UNROLL for (Acc& value : acc) value = 0;
    // Every warp pauses at the same stages, whether or not it has a chunk to store.
    const int stages_per_chunk = tile.k_blocks >= 2 * PAUSES ? 2 : 1;
    int done = 0;
    ROLLED for (int chunk = 0; done < tile.k_blocks; ++chunk) {
      const bool pauses = PAUSES > 0 && chunk < (scheduler.on_first_tile() ? PAUSES - CHUNKS : PAUSES);
      const int count = pauses ? min(stages_per_chunk, tile.k_blocks - done) : tile.k_blocks - done;
      if constexpr (Epilogue::OVERLAPS) main_loop.multiply(acc, tile, done, count, [&](int i) { epilogue.beside(i); });
      else main_loop.multiply(acc, tile, done, count);
      done += count;
      epilogue.preload(tile);
      epilogue.store_deferred_chunk();
    }
    epilogue.store(acc, tile);
  }
  epilogue.drain();
}

#else
#include "split_k.cuh"

// One K range of one tile.
INLINE void consume(const Arguments& args, Scheduler& scheduler, MainLoop& main_loop, int) {
  Tile tile;
  if (!scheduler.next_tile(tile)) return;
  const bool in_cluster = __clusterDim().z > 1;
  const ClusterReduction reduction{args, tile};
  if (in_cluster) reduction.prepare();
  Acc acc[ACCUMULATORS] = {};
  main_loop.multiply(acc, tile, 0, tile.k_blocks);
  const int block = blockIdx.x * gridDim.y + blockIdx.y;
  if (in_cluster) reduction.finish(acc);
  else write_partial(args, acc, tile, partial_in_workspace(args, block, blockIdx.z, gridDim.z));
}

// Finishes a GEMM whose partials lie in the workspace. The grid's x axis runs over the blocks that
// made one partial each; `shape` was their clusters' and `splits` their grid's depth.
extern "C" __global__ void __launch_bounds__(128, 4)
reduce_partials(const __grid_constant__ Arguments args, const __grid_constant__ TileOrder::Params params, dim3 shape,
                int splits) {
  launch_dependents();
  if constexpr (TileOrder::READS_MEMORY) wait_for_previous_kernel();
  TileOrder order{args, params};
  const u32 x = blockIdx.x / shape.y, index = x / shape.x;
  if (TileOrder::READS_MEMORY && index >= order.count()) return;
  const Tile tile = order.locate(index, {shape, {x % shape.x, blockIdx.x % shape.y}});
  const auto partial_of = [&](int split) { return partial_in_workspace(args, blockIdx.x, split, splits); };
  wait_for_previous_kernel();
  const int rows = min(TILE_M, tile.m - tile.row);
  reduce<16>(args, tile, 0, rows, splits, partial_of, blockIdx.y * 128 + threadIdx.x, gridDim.y * 128);
}

#endif

// A block that has an SM to itself starts only when its predecessor has left, so the set-up is on
// the critical path: the producers get ready while the consumers initialise the barriers.
extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT_BLOCKS)
gemm(const __grid_constant__ Arguments args, const __grid_constant__ TileOrder::Params params) {
  using ProducerB = Producer<B, MainLoop::Loader<B>>;
  const int warp = warp_uniform(threadIdx.x / 32);
  if (warp >= CONSUMERS / 32) {
    if constexpr (CONSUMER_REGISTERS > 0) shrink_registers<PRODUCER_REGISTERS>();
    if (warp == CONSUMERS / 32) Producer<A, MainLoop::Loader<A>>{args}.run(params);
    else if (warp <= CONSUMERS / 32 + ProducerB::WARPS) ProducerB{args}.run(params);
    else wait_for_barriers(args);
  } else {
    init_barriers(args.pipeline, warp, 1 + ProducerB::ARRIVALS, MainLoop::readers());
    wait_for_barriers(args);
    if constexpr (CONSUMER_REGISTERS > 0) grow_registers<CONSUMER_REGISTERS>();
    MainLoop main_loop(args, warp);
    wait_for_previous_kernel();
    // The producers prefetch until then, and griddepcontrol cannot be polled.
    if (threadIdx.x == 0) mbarrier::arrive(previous_kernel_ended(args.pipeline));
    Scheduler scheduler(args, params);
    consume(args, scheduler, main_loop, warp);
  }
}
