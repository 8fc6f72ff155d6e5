// Hopper's instructions behind small names.
#pragma once
#include "base.cuh"

struct alignas(64) TensorMap {
  u64 opaque[16];
};

INLINE bool elect_one() {
  u32 elected;
  asm volatile("{.reg .pred p; elect.sync _|p, ~0; selp.u32 %0, 1, 0, p;}" : "=r"(elected));
  return elected;
}

// The same value, of which the compiler knows nothing, and which it therefore keeps in a register.
template <class T> INLINE T opaque(T value) {
  if constexpr (sizeof(T) == 8) asm("" : "+l"(value));
  else asm("" : "+r"(value));
  return value;
}

template <int REGISTERS> INLINE void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(REGISTERS));
}

template <int REGISTERS> INLINE void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(REGISTERS));
}

// Warpgroup i uses barrier WARPGROUP + i.
enum class NamedBarrier { BLOCK, CONSUMERS, WARPGROUP };

template <NamedBarrier BARRIER, int THREADS> INLINE void sync_threads(int warpgroup = 0) {
  // Producers and consumers arrive from different branches, which the aligned bar.sync does not allow.
  if constexpr (BARRIER == NamedBarrier::BLOCK) asm volatile("barrier.sync 0;" ::: "memory");
  else asm volatile("bar.sync %0, %1;" ::"r"((int)BARRIER + warpgroup), "n"(THREADS) : "memory");
}

namespace cluster {

// A barrier that orders no memory access, and so does not wait for stores to land.
INLINE void arrive() { asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory"); }
INLINE void wait() { asm volatile("barrier.cluster.wait;" ::: "memory"); }
INLINE void sync() { arrive(), wait(); }

// The place in block `rank`'s shared memory that `address` names in this block's.
INLINE u32 map(u32 address, u32 rank) {
  asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(rank));
  return address;
}

// Pairs with `load_relaxed` in the block that owns `address`.
INLINE void store_relaxed(u32 address, int value) {
  asm volatile("st.relaxed.cluster.shared::cluster.s32 [%0], %1;" ::"r"(address), "r"(value) : "memory");
}

INLINE int load_relaxed(u32 address) {
  int value;
  asm volatile("ld.relaxed.cluster.shared::cta.s32 %0, [%1];" : "=r"(value) : "r"(address) : "memory");
  return value;
}

// Eight bytes from registers to any block's shared memory, where they count on `barrier`.
INLINE void store_async(u32 address, float x, float y, u32 barrier) {
  asm volatile("st.async.shared::cluster.mbarrier::complete_tx::bytes.v2.f32 [%0], {%1, %2}, [%3];"
               ::"r"(address), "f"(x), "f"(y), "r"(barrier) : "memory");
}

INLINE void store_async(u32 address, int x, int y, u32 barrier) {
  asm volatile("st.async.shared::cluster.mbarrier::complete_tx::bytes.v2.b32 [%0], {%1, %2}, [%3];"
               ::"r"(address), "r"(x), "r"(y), "r"(barrier) : "memory");
}

}  // namespace cluster

namespace mbarrier {

INLINE void init(u32 barrier, int arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals));
}

INLINE void fence_inits() { asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory"); }

INLINE void wait(u32 barrier, u32 parity) {
  asm volatile(
      "{.reg .pred done; retry: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;"
      " @!done bra retry;}" ::"r"(barrier), "r"(parity) : "memory");
}

INLINE bool test_wait(u32 barrier, u32 parity) {
  u32 done;
  asm volatile("{.reg .pred p; mbarrier.test_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p;}"
               : "=r"(done) : "r"(barrier), "r"(parity) : "memory");
  return done;
}

INLINE void arrive(u32 barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
}

INLINE void arrive_expect_tx(u32 barrier, u32 bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes)
               : "memory");
}

// Arrives once this thread's earlier asynchronous copies have landed.
INLINE void arrive_after_copies(u32 barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(barrier) : "memory");
}

// Predicated, because a branch between two wgmmas would hold up the second.
INLINE void arrive_in_cluster_if(bool condition, u32 barrier) {
  asm volatile(
      "{.reg .pred p; setp.ne.u32 p, %1, 0; @p mbarrier.arrive.shared::cluster.b64 _, [%0];}"
      ::"r"(barrier), "r"((u32)condition) : "memory");
}

}  // namespace mbarrier

// Fills 16 bytes of shared memory with `bytes` from global memory, and then zeros.
INLINE void copy_async_if(bool condition, u32 to, const void* from, u32 bytes) {
  asm volatile("{.reg .pred p; setp.ne.u32 p, %3, 0; @p cp.async.cg.shared.global [%0], [%1], 16, %2;}"
               ::"r"(to), "l"(from), "r"(bytes), "r"((u32)condition) : "memory");
}

INLINE void copy_word_async(u32 to, const float* from, bool condition = true) {
  asm volatile("{.reg .pred p; setp.ne.u32 p, %2, 0; @p cp.async.ca.shared.global [%0], [%1], 4;}"
               ::"r"(to), "l"(from), "r"((u32)condition) : "memory");
}

INLINE void wait_for_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

namespace l2 {

// The constant is the hardware's default policy. `createpolicy` with evict_normal gives a different one,
// under which operands that many SMs read load a quarter more slowly.
INLINE u64 policy(bool evict_first) {
  u64 first;
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(first));
  return evict_first ? first : 0x1000000000000000;
}

INLINE void prefetch(const void* pointer) { asm volatile("prefetch.global.L2 [%0];" ::"l"(pointer)); }

}  // namespace l2

namespace tma {

INLINE void prefetch_map(const TensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map));
}

INLINE void prefetch(const TensorMap& map, int3 at, u64 policy) {
  asm volatile("cp.async.bulk.prefetch.tensor.3d.L2.global.L2::cache_hint [%0, {%1, %2, %3}], %4;"
               ::"l"(&map), "r"(at.x), "r"(at.y), "r"(at.z), "l"(policy));
}

INLINE void prefetch(const void* from, u32 bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(bytes));
}

INLINE void load(u32 to, const TensorMap& map, int3 at, u32 barrier, u64 policy) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1, {%2, %3, %4}], [%5], %6;"
      ::"r"(to), "l"(&map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(barrier), "l"(policy) : "memory");
}

// One read of L2 lands at `to`, and counts on `barrier`, in each block whose bit is set in `ranks`.
INLINE void multicast(u32 to, const TensorMap& map, int3 at, u32 barrier, u64 policy, u16 ranks) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
      ".multicast::cluster.L2::cache_hint [%0], [%1, {%2, %3, %4}], [%5], %7, %6;"
      ::"r"(to), "l"(&map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(barrier), "l"(policy), "h"(ranks)
      : "memory");
}

INLINE void store(const TensorMap& map, int3 at, u32 from, u64 policy) {
  asm volatile(
      "cp.async.bulk.tensor.3d.global.shared::cta.bulk_group.L2::cache_hint [%0, {%1, %2, %3}], [%4], %5;"
      ::"l"(&map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(from), "l"(policy) : "memory");
}

// From this block's shared memory to another's, where it counts on `barrier`.
INLINE void copy_to_block(u32 to, u32 from, u32 bytes, u32 barrier) {
  asm volatile("cp.async.bulk.shared::cluster.shared::cta.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
               ::"r"(to), "r"(from), "r"(bytes), "r"(barrier) : "memory");
}

INLINE void commit_stores() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }

// Waits until all but this thread's latest PENDING groups of stores have read their shared memory.
template <int PENDING> INLINE void wait_for_stores() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(PENDING) : "memory");
}

// Orders this thread's ordinary reads and writes of shared memory before TMA's later ones.
INLINE void fence_proxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

}  // namespace tma

namespace wgmma {

INLINE void fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
INLINE void commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int PENDING> INLINE void wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

// The compiler thinks a wgmma is done when issued. This keeps uses of its result below the wait.
INLINE void pin(float& acc) { asm volatile("" : "+f"(acc)::"memory"); }
INLINE void pin(int& acc) { asm volatile("" : "+r"(acc)::"memory"); }

// Describes a tile of 128-byte swizzled rows, where eight rows span 1024 bytes. A tile whose rows
// run along M or N continues 8192 bytes further on after each 64 elements.
INLINE u64 descriptor(u32 address_div_16) {
  constexpr u64 LEADING = 8192 >> 4, STRIDE = 1024 >> 4, SWIZZLE_128B = 1;
  return ((STRIDE << 32) | (SWIZZLE_128B << 62)) | (address_div_16 + (u32)(LEADING << 16));
}

}  // namespace wgmma

// acc += A @ B in float64, for a warp.
INLINE void multiply_16x8x8(double* acc, const double (&a)[4], const double (&b)[2]) {
  asm("mma.sync.aligned.m16n8k8.row.col.f64.f64.f64.f64 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+d"(acc[0]), "+d"(acc[1]), "+d"(acc[2]), "+d"(acc[3])
      : "d"(a[0]), "d"(a[1]), "d"(a[2]), "d"(a[3]), "d"(b[0]), "d"(b[1]));
}

INLINE double load_shared(u32 address) {
  double value;
  asm volatile("ld.shared.f64 %0, [%1];" : "=d"(value) : "r"(address));
  return value;
}

// Stores four 8x8 matrices of 16-bit elements. Lane i gives the address of row i % 8 of matrix i / 8.
INLINE void store_matrices(u32 row, const u32* words) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};"
               ::"r"(row), "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3]) : "memory");
}

INLINE void store_transposed_matrices(u32 row, const u32* words) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};"
               ::"r"(row), "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3]) : "memory");
}

INLINE void load_words(float* words, u32 address) {
  asm volatile("ld.shared.v2.f32 {%0, %1}, [%2];" : "=f"(words[0]), "=f"(words[1]) : "r"(address));
}

INLINE void store_words(u32 address, const float* words) {
  asm volatile("st.shared.v2.f32 [%0], {%1, %2};" ::"r"(address), "f"(words[0]), "f"(words[1]) : "memory");
}

INLINE void store_words(u32 address, const int* words) {
  asm volatile("st.shared.v2.b32 [%0], {%1, %2};" ::"r"(address), "r"(words[0]), "r"(words[1]) : "memory");
}
