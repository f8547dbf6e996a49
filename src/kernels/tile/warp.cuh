// Threads, warps and warpgroups: who is who, their registers, and the order of kernels in a stream.
#pragma once

#include "kernels/common/chain.cuh"
#include "semantics/scalar.hpp"

// A call inside a wgmma pipeline serialises it, so nothing is left to the inliner's judgement.
#define SWATH_INLINE __device__ __forceinline__
#define SWATH_UNROLL _Pragma("unroll")
#define SWATH_NO_UNROLL _Pragma("unroll 1")

namespace swath::tile {

inline constexpr u32 kAllLanes = ~0U;
inline constexpr i32 kWarpgroupThreads = 128;
inline constexpr i32 kWarpsPerGroup = 4;

// Read afresh at each use, so that addresses which a loop rarely needs are not hoisted into its registers.
SWATH_INLINE i32 thread_index() {
  i32 index;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(index));
  return index;
}
SWATH_INLINE i32 lane_index() { return thread_index() & 31; }

// Lane 0's value. It also tells the compiler that the value may live in a uniform register.
template <class T>
SWATH_INLINE T uniform(T value) {
  return __shfl_sync(kAllLanes, value, 0);
}
SWATH_INLINE i32 warp_index() { return uniform(static_cast<i32>(threadIdx.x) >> 5); }
SWATH_INLINE bool any_lane(bool condition) { return __any_sync(kAllLanes, condition) != 0; }

// Of this lane's value and all lower lanes'.
SWATH_INLINE i32 greatest_so_far(i32 value) {
  for (i32 distance = 1; distance < 32; distance *= 2) value = max(value, __shfl_up_sync(kAllLanes, value, distance));
  return value;
}

// For a whole block. The greatest of `carried` and of the lower threads' values, none of which is negative. `carried`
// then takes in them all, for the next round.
template <i32 kThreads>
SWATH_INLINE i32 greatest_before(i32 value, i32& carried) {
  constexpr i32 kWarps = kThreads / 32;
  __shared__ i32 of_warps[kWarps];
  const i32 lane = lane_index(), warp = thread_index() / 32, through = greatest_so_far(value);
  if (lane == 31) of_warps[warp] = through;
  __syncthreads();
  const i32 in_warp = __shfl_up_sync(kAllLanes, through, 1), of_warp = lane < kWarps ? of_warps[lane] : 0;
  const i32 before = max(carried, __reduce_max_sync(kAllLanes, lane < warp ? of_warp : 0));
  carried = max(carried, __reduce_max_sync(kAllLanes, of_warp));
  __syncthreads();
  return max(before, lane == 0 ? 0 : in_warp);
}

// True in one lane of a converged warp, the same one each time.
SWATH_INLINE bool elected() {
  u32 chosen;
  asm volatile("{.reg .pred p; elect.sync _|p, -1; selp.u32 %0, 1, 0, p;}" : "=r"(chosen));
  return chosen != 0;
}

// A warpgroup trades the registers that it was launched with for the number that its role needs.
template <i32 kLaunched, i32 kWanted>
SWATH_INLINE void set_registers() {
  if constexpr (kWanted > kLaunched) asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kWanted));
  if constexpr (kWanted < kLaunched) asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kWanted));
}
constexpr i32 launched_registers(i32 warpgroups) { return 512 / warpgroups / 8 * 8; }

SWATH_INLINE void sync_warpgroup(i32 group) { asm volatile("bar.sync %0, 128;" ::"r"(3 + group) : "memory"); }

// For kernels that take no turns.
template <i32 kCount>
SWATH_INLINE void sync_first_warpgroups() {
  asm volatile("bar.sync 1, %0;" ::"n"(kCount * kWarpgroupThreads) : "memory");
}

// Two warpgroups take turns at the tensor cores, so that one's arithmetic hides under the other's products.
class Turns {
 public:
  SWATH_INLINE explicit Turns(i32 side) : side_(side) {}
  SWATH_INLINE void open() const {
    if (side_ == 1) pass();
  }
  SWATH_INLINE void take() const { asm volatile("bar.sync %0, 256;" ::"r"(1 + side_) : "memory"); }
  SWATH_INLINE void pass() const { asm volatile("bar.arrive %0, 256;" ::"r"(2 - side_) : "memory"); }

 private:
  i32 side_;
};

using gpu::let_next_kernel_start;
using gpu::wait_for_previous_kernel;

}  // namespace swath::tile
