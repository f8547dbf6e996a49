// Merges the parts of a forward pass that was split over keys, in a fixed order.
#pragma once

#include "kernels/hopper/arguments.hpp"
#include "kernels/tile/math.cuh"

namespace swath::hopper {

// A warp to a row, and a lane to each part or each pair of columns. Rows of padding come out as anything.
class MergeParts {
 public:
  using Parameters = MergeArguments;

  static SWATH_INLINE void run(const Parameters& args) {
    using namespace tile;
    let_next_kernel_start();
    const Partials& partials = args.partials;
    const u32 index = blockIdx.x * (Parameters::kThreads / 32) + threadIdx.x / 32, lane = lane_index();
    if (index >= partials.rows) return;
    const u32 row = index % args.extents.rows, head = index / args.extents.rows % args.extents.heads;
    const u32 batch = index / args.extents.rows / args.extents.heads;
    const auto across_warp = [](float value, auto combine) {
      for (i32 distance = 16; distance > 0; distance /= 2)
        value = combine(value, __shfl_xor_sync(kAllLanes, value, distance));
      return value;
    };
    const auto of_part = [&](const View& view) {
      return lane < partials.parts ? static_cast<const float*>(view.data)[lane * partials.rows + index] : -kInfinity;
    };
    wait_for_previous_kernel();

    const float lse = of_part(partials.lse), top = across_warp(lse, fmaxf);
    const float weight = lse == -kInfinity ? 0 : fast_exp2((lse - top) * kLog2E);
    const float total = across_warp(weight, [](float a, float b) { return a + b; });
    const float share = total == 0 ? 0 : weight / total;
    if (lane == 0) *args.lse.at<float>(batch, head, row) = top + fast_log2(total) * kLn2;
    if (args.row_max) *args.row_max.at<float>(batch, head, row) = across_warp(of_part(partials.row_max), fmaxf);

    const u32 pairs = args.extents.columns / 2;
    for (u32 first = 0; first < pairs; first += 32) {
      const u32 pair = min(first + lane, pairs - 1);
      float2 sum{};
      _Pragma("unroll 8") for (u32 part = 0; part < partials.parts; ++part) {
        const float2 value =
            static_cast<const float2*>(partials.out.data)[(u64{part} * partials.rows + index) * pairs + pair];
        const float factor = __shfl_sync(kAllLanes, share, part);
        sum = {fmaf(value.x, factor, sum.x), fmaf(value.y, factor, sum.y)};
      }
      reinterpret_cast<u32*>(args.out.at<short>(batch, head, row))[pair] =
          args.out.dtype == DType::float16 ? pack<DType::float16>(sum.x, sum.y) : pack<DType::bfloat16>(sum.x, sum.y);
    }
  }
};

}  // namespace swath::hopper
