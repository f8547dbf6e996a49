// Programmatic dependent launch, from sm_90 on: a kernel may start before the one ahead of it in the stream has ended.
#pragma once

namespace swath::gpu {

// The next kernel then waits before it reads what this one writes.
__device__ __forceinline__ void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}
__device__ __forceinline__ void wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

}  // namespace swath::gpu
