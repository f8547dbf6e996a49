// A block reads one sequence's mask.
#pragma once

#include "kernels/padding/padding.hpp"
#include "kernels/tile/warp.cuh"

namespace swath::padding {

extern "C" __global__ void __launch_bounds__(Params::kThreads)
    swath_read_padding(const __grid_constant__ Params params) {
  const auto block = static_cast<i32>(blockIdx.x), thread = static_cast<i32>(threadIdx.x);
  i32 end = 0;
  tile::greatest_before<Params::kThreads>(params.read_rows(block, thread, Params::kThreads), end);
  if (thread == 0) params.length(block) = end;
}

}  // namespace swath::padding
