// Shared memory: the block's layout, and 16-bit tiles in the swizzle that TMA and wgmma agree on.
#pragma once

#include "kernels/tile/warp.cuh"

namespace swath::tile {

inline constexpr i32 kSlabColumns = 64;  // 128 bytes, the width of the swizzle

// std::conditional_t, which NVRTC lacks.
template <bool kFirst, class First, class Second>
struct Chooser {
  using Type = First;
};
template <class First, class Second>
struct Chooser<false, First, Second> {
  using Type = Second;
};
template <bool kFirst, class First, class Second>
using Choice = typename Chooser<kFirst, First, Second>::Type;
// A member that only some variants need.
struct Nothing {};
template <bool kPresent, class Member>
using Optional = Choice<kPresent, Member, Nothing>;

SWATH_INLINE u32 shared_address(const void* pointer) { return static_cast<u32>(__cvta_generic_to_shared(pointer)); }

// Outside a cluster, a block's memory starts right after the kilobyte that CUDA reserves. As a constant, that address
// folds into every instruction; otherwise ptxas keeps rebuilding it from a special register.
template <class Layout>
SWATH_INLINE Layout& block_shared() {
  constexpr u32 kStart = 1024;
  extern __shared__ __align__(1024) char bytes[];
  if (shared_address(bytes) != kStart) __trap();
  return *static_cast<Layout*>(__cvta_shared_to_generic(kStart));
}

// Ordinary writes to shared memory need this before the copy engine or the tensor cores read them. Any thread along
// the chain of barriers between the two may run it.
SWATH_INLINE void publish_shared() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// Slabs of 64 columns. The 16-byte chunk c of row r lies at chunk c ^ (r % 8). In 8 bits, a column is two elements.
template <i32 kRows, i32 kColumns>
struct alignas(1024) Tile {
  static constexpr i32 kSlabs = ceil_div(kColumns, kSlabColumns);
  static constexpr u32 kSlabBytes = kRows * 128;

  unsigned short slabs[kSlabs][kRows][kSlabColumns];

  // Some of the slabs, as a tile of their own.
  template <i32 kFirst, i32 kCount>
  SWATH_INLINE Tile<kRows, kCount>& columns() {
    return *reinterpret_cast<Tile<kRows, kCount>*>(slabs[kFirst / kSlabColumns]);
  }

  // This lane's address for ldmatrix or stmatrix of 16 columns, where each warp has 16 of 64 rows from `first_row`.
  SWATH_INLINE u32 fragment_address(u32 thread, i32 first_row, i32 slice) const {
    const u32 lane = thread & 31, row = (thread >> 5 & 3) * 16 + (lane & 15);
    const u32 within = row * 128 + ((lane >> 4 ^ (lane & 7)) << 4);
    return shared_address(this) + first_row * 128 + slice / 4 * kSlabBytes + (within ^ slice % 4 << 5);
  }
};

// 16 bytes from global memory, which are there once the same thread has waited.
SWATH_INLINE void copy_chunk(u32 address, const void* source) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(address), "l"(__cvta_generic_to_global(source))
               : "memory");
}
SWATH_INLINE void wait_for_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }
// The same in two steps. The first takes a trip to memory's queue, so it is best made long before the second.
SWATH_INLINE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }
SWATH_INLINE void wait_for_committed_copies() { asm volatile("cp.async.wait_group 0;" ::: "memory"); }

SWATH_INLINE void load_matrices(u32* words, u32 address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
               : "r"(address)
               : "memory");
}
SWATH_INLINE void load_transposed_matrices(u32* words, u32 address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
               : "r"(address)
               : "memory");
}
SWATH_INLINE void store_matrices(u32 address, const u32* words) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(address), "r"(words[0]),
               "r"(words[1]), "r"(words[2]), "r"(words[3])
               : "memory");
}

}  // namespace swath::tile
