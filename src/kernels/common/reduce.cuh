// Reductions over all rows of a head, in an order that depends on the shape alone.
#pragma once

#include "kernels/common/chain.cuh"
#include "kernels/common/params.hpp"

namespace swath::gpu {

// `term(batch, head, row)` is one row's part.
template <class Term, class Combine>
void reduce_head(const ReduceParams& params, float identity, Term term, Combine combine) {
  static_assert(ReduceParams::kThreads == 32 * 32);
  __shared__ float of_warps[32];
  const auto across_warp = [&](float value) {
    for (i32 distance = 16; distance > 0; distance /= 2) value = combine(value, __shfl_xor_sync(~0U, value, distance));
    return value;
  };
  // A warp takes a run of one sequence's rows at a time, and has all its loads in flight together.
  constexpr i32 kLoads = 16, kRun = 32 * kLoads;
  const i32 head = blockIdx.x, rows = params.extents.rows, runs = ceil_div(rows, kRun);
  float total = identity;
  for (u32 run = threadIdx.x / 32; run < static_cast<u32>(params.extents.batch * runs); run += 32) {
    const i32 batch = run / runs, first = run % runs * kRun + threadIdx.x % 32;
    float terms[kLoads];
#pragma unroll
    for (i32 n = 0; n < kLoads; ++n) terms[n] = term(batch, head, min(first + 32 * n, rows - 1));
#pragma unroll
    for (i32 n = 0; n < kLoads; ++n) total = combine(total, first + 32 * n < rows ? terms[n] : identity);
  }
  total = across_warp(total);
  if (threadIdx.x % 32 == 0) of_warps[threadIdx.x / 32] = total;
  __syncthreads();
  total = across_warp(of_warps[threadIdx.x % 32]);
  if (threadIdx.x == 0) *params.result.at<float>(0, head, 0) = total;
}

extern "C" __global__ void __launch_bounds__(ReduceParams::kThreads)
    swath_max_logit(const __grid_constant__ ReduceParams params) {
  wait_for_previous_kernel();
  const auto row_max = [&](i32 batch, i32 head, i32 row) { return *params.statistic.at<float>(batch, head, row); };
  reduce_head(params, -kInfinity, row_max, [](float a, float b) { return fmaxf(a, b); });
}

extern "C" __global__ void __launch_bounds__(ReduceParams::kThreads)
    swath_d_sinks(const __grid_constant__ ReduceParams params) {
  wait_for_previous_kernel();
  const float sink = *params.sinks.at<float>(0, blockIdx.x, 0);
  const auto gradient = [&](i32 batch, i32 head, i32 row) {
    const float lse = *params.statistic.at<float>(batch, head, row);
    const float term = -__expf(sink - lse) * *params.delta.at<float>(batch, head, row);
    return lse == -kInfinity ? 0.0f : term;  // padding, where delta may hold anything
  };
  reduce_head(params, 0.0f, gradient, [](float a, float b) { return a + b; });
}

}  // namespace swath::gpu
