// The Hopper product: persistent blocks in which two threads load and one to three warpgroups multiply.
#include "block.cuh"
#include "consumer.cuh"
#include "outbox.cuh"
#include "split.cuh"

// Without split K: tile after tile, each one's output leaving while the next is summed.
INLINE void consume_tiles(const Arguments& args, Consumer& consumer, int warp) {
  const Schedule& s = args.schedule;
  const int between_chunks = s.k_blocks >= 2 * Outbox::CHUNKS ? 2 : 1;
  Outbox outbox(args, warp);
  Acc sums[SUMS] = {};
  ROLLED for (int index = __clusterIdx().x; index < s.tiles; index += __clusterGridDimInClusters().x) {
    const Spot tile = locate(s, index);
    prefetch_addends(args, tile);
    if constexpr (!HOLD_OUTPUT || PROMOTE)  // also tells the compiler that the old sums are dead
      UNROLL for (Acc& sum : sums) sum = 0;
    // Every warp takes the same steps, whether or not it has rows to send.
    int done = 0;
    ROLLED for (int chunk = 0; done < s.k_blocks; ++chunk) {
      const bool interleaved = HOLD_OUTPUT && index != __clusterIdx().x && chunk < Outbox::CHUNKS;
      const int count = interleaved ? min(between_chunks, s.k_blocks - done) : s.k_blocks - done;
      consumer.multiply(sums, count, done > 0);
      done += count;
      if constexpr (HOLD_OUTPUT)
        if (outbox.pending()) outbox.send_chunk();
    }
    if constexpr (HOLD_OUTPUT) outbox.flush();
    outbox.fill(sums, tile);
    if constexpr (!HOLD_OUTPUT) outbox.flush();
  }
  if constexpr (HOLD_OUTPUT) outbox.flush();
  tma::wait_for_stores<0>();
}

// With split K: one part of one tile.
INLINE void consume_part(const Arguments& args, Consumer& consumer) {
  const Schedule& s = args.schedule;
  const Spot tile = locate(s, __clusterIdx().x);
  const int block = blockIdx.x * gridDim.y + blockIdx.y;
  Acc sums[SUMS] = {};
  consumer.multiply(sums, Depth(s).count, true);
  if (__clusterDim().z > 1) add_in_cluster(args, sums, tile);
  else write_part(s, sums, tile, part_in_workspace(args, block, blockIdx.z, gridDim.z));
}

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT_BLOCKS)
gemm(const __grid_constant__ Arguments args) {
  run_block(args, [&](int warp) {
    Consumer consumer(args.schedule, warp / 4);
    wait_for_turn(args.schedule);
    if constexpr (SPLIT_K) consume_part(args, consumer);
    else consume_tiles(args, consumer, warp);
  });
}

#if SPLIT_K
// Finishes a product whose parts lie in the workspace. The grid's x axis runs over the blocks that
// made one part each; `shape` was their clusters' and `splits` their grid's depth.
extern "C" __global__ void __launch_bounds__(128, 4)
add_workspace_parts(const __grid_constant__ Arguments args, dim3 shape, int splits) {
  const u32 x = blockIdx.x / shape.y;
  const Spot cell = cell_of(args.schedule, x / shape.x, shape, {x % shape.x, blockIdx.x % shape.y});
  const Spot tile = corner(args.schedule, cell);
  const auto part_of = [&](int split) { return part_in_workspace(args, blockIdx.x, split, splits); };
  admit_next_kernel();
  wait_for_previous_kernel();
  const int rows = min(TILE_M, args.schedule.m - tile.row);
  add_parts<16>(args, tile, rows, splits, part_of, blockIdx.y * 128 + threadIdx.x, gridDim.y * 128);
}
#endif
