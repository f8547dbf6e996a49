#pragma once

#include <compare>

#include "core/backend.hpp"
#include "jit/kernel.hpp"

namespace swath::gpu {

// Where kernels are launched.
struct Queue {
  Device device;
  void* stream = nullptr;
  bool follows_own_kernel = false;  // of the same pass, so that the next one may start early
};

// One of the kernels of kernels/common, as a variant for jit::kernel_for.
struct SmallKernel {
  enum Kind { fill_padding, restride, max_logit, d_sinks } kind;

  jit::Source source() const {
    constexpr const char* kReduce = R"(#include "kernels/common/reduce.cuh")";
    if (kind == fill_padding) return {"swath_fill_padding", R"(#include "kernels/common/padding.cuh")"};
    if (kind == restride) return {"swath_restride", R"(#include "kernels/common/restride.cuh")"};
    return {kind == max_logit ? "swath_max_logit" : "swath_d_sinks", kReduce};
  }

  template <class Params>
  void launch(const Queue& queue, jit::Grid grid, const Params& params) const {
    jit::kernel_for(*this, queue.device.index)
        .launch({.grid = grid, .threads = Params::kThreads, .stream = queue.stream, .early = queue.follows_own_kernel},
                params);
  }
  auto operator<=>(const SmallKernel&) const = default;
};

}  // namespace swath::gpu
